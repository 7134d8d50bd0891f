"""`etude.train`, which runs a recipe here or hands it to a cluster."""

import contextlib
import errno
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.core import timeline
from etude.core.errors import EtudeError, InputError, require
from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.run.learner import Learner
from etude.run.session import Callback, Result, Session
from etude.run.stopping import Signals


def train(
    recipe: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    policy: Any = None,
    algorithm: Any = None,
    reward: Any = None,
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
        callbacks: Each is called with `(metrics, policy)` after every iteration. It may add to
            `metrics` or return a dict of more, and it stops the run by returning `True`.
        fresh: Set an earlier run in the same folder aside, and start again.

    Raises:
        InputError: If the recipe, a file or a name is wrong.
    """
    started, signals = time.monotonic(), Signals()
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions f(metrics, policy).")
    given = {"env": env, "policy": policy, "algorithm": algorithm, "reward": reward}
    job = Job(read_recipe(recipe, overrides), given)
    session = Session(job, callbacks, signals, started, fresh)
    try:
        if job.recipe.cluster.enabled:
            require("ray", "cluster")
            from etude.cluster.driver import supervise

            return supervise(session)
        job.choose_backend(1)
        with signals.installed(), job.running(), contextlib.ExitStack() as cleanup:
            if job.recipe.train.profile:
                timeline.start()
                cleanup.callback(timeline.stop)
            return session.run(Learner(job, cleanup))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise EtudeError(
            f"Can't write to {job.recipe.out}: {error.strerror}. Free some space; the same command "
            "then resumes from the newest whole checkpoint."
        ) from error
