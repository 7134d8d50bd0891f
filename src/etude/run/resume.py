"""Decides whether a command continues the run that it finds."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.core.config import Config, fields
from etude.core.console import warn
from etude.core.errors import InputError
from etude.core.tree import pick
from etude.run.loop import Budget, Position
from etude.run.stored import Checkpoints, find_checkpoint

State = dict[str, Any]
_BY_CONTENT = {
    "policy.model": "the starting model",
    "reward.model": "the classifier",
    "agent.search.path": "the documents",
    "algorithm.teacher": "the teacher model",
}


class ChangedError(InputError):
    """A folder holds what was made in another way. The lines after `CHOICES` say what to do.

    All of it is in the message, because a cluster's worker rebuilds an error from that alone.
    """

    CHOICES = "\nUndo that, "


def learning_settings(recipe_class: type[Config], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the dotted keys that shape learning, with their values."""
    keys = (key for key, _, free in fields(recipe_class) if not free)
    return {key: pick(settings, tuple(key.split("."))) for key in keys}


def naming(settings: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """Leave out keys that earlier releases lacked, so that a command keeps its folder."""
    return {
        key: value for key, value in settings.items() if key not in added or added[key] != value
    }


def default_folder(name: str, identity: State, resume_from: str | None) -> Path:
    shaping = naming(identity["settings"], identity["added"])
    # Paths count from the working directory, so a project that is moved finds its runs again.
    portable = {
        key: os.path.relpath(value) if isinstance(value, str) and os.path.isabs(value) else value
        for key, value in shaping.items()
    }
    text = json.dumps([portable, resume_from], sort_keys=True)
    return Path("runs") / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _changes(old: State, new: State, position: Position) -> Iterator[str]:
    for key, value in new["settings"].items():
        # A key that the checkpoint doesn't know arrived with a later release, at its default.
        # Data, and models with a fingerprint, are compared by what they hold, wherever they lie.
        before = old["settings"].get(key, new["added"].get(key, value))
        movable = (
            key in ("data.path", "data.test_path", "data.labels")
            or _BY_CONTENT.get(key) in old["fingerprints"].keys() & new["fingerprints"]
        )
        if not movable and before != value:
            yield f"{key} was {json.dumps(before)} and is now {json.dumps(value)}"
    compared = dict(new["fingerprints"])
    if "the content of the data" in old["fingerprints"].keys() & compared:
        compared.pop("the data", None)  # which earlier runs have, and which a file's format changes
    for label, digest in compared.items():
        if old["fingerprints"].get(label, digest) != digest:
            yield f"{label} has changed"
    was, now = Budget(**old["budget"]), Budget(**new["budget"])
    if now.spent(position) > was.spent(position):  # by share, as the units may differ
        yield f"the budget was {_spell(was)} and is now only {_spell(now)}"


def _spell(budget: Budget) -> str:
    if not (budget.steps or budget.iterations):
        return "unlimited"
    return (
        f"train.steps={budget.steps}" if budget.steps else f"train.iterations={budget.iterations}"
    )


def find_start(folder: Path, identity: State, train: Any, fresh: bool) -> tuple[Path, State] | None:
    """Return the checkpoint to go on from: this run's newest, or else `train.resume_from`."""
    if not fresh and (found := Checkpoints(folder).newest()):
        state = found[1]
        if changes := list(_changes(state["identity"], identity, Position(**state["position"]))):
            listed = "".join(f"\n  - {change}" for change in changes)
            if not train.allow_changes:
                raise ChangedError(
                    f"The run in {folder} was trained differently:{listed}\nUndo that, or choose:\n"
                    "  --fresh                   start again; the old run is set aside\n"
                    f"  train.resume_from={folder} out=NEW   branch from it\n"
                    "  train.allow_changes=true  go on in the same folder"
                )
            warn(f"Going on despite these changes:{listed}")
        return found
    if not fresh and (folder / "model").exists():
        raise InputError(
            f"{folder} holds a model but no checkpoint to go on from. Use --fresh to set it aside, "
            "or choose another `out`."
        )
    if train.resume_from is None:
        return None
    if (found := find_checkpoint(Path(train.resume_from).expanduser())) is None:
        raise InputError(
            f"train.resume_from={train.resume_from} holds no checkpoint. Give a run, or a folder "
            "in its checkpoints/. To start from a model's weights alone, use policy.model."
        )
    return found
