"""Rows that never change once they are written, so that checkpoints can share their files."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from etude.core.partition import overlap

_FILE_BYTES = 2**27


def holds_rows(file: str) -> bool:
    return bool(_span(file.partition("-")[0], file))


def _span(name: str, file: str) -> range:
    found = re.fullmatch(rf"{re.escape(name)}-([0-9]+)-([0-9]+)\.safetensors", file)
    return range(int(found[1]), int(found[2])) if found else range(0)


@dataclass(frozen=True)
class Ledger:
    """A value of a saved state. `rows` are numbered from the first that there ever was."""

    name: str
    rows: range
    row_bytes: int
    read: Callable[[range], dict[str, Tensor]]

    def save(self, folder: Path, earlier: Path | None) -> dict[str, str]:
        """Write the rows that the files beside the manifest `earlier` lack, and link the others.

        Returns:
            The checksums of the linked files.
        """
        linked, at = {}, self.rows.start
        with contextlib.suppress(OSError, ValueError):  # it is gone, or on another file system
            listed = json.loads(earlier.read_bytes())["checksums"] if earlier else {}
            for file in sorted(listed):
                if earlier and at in (span := _span(self.name, file)):
                    os.link(earlier.with_name(file), folder / file)
                    linked[file], at = listed[file], span.stop
        for start in range(at, self.rows.stop, most := max(1, _FILE_BYTES // self.row_bytes)):
            part = range(start, min(start + most, self.rows.stop))
            file = f"{self.name}-{part.start:012d}-{part.stop:012d}.safetensors"
            save_file(self.read(part), folder / file)
        return linked


@dataclass(frozen=True)
class StoredLedger:
    name: str
    rows: range
    folder: Path

    def parts(self, wanted: range) -> Iterator[tuple[range, dict[str, Tensor]]]:
        for path in sorted(self.folder.iterdir()):
            if rows := overlap(span := _span(self.name, path.name), wanted):
                within = slice(rows.start - span.start, rows.stop - span.start)
                yield rows, {key: column[within] for key, column in load_file(path).items()}
