"""Draws learning curves, or writes their numbers."""

import csv
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from etude.core.disk import atomic_file, explaining_a_full_disk
from etude.core.errors import InputError, first_line, suggest
from etude.run import curves
from etude.run.folder import iterate_metrics

_USUAL = ("reward", "success", "loss", "entropy")
_FORMATS = (".png", ".pdf", ".svg", ".csv")
Groups = dict[str, list[Path]]
Curve = Callable[..., np.ndarray]


def _thinned(series: np.ndarray, most: int) -> np.ndarray:
    return np.array([part.mean(0) for part in np.array_split(series, min(most, len(series)))])


def sparkline(run: Path) -> str:
    """Return the training reward as one line of text."""
    if not len(series := curves.read_series(run, "reward")):
        return ""
    values = _thinned(series, 40)[:, 1]
    levels = np.round(7 * (values - values.min()) / (np.ptp(values) or 1)).astype(int)
    return "".join("▁▂▃▄▅▆▇█"[level] for level in levels)


def plot(
    folders: Sequence[Path],
    to: Path,
    metrics: Sequence[str] = (),
    x: str = "steps",
    group: Sequence[str] | Groups = (),
    smooth: int = 1,
) -> None:
    """Write a panel for each metric, with a line for each group of runs, or as keys group them."""
    if to.suffix.lower() not in _FORMATS:
        raise InputError(f"Can't write {to}. Let --to end in one of {', '.join(_FORMATS)}.")
    runs = curves.find_runs(folders)
    known = {name for run in runs for line in iterate_metrics(run) for name in line}
    for metric in {*metrics, x} - known:
        raise InputError(f"No run has the metric '{metric}'. {suggest(metric, known)}")
    shown = list(metrics) or [metric for metric in _USUAL if metric in known] or ["elapsed_s"]
    write = _tabulate if to.suffix.lower() == ".csv" else _draw
    curve = functools.partial(curves.curve, x=x, window=smooth)
    groups = group if isinstance(group, dict) else curves.grouped(runs, group)
    try:
        with explaining_a_full_disk(lambda: to, "then give the same command"):
            write(groups, shown, x, curve, to)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Can't write {to} ({first_line(error)}). Choose another --to.") from None


def _cell(text: str) -> str:
    """A spreadsheet would take these for the start of a formula."""
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text


def _tabulate(groups: Groups, metrics: list[str], x: str, curve: Curve, to: Path) -> None:
    with atomic_file(to) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["group", "metric", _cell(x), "mean", "low", "high", "runs"])
        for label, runs in groups.items():
            for metric in metrics:
                for row in curve(runs, metric).tolist():
                    numbers = ("" if math.isnan(value) else f"{value:.12g}" for value in row)
                    table.writerow([_cell(label), _cell(metric), *numbers])


def _draw(groups: Groups, metrics: list[str], x: str, curve: Curve, to: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(2, len(metrics))
    rows = -(-len(metrics) // columns)
    height = 3.4 * rows + 0.22 * (len(groups) - 1)  # the legend takes a row for each
    figure = Figure(figsize=(5.5 * columns, height), layout="constrained")
    lines = {}
    for number, metric in enumerate(metrics, start=1):
        axes, title = figure.add_subplot(rows, columns, number), metric
        for index, (label, runs) in enumerate(groups.items()):
            colour, dashes = f"C{index % 10}", ("-", "--", ":", "-.")[index // 10 % 4]
            if len(points := curve(runs, metric)):
                at, mean, low, high, _ = _thinned(points, 200).T
                name = f"{label} ({len(runs)} runs, 95%)" if len(runs) > 1 else label
                marker = "." if len(at) < 20 else ""
                (lines[name],) = axes.plot(at, mean, colour, ls=dashes, marker=marker)
                axes.fill_between(at, low, high, color=colour, alpha=0.15, linewidth=0)
            if len(points := curve(runs, f"validation/{metric}", window=1)):
                axes.plot(*points.T[:2], f"{colour}o", fillstyle="none")
                title = f"{metric} (circles: validation)"
        axes.set_title(title, parse_math=False)
        axes.set_xlabel(x, parse_math=False)
        axes.grid(alpha=0.3)
    if sum(map(len, groups.values())) > 1:
        legend = figure.legend(lines.values(), ["run"] * len(lines), loc="outside lower center")
        for text, name in zip(legend.get_texts(), lines, strict=True):
            text.set(text=name, parse_math=False)  # a name is text, even with _ or $ in it
    with atomic_file(to) as draft:
        figure.savefig(draft, format=to.suffix[1:].lower(), dpi=110)
