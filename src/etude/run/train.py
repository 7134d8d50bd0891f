"""`etude.train`."""

import contextlib
import errno
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.errors import EtudeError, InputError
from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.run.session import Callback, Session
from etude.run.stopping import Signals


@dataclass(frozen=True)
class Result:
    out: Path
    """The run folder."""
    summary: dict[str, Any]
    """What summary.json holds."""
    finished: bool
    """False if `train.max_time` ran out. The same call then resumes."""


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
    try:
        with signals.installed(), job.running(), contextlib.ExitStack() as cleanup:
            session = Session(job, callbacks, signals, started, cleanup)
            session.start(fresh)
            session.train()
            if session.out_of_time:
                return Result(session.folder, session.summary(), finished=False)
            return Result(session.folder, session.finish(), finished=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise EtudeError(
            f"Can't write to {job.recipe.out}: {error.strerror}. Free some space; the same command "
            "then resumes from the newest whole checkpoint."
        ) from error
