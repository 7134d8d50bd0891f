"""Translates between a `Normalization` and the statistics in the processors of π0 and π0.5."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment, Normalization

_EPSILON = 1e-8  # what the processors add to a deviation


def read_statistics(
    settings: Mapping[str, Any], embodiment: Embodiment, *, quantiles: bool
) -> Normalization | None:
    """Return `None` unless they fit the robot. Only π0.5's processor knows `quantiles`."""
    action = _read(settings, "actions", embodiment.action_size, quantiles)
    state = _read(settings, "state", embodiment.state_size, quantiles)
    return Normalization(action[0], *state[1:], *action[1:]) if action and state else None


def _read(
    settings: Mapping[str, Any], feature: str, size: int, quantiles: bool
) -> tuple[str, list[float], list[float]] | None:
    if not size:
        return "", [], []
    low, high, mean, std = (settings.get(f"{feature}_{k}") for k in ("q01", "q99", "mean", "std"))
    if quantiles and low and high:
        if not len(low) == len(high) == size:
            return None
        # Where the two are equal, upstream divides by ε. This is as near as float32 can come.
        least = np.maximum(np.spacing(np.abs(np.array(low, np.float32))), 2.0**-27)
        half = np.where(np.equal(low, high), least, np.subtract(high, low) / 2)
        return "quantile", (low + half).tolist(), half.tolist()
    if mean and std and len(mean) == len(std) == size:
        return "mean_std", list(map(float, mean)), [value + _EPSILON for value in std]
    return None


def write_statistics(normalization: Normalization, *, quantiles: bool) -> dict[str, Any]:
    """Return every statistic of a processor, so that none of the checkpoint's own survives."""
    written: dict[str, Any] = {}
    for feature, ours in (("state", "state"), ("actions", "action")):
        shift, scale = (np.array(getattr(normalization, f"{ours}_{k}")) for k in ("shift", "scale"))
        if quantiles and normalization.kind != "mean_std":
            values = {"q01": shift - scale, "q99": shift + scale}
        else:
            values = {"mean": shift, "std": scale - _EPSILON}
        for key in ("mean", "std", *(("q01", "q99") if quantiles else ())):
            written[f"{feature}_{key}"] = values[key].tolist() if key in values else None
    return written
