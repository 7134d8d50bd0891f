"""`etude.train`, which runs a recipe here or hands it to a cluster, and `etude.collect`."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.core import timeline
from etude.core.disk import explaining_a_full_disk
from etude.core.errors import InputError, require
from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.run.learner import Learner
from etude.run.session import Callback, Session
from etude.run.stages.plan import has_stages
from etude.run.stages.run import Stages
from etude.run.stopping import Signals
from etude.run.summary import Result


def train(
    recipe: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    policy: Any = None,
    algorithm: Any = None,
    reward: Any = None,
    agent: Any = None,
    callbacks: Sequence[Callback] = (),
    fresh: bool = False,
) -> Result:
    """Train a recipe, or resume it if its folder holds a checkpoint.

    Ctrl-C, SIGTERM and SIGUSR1 save first, then raise `KeyboardInterrupt` or `SystemExit`.

    Args:
        recipe: A shipped name or a YAML file.
        overrides: Keys to change, dotted or nested.
        env: A Gymnasium environment, its class, or a function that builds it.
        policy: A network's class, in place of `policy.name`.
        algorithm: A subclass of `etude.Algorithm`, in place of `algorithm.name`.
        reward: A function of a completion and its row, in place of `reward.name`.
        agent: An `async def` of an `Episode`, in place of `agent.name`.
        callbacks: Each is called with `(metrics, policy)` after every iteration. It may add to
            `metrics` or return a dict of more, and it stops the run by returning `True`.
        fresh: Set an earlier run in the same folder aside, and start again.

    Raises:
        InputError: If the recipe, a file or a name is wrong.
    """
    started = time.monotonic()
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions f(metrics, policy).")
    given = {"env": env, "policy": policy, "algorithm": algorithm, "reward": reward, "agent": agent}
    draft = read_recipe(recipe, overrides)
    if not has_stages(draft):
        return _train(Job(draft, given), callbacks, started, fresh)
    stages = Stages(draft, given, started)
    with Signals().installed(), explaining_a_full_disk(lambda: stages.folder):
        return stages.run(lambda job: _train(job, callbacks, started, False), fresh)


def _train(job: Job, callbacks: Sequence[Callback], started: float, fresh: bool) -> Result:
    session = Session(job, callbacks, signals := Signals(), started, fresh)
    with explaining_a_full_disk(lambda: job.recipe.out):
        if job.recipe.cluster.enabled:
            require("ray", "cluster")
            from etude.cluster.driver import supervise

            return supervise(session)
        if job.task.is_server:
            for package in ("fastapi", "uvicorn"):
                require(package, "agents")
            from etude.serve.online import serve

            return serve(session)
        job.choose_backend(1)
        with signals.installed(), job.running(), contextlib.ExitStack() as cleanup:
            if job.recipe.train.profile:
                timeline.start()
                cleanup.callback(timeline.stop)
            return session.run(Learner(job, cleanup))


def collect(
    recipe: str | Path = "collect",
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    policy: Any = None,
    fresh: bool = False,
) -> Result:
    """Record episodes as a LeRobot data set, or go on recording. The arguments are as in `train`.

    Of a recipe with stages, the `collect` stages that it opens with are run.
    """
    from etude.run import collect as collecting

    started, given = time.monotonic(), {"env": env, "policy": policy}
    draft = read_recipe(recipe, overrides)
    if has_stages(draft):
        stages = Stages(draft, given, started)
        if stages.stages[0].job != "collect":
            raise InputError(f"The first stage of {recipe} does not collect. Use `etude train`.")
        with Signals().installed(), explaining_a_full_disk(lambda: stages.folder):
            return stages.run(lambda job: _train(job, (), started, False), fresh, only="collect")
    job = collecting.collection_job(draft, given)
    with Signals().installed(), explaining_a_full_disk(lambda: job.recipe.out):
        return collecting.collect(job, started, fresh)
