"""Chooses the episodes that traces.html shows. They are kept in a run's record, to resume with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etude.run.viewer import write_viewer

TRACES = "traces"
"""The key under which an iteration's episodes come with its metrics."""


def keep(record: dict[str, Any], iteration: int, episodes: list[dict[str, Any]]) -> None:
    """Keep those of the newest iteration, and of iterations 1, 4, 16 and so on."""
    earlier = [(n, some) for n, some in record.get(TRACES, ()) if n == 4 ** (n.bit_length() // 2)]
    record[TRACES] = [*earlier, (iteration, episodes)]


def write(folder: Path, record: dict[str, Any], held_out: Sequence[Any] = ()) -> Path | None:
    batches = [{"label": f"Iteration {n}", "episodes": e} for n, e in record.get(TRACES, ())][::-1]
    batches += [{"label": "Held out", "episodes": held_out}] if held_out else []
    if not batches:
        return None
    write_viewer(folder / "traces.html", folder.resolve().name, batches)
    return folder / "traces.html"
