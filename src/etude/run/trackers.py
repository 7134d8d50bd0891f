"""Optional experiment trackers. Each gets the numbers of metrics.jsonl, against `steps`."""

import os
import uuid
from pathlib import Path
from typing import Any

from etude.core.disk import is_full
from etude.core.errors import InputError, first_line, require

_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb", "swanlab": "swanlab"}


def require_trackers(names: list[str]) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    for name in names:
        require(name, name)


def new_run_id() -> str:
    """Return an id that a run keeps across resumes. SwanLab wants exactly 21 characters."""
    return uuid.uuid4().hex[:21]


class Tracker:
    def __init__(
        self, name: str, folder: Path, settings: dict[str, Any], run_id: str, steps: int
    ) -> None:
        library = require(_MODULES[name], name)
        common = {"project": settings["log"]["project"], "config": settings, "id": run_id}
        self._name = name
        try:
            if name == "tensorboard":  # purging hides what a killed run logged after its checkpoint
                self._run = library.SummaryWriter(folder / name, purge_step=steps + 1)
            elif name == "wandb":
                self._run = library.init(name=folder.name, dir=folder, resume="allow", **common)
            else:
                self._run = library.init(
                    name=folder.name, log_dir=str(folder / name), resume="allow", **common
                )
        except Exception as error:  # mostly a missing login
            if is_full(error):
                raise
            raise InputError(
                f"log.to={name} could not start ({first_line(error)}). Log in with `{name} login`, "
                f"or set {name.upper()}_MODE=offline."
            ) from None

    def log(self, metrics: dict[str, Any]) -> None:
        numbers = {name: x for name, x in metrics.items() if isinstance(x, int | float)}
        if self._name == "tensorboard":
            for name, value in numbers.items():
                self._run.add_scalar(name, value, metrics["steps"])
        else:
            self._run.log(numbers, step=metrics["steps"])

    def close(self) -> None:
        self._run.close() if self._name == "tensorboard" else self._run.finish()
