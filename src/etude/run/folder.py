"""The run folder: who may write to it, and its line of metrics for each iteration."""

import contextlib
import fcntl
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from etude.core import store
from etude.core.console import say
from etude.core.errors import InputError
from etude.data.feedback import FOLDER as FEEDBACK
from etude.data.spool import FOLDER as SPOOL

RUN_FORMAT = 1
_MARKER = "run.json"
_CONTENTS = (
    *("checkpoints", "model", "best", "metrics.jsonl", "summary.json", "config.yaml"),
    *("curves.png", "episode.gif", "samples.md", "tensorboard", "wandb", "swanlab", "profile.json"),
    *("samples.png", "traces.html", FEEDBACK, SPOOL),
)
STAGED = (*_CONTENTS, "stages", "stages.json")


@contextlib.contextmanager
def claim(folder: Path, contents: Sequence[str] = _CONTENTS) -> Iterator[None]:
    """Hold the folder for this process. The lock goes with the process, however that ends.

    If bad input comes to light before the first iteration is recorded, a new run is removed.
    """
    if was_a_run := is_run(folder):
        store.read_manifest(folder / _MARKER, RUN_FORMAT)
    elif taken := [name for name in contents if (folder / name).exists()]:
        raise InputError(
            f"out={folder} is not a run, and its {taken[0]} would be overwritten. Choose another."
        )
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with locked(folder):
        try:
            yield
        except InputError:
            begun = any(iterate_metrics(folder)) or any(folder.glob("stages/*/config.yaml"))
            if not (was_a_run or begun or any((folder / n).exists() for n in (FEEDBACK, SPOOL))):
                for path in (folder / name for name in (*contents, _MARKER, ".lock")):
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    for path in created:
                        path.rmdir()
            raise


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(
            f"Can't write to out={folder}: {error.strerror}. Choose another."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another process is training in {folder}. Wait for it, or choose another `out`."
            ) from None
        yield


def is_run(folder: Path) -> bool:
    return (folder / _MARKER).exists()


def mark(folder: Path) -> None:
    store.write_manifest(folder / _MARKER, RUN_FORMAT, [])


def set_aside(folder: Path, contents: Sequence[str] = _CONTENTS) -> None:
    """Move a run's files next door. Whatever else the user keeps in the folder stays."""
    if found := [name for name in contents if (folder / name).exists()]:
        names = (f"{folder.resolve()}.old-{number}" for number in itertools.count(1))
        aside = Path(next(name for name in names if not os.path.exists(name)))
        aside.mkdir()
        if is_run(folder):
            mark(aside)
        for name in found:
            shutil.move(folder / name, aside / name)
        say(f"The earlier run is now in {aside}.")


def iterate_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of metrics.jsonl, without one that a crash cut short."""
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(metrics := json.loads(line), dict) and "iteration" in metrics:
                    yield metrics


class MetricsFile:
    """Starts from the lines of `history` up to `iteration`: later ones are about to be redone."""

    def __init__(self, folder: Path, history: Path, iteration: int) -> None:
        self.path = folder / "metrics.jsonl"
        kept = (m for m in iterate_metrics(history) if m["iteration"] <= iteration)
        store.write_text(self.path, "".join(json.dumps(metrics) + "\n" for metrics in kept))
        self._file = self.path.open("ab", buffering=0)

    def log(self, metrics: dict[str, Any]) -> None:
        """A disk that fills takes part of a line and reports no error, until it is given more."""
        rest, end = json.dumps(metrics, default=str).encode() + b"\n", self._file.tell()
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(end)
            raise

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def as_json(value: Any) -> Any:
    """Unwrap a tensor or NumPy number. JSON has no NaN, so that becomes null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
