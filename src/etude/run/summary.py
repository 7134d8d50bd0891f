"""What a run says of itself when it stops: in summary.json, and on the screen."""

import contextlib
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from etude.core.console import show
from etude.core.scores import describe
from etude.run.folder import RUN_FORMAT
from etude.run.loop import Position


@dataclass(frozen=True)
class Result:
    out: Path
    """The run folder."""
    summary: dict[str, Any]
    """What summary.json holds."""
    finished: bool
    """False if `train.max_time` ran out. The same call then resumes."""


def summarise(position: Position, record: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": RUN_FORMAT,
        "steps": position.steps,
        "iterations": position.iteration,
        "elapsed_s": position.elapsed_s,
        "steps_per_s": position.steps / max(position.elapsed_s, 1e-9),
        "versions": _versions(),
        **({"eval_before": record["before"]["eval"]} if record["before"] else {}),
        **({"best": record["best"]} if record["best"] else {}),
    }


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    simulators = ("gymnasium", "mujoco", "envpool", "metaworld")
    for name in ("etude", "torch", "numpy", *simulators, "transformers", "peft", "diffusers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def report(summary: dict[str, Any], curve: str, written: list[Path]) -> None:
    lines = [
        f"Trained {summary['steps']:,} steps in {summary['elapsed_s']:.0f} s "
        f"({summary['steps_per_s']:,.1f} steps/s)."
    ]
    if curve:
        lines.append(f"Reward: {curve}")
    for label, key in (("Before:", "eval_before"), ("After: ", "eval")):
        if key in summary:
            lines.append(f"{label} {describe(summary[key])}")
    show("\n".join([*lines, *(f"Wrote {path}" for path in written)]))
