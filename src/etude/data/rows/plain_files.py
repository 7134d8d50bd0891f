"""Reads plain text with one prompt on each line."""

from collections.abc import Iterator
from pathlib import Path

from etude.data.rows.table import Chunk, Listed
from etude.data.rows.text import whole_lines


def read_plain(path: Path, pieces: Iterator[str]) -> Iterator[Chunk]:
    """Quotes and commas are text like any other. Blank lines are passed over."""
    for span, block in whole_lines(path, pieces):
        lines = block.replace("\ufeff", "").replace("\x1a", "").split("\n")
        found = {n: text for n, line in enumerate(lines, span.start) if (text := line.strip())}
        if found:
            rows = [{"prompt": text} for text in found.values()]
            yield Listed(str(path), "line", list(found), len(block), rows)
