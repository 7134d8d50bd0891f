"""Learning curves from metrics.jsonl."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from etude.core.errors import InputError, first_line, suggest
from etude.run.folder import iterate_metrics

_USUAL = ("reward", "success", "loss", "entropy")


def read_series(run: Path, metric: str) -> np.ndarray:
    """Return [points, 2]: the steps and the value, wherever the metric is a number."""
    lines = (m for m in iterate_metrics(run) if isinstance(m.get(metric), int | float))
    return np.fromiter(((m["steps"], m[metric]) for m in lines), np.dtype((float, 2)))


def _thinned(series: np.ndarray, most: int) -> np.ndarray:
    return np.array([part.mean(0) for part in np.array_split(series, min(most, len(series)))])


def sparkline(run: Path) -> str:
    """Return the training reward as one line of text."""
    if not len(series := read_series(run, "reward")):
        return ""
    values = _thinned(series, 40)[:, 1]
    levels = np.round(7 * (values - values.min()) / (np.ptp(values) or 1)).astype(int)
    return "".join("▁▂▃▄▅▆▇█"[level] for level in levels)


def plot(runs: Sequence[Path], to: Path, metrics: Sequence[str] = ()) -> None:
    """Draw a panel for each metric, with a line for each run and its validation as dots."""
    from matplotlib.figure import Figure

    known: set[str] = set()
    for run in runs:
        if not (names := {name for line in iterate_metrics(run) for name in line}):
            raise InputError(f"{run} has no lines in a metrics.jsonl. Give the folder of a run.")
        known |= names
    for metric in set(metrics) - known:
        raise InputError(f"No run has the metric '{metric}'. {suggest(metric, known)}")
    shown = list(metrics) or [metric for metric in _USUAL if metric in known] or ["elapsed_s"]
    columns = min(2, len(shown))
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(5.5 * columns, 3.4 * rows), layout="constrained")
    lines = {}
    for number, metric in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, number)
        for index, run in enumerate(runs):
            if len(series := read_series(run, metric)):
                marker = "." if len(series) < 20 else ""
                (lines[run],) = axes.plot(
                    *_thinned(series, 200).T, f"C{index % 10}-", marker=marker
                )
            axes.plot(
                *read_series(run, f"validation/{metric}").T, f"C{index % 10}o", fillstyle="none"
            )
        dots = " (circles: validation)" if f"validation/{metric}" in known else ""
        axes.set_title(metric + dots, parse_math=False)
        axes.set_xlabel("steps")
        axes.grid(alpha=0.3)
    if len(runs) > 1:
        legend = figure.legend(lines.values(), ["run"] * len(lines), loc="outside lower center")
        for text, run in zip(legend.get_texts(), lines, strict=True):
            text.set(text=str(run), parse_math=False)  # a name is text, even with _ or $ in it
    try:
        figure.savefig(to, dpi=110)
    except (FileNotFoundError, IsADirectoryError, PermissionError, ValueError) as error:
        raise InputError(f"Can't write {to} ({first_line(error)}). Choose another --to.") from None
