"""OpenVLA's statistics, gripper and cameras, which OpenVLA-OFT and StarVLA took over."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from etude.core import store
from etude.core.console import warn
from etude.core.embodiment import Embodiment, Normalization
from etude.core.errors import DamagedError, InputError, suggest
from etude.policies.embodied.families.base import FamilyConfig

STATISTICS = "dataset_statistics.json"
_NOTES, _NOTES_FORMAT = "policy_keys.json", 1
_BOUNDS = {"quantile": ("q01", "q99"), "min_max": ("min", "max")}
_OPENINGS = {"low_opens": -1, "high_opens": 1}
_EPSILON = 1e-8  # what upstream adds to a range
Scaling = tuple[list[float], list[float]]


class ConventionConfig(FamilyConfig):
    noted: ClassVar[tuple[str, ...]] = ("name", "gripper", "cameras")
    """The keys for which upstream's layout has no place, and which Etude notes beside it."""

    normalize: Literal["auto", "quantile", "min_max"] = "auto"
    """Which statistics scale states and actions to [-1, 1]. auto follows the family."""
    unnorm_key: str | None = None
    """The data set whose statistics to take, if a published policy.model has several."""
    gripper: Literal["auto", "as_is", "low_opens", "high_opens"] = "auto"
    """The model's last action is 1 for open and 0 for closed. low_opens makes that -1 and 1, as
    LIBERO wants, and high_opens 1 and -1. auto leaves it as it is, or asks if that looks wrong."""
    cameras: list[str] = []  # noqa: RUF012 - pydantic copies it
    """The cameras that the model sees, the main one first. None takes all, by their names."""

    @property
    def opening(self) -> int:
        """The robot's action that opens its gripper, or 0 if the model's is passed on."""
        return _OPENINGS.get(self.gripper, 0)


class ExploringConfig(ConventionConfig):
    log_std: float = Field(-1.0, ge=-20, le=5)
    """Log of the first deviation of a regression head, in normalised actions."""


def chosen_cameras(config: ConventionConfig, embodiment: Embodiment) -> list[str]:
    if not embodiment.cameras:
        raise InputError(
            f"{config.name} needs a camera, and there is none. Add one, or use policy.name=vla."
        )
    for name in config.cameras:
        if name not in embodiment.cameras:
            hint = suggest(name, embodiment.cameras)
            raise InputError(f"policy.cameras names '{name}', which is not there. {hint}")
    return config.cameras or sorted(embodiment.cameras)


def chosen_statistics(known: Mapping[str, Any], config: ConventionConfig) -> Mapping[str, Any]:
    """Return one data set's entry of `dataset_statistics.json`."""
    if not known:
        raise InputError(
            f"{config.model} has no {STATISTICS}, so its actions have no scale. Add that file, or "
            "fine-tune it with the recipe sft."
        )
    key = config.unnorm_key
    if key is None and len(known) == 1:
        return next(iter(known.values()))
    for name in (key, f"{key}_no_noops"):  # as upstream's evaluation on LIBERO has it
        if name is not None and name in known:
            return known[name]
    problem = f"no statistics for '{key}'" if key else "the statistics of several data sets"
    raise InputError(
        f"{config.model} has {problem}. Set policy.unnorm_key to one of: {', '.join(known)}."
    )


def scaling(entry: Mapping[str, Any], part: str, kind: str, size: int, model: Any) -> Scaling:
    """Return the shift and the scale of a part. Where its mask is false, it is left as it is."""
    try:
        low, high = (np.array(entry[part][bound], np.float64) for bound in _BOUNDS[kind])
        mask, half = np.array(entry[part].get("mask", True)), (high - low + _EPSILON) / 2
        shift, scale = np.where(mask, low + half, 0.0), np.where(mask, half, 1.0)
    except (KeyError, TypeError, ValueError):
        raise DamagedError(
            f"The statistics of {model} have no usable {' and '.join(_BOUNDS[kind])} for '{part}'. "
            "Choose another policy.unnorm_key or policy.normalize, or fine-tune it with sft."
        ) from None
    if shift.shape != (size,):
        raise InputError(
            f"{model} has '{part}' statistics of size {shift.size}, and {size} is needed. "
            "Choose another policy.unnorm_key, or fine-tune it on this robot with the recipe sft."
        )
    return shift.tolist(), scale.tolist()


def action_scaling(
    entry: Mapping[str, Any], kind: str, size: int, config: ConventionConfig, robot: Embodiment
) -> Scaling:
    """A gripper that the head converts is -1 or 1 already."""
    shift, scale = scaling(entry, "action", kind, size, config.model)
    if config.opening:
        return [*shift[:-1], 0.0], [*scale[:-1], 1.0]
    binary = [entry["action"].get(bound, [None])[-1] for bound in ("min", "max")] == [0, 1]
    if config.gripper == "auto" and binary and robot.action_low and robot.action_low[-1] < 0:
        raise InputError(
            f"The gripper of {config.model} goes from 0 (closed) to 1 (open), and this robot's "
            f"from {robot.action_low[-1]:g}. Set policy.gripper to low_opens (LIBERO), high_opens "
            "(ManiSkill) or as_is."
        )
    return shift, scale


def unscaled(size: int) -> Scaling:
    return [0.0] * size, [1.0] * size


def written_statistics(
    known: Mapping[str, Any], config: ConventionConfig, scale: Normalization, state_part: str
) -> dict[str, Any]:
    """Return a `dataset_statistics.json` from which every mode of upstream gets `scale`."""

    def part(shifts: list[float], scales: list[float]) -> dict[str, list[Any]]:
        low, high = np.subtract(shifts, scales), np.add(shifts, scales)
        values = {"mean": shifts, "std": scales, "min": low, "max": high, "q01": low, "q99": high}
        return {name: list(map(float, each)) for name, each in values.items()}

    action = part(scale.action_shift, scale.action_scale)
    action["mask"] = [True] * len(scale.action_shift)
    if config.opening:
        gripper = {"mean": 0.5, "std": 0.5, "min": 0.0, "max": 1.0, "q01": 0.0, "q99": 1.0}
        for name, value in (gripper | {"mask": False}).items():
            action[name][-1] = value
    key = config.unnorm_key or (next(iter(known)) if len(known) == 1 else "etude")
    return {key: {"action": action, state_part: part(scale.state_shift, scale.state_scale)}}


def write_notes(config: ConventionConfig, folder: Path) -> None:
    keys = {key: getattr(config, key) for key in config.noted}
    store.write_manifest(folder / _NOTES, _NOTES_FORMAT, [], keys=keys)


def read_notes(folder: Path, config: type[ConventionConfig] = ConventionConfig) -> dict[str, Any]:
    """Return nothing for a checkpoint that upstream wrote."""
    if not (folder / _NOTES).is_file():
        return {}
    keys = store.read_manifest(folder / _NOTES, _NOTES_FORMAT).get("keys", {})
    return {key: keys[key] for key in config.noted if key in keys}


def require_as_trained(folder: Path, config: ConventionConfig) -> None:
    """A recipe's keys come before those of Etude's model, whose weights then mean other things."""
    for key, was in read_notes(folder, type(config)).items():
        if key == "name" or was == (now := getattr(config, key)):
            continue
        differs = f"{folder} was trained with policy.{key}={was}, and this recipe has {now}."
        if key == "gripper" and (was in _OPENINGS) != (now in _OPENINGS):
            raise InputError(f"{differs} Its gripper would be misread. Set policy.gripper={was}.")
        warn(differs)


def part_of(weights: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
    """Return a submodule's weights by its own names."""
    prefix = f"{module}."
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
