"""Learning curves as numbers: read from runs, smoothed, and averaged over seeds."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from etude.core.console import warn
from etude.core.errors import InputError, suggest
from etude.core.recipe import read_recipe
from etude.core.scores import mean_interval
from etude.run.folder import iterate_metrics

_OF_ONE_RUN = re.compile(
    r"(stages\.[\w-]+\.)?(seed|out|log\..*|eval\.video"
    r"|train\.(max_time|threads|allow_changes|keep|checkpoint_every))"
)
_SET_ASIDE = re.compile(r"\.old-\d+$")


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """A folder that holds runs, as a sweep's does, stands for them."""
    runs = []
    for folder in folders:
        inside = [folder] if (folder / "metrics.jsonl").exists() else sorted(folder.glob("*/"))
        inside = [run for run in inside if run == folder or not _SET_ASIDE.search(run.name)]
        if not (found := [run for run in inside if any(iterate_metrics(run))]):
            raise InputError(
                f"{folder} has no lines in a metrics.jsonl. Give the folder of a run or a sweep."
            )
        runs += found
    return list(dict.fromkeys(runs))


def _flat(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if key == "stages" and isinstance(value, list):
        value = {stage["name"]: stage for stage in value}
    if not isinstance(value, dict):
        yield key, str(value)
        return
    for name, inner in value.items():
        yield from _flat(inner, f"{key}.{name}")


def _settings(run: Path) -> dict[str, str]:
    if not (file := run / "config.yaml").is_file():
        return {}
    return {k: v for item in read_recipe(file).values.items() for k, v in _flat(item[1], item[0])}


def grouped(runs: Sequence[Path], keys: Sequence[str] = ()) -> dict[str, list[Path]]:
    """Put together runs that agree on `keys`, or without any, those that differ only in seed."""
    settings = {run: _settings(run) if keys or len(runs) > 1 else {} for run in runs}
    known = dict.fromkeys(key for found in settings.values() for key in found)
    for key in set(keys) - known.keys():
        whole = [name for name in known if name.endswith(f".{key}")]
        hint = f"Did you mean '{whole[0]}'?" if whole else suggest(key, known)
        raise InputError(f"--group {key}: no run has that key. {hint or 'See its config.yaml.'}")
    differing = [key for key in known if len({found.get(key) for found in settings.values()}) > 1]
    shown = keys or [key for key in differing if not _OF_ONE_RUN.fullmatch(key)]
    groups: dict[str, list[Path]] = {}
    for run, found in settings.items():
        label = ", ".join(f"{key}={found[key]}" for key in shown if key in found)
        groups.setdefault(label or "all", []).append(run)
    seeded = any(key.endswith("seed") for key in differing) and len(groups) < len(runs)
    if not (keys or seeded):
        return {str(run): [run] for run in runs}
    telling = [key for key in differing if key.endswith("seed") or not _OF_ONE_RUN.fullmatch(key)]
    distinct = {tuple(map(found.get, telling)): run for run, found in settings.items()}.values()
    for run in (run for run in runs if run not in distinct):
        warn(f"{run} is left out, as another run has its settings and its seed.")
    return {label: [run for run in held if run in distinct] for label, held in groups.items()}


def read_series(run: Path, metric: str, x: str = "steps") -> np.ndarray:
    """Return [points, 2] in the order of `x`, wherever both are numbers."""
    pairs = ((line.get(x), line.get(metric)) for line in iterate_metrics(run))
    numbers = (pair for pair in pairs if all(isinstance(value, int | float) for value in pair))
    series = np.fromiter(numbers, np.dtype((float, 2)))
    series = series[np.isfinite(series).all(1)]
    return series[series[:, 0].argsort(kind="stable")]


def smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """Average each value with those before it, of which the first have fewer."""
    if window == 1:
        return values
    stops = np.arange(len(values)) + 1
    starts, sums = (stops - window).clip(0), np.append(0, values.cumsum())
    return (sums[stops] - sums[starts]) / (stops - starts)


def curve(runs: Sequence[Path], metric: str, x: str = "steps", window: int = 1) -> np.ndarray:
    """Return [points, 5]: x, the mean over runs, its 95% interval, and the number of runs.

    It covers the stretch that all of them have, so that no run's end looks like a change.
    """
    every = [series for run in runs if len(series := read_series(run, metric, x))]
    if not every:
        return np.zeros((0, 5))
    if len(every) == 1:
        grid, values = every[0][:, 0], smoothed(every[0][:, 1], window)[:, None]
    else:
        first, last = max(s[0, 0] for s in every), min(s[-1, 0] for s in every)
        grid = np.unique(np.clip(max(every, key=len)[:, 0], first, last))[
            : None if first <= last else 0
        ]
        values = np.stack([np.interp(grid, s[:, 0], smoothed(s[:, 1], window)) for s in every], 1)
    bounds = np.array([mean_interval(row) or [np.nan] * 2 for row in values.tolist()])
    return np.column_stack([grid, values.mean(1), bounds.reshape(-1, 2), 0 * grid + len(every)])
