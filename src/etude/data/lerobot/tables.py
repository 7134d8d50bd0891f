"""Reads a few rows of large Parquet files in bounded memory, and keeps none of them open."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from etude.core.errors import DamagedError, first_line, require
from etude.data.lerobot.files import FETCH_AGAIN, check_parquet

CACHE_BYTES = 64 * 2**20
BLOCK_BYTES = 4 * 2**20


@contextmanager
def _parquet(path: Path, metadata: Any = None) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "robot"), require("pyarrow.parquet", "robot")
    try:
        with arrow.OSFile(str(path)) as file:
            # Without a buffer, a row group's whole column is read at once.
            yield parquet.ParquetFile(
                file,
                metadata=metadata,
                buffer_size=2**16,
                pre_buffer=False,
                page_checksum_verification=True,
            )
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        check_parquet(path)
        raise DamagedError(f"{path} is damaged ({first_line(error)}). {FETCH_AGAIN}") from None


def _require_columns(file: Any, names: list[str], path: Path) -> None:
    for name in sorted(set(names) - set(file.schema_arrow.names)):
        raise DamagedError(f"{path} has no column '{name}'. {FETCH_AGAIN}")


def read_table(path: Path, names: list[str] | None = None) -> Any:
    """Return a small file whole."""
    with _parquet(path) as file:
        _require_columns(file, names or [], path)
        table = file.read(names, use_threads=False)
        table.validate(full=True)  # or broken text is found only when it is used
        return table


def to_numbers(column: Any) -> np.ndarray | None:
    """Return all the numbers of a column, flat, or None if there are gaps or ragged rows."""
    compute = require("pyarrow.compute", "robot")
    column = getattr(column, "storage", column)
    while hasattr(column.type, "value_type") and hasattr(column, "flatten"):
        if column.null_count or len(compute.list_value_length(column).unique()) > 1:
            return None
        column = column.flatten()
    values = column.to_numpy(zero_copy_only=False)
    return None if column.null_count or values.dtype.kind not in "biuf" else values


class Tables:
    """Decodes columns in blocks of rows, and keeps the blocks and footers used last."""

    def __init__(self) -> None:
        self._cache: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Tables, ()

    def _recall(self, key: Hashable) -> Any:
        if key not in self._cache:
            return None
        self._cache.move_to_end(key)
        return self._cache[key][0]

    def _keep(self, key: Hashable, value: Any, size: int) -> None:
        size += 2048  # the objects around the data
        self._bytes += size - self._cache.pop(key, (None, 0))[1]
        self._cache[key] = value, size
        while self._bytes > CACHE_BYTES:
            self._bytes -= self._cache.popitem(last=False)[1][1]

    def _footer(self, path: Path) -> tuple[Any, np.ndarray]:
        """Return the metadata, and the row at which each row group starts or the last one ends."""
        if (footer := self._recall(path)) is None:
            with _parquet(path) as file:
                metadata = file.metadata
            sizes = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            footer = metadata, np.cumsum([0, *sizes])
            self._keep(path, footer, 10 * metadata.serialized_size)  # parsed, it is that much more
        return footer

    def count(self, path: Path) -> int:
        return int(self._footer(path)[1][-1])

    def runs(self, path: Path, name: str) -> Iterator[tuple[int, int, int]]:
        """Yield the value, first row and length of each run of equal integers in a column."""
        value, first, at = 0, 0, 0
        with _parquet(path, self._footer(path)[0]) as file:
            _require_columns(file, [name], path)
            for batch in file.iter_batches(columns=[name], use_threads=False):
                if (values := to_numbers(batch.column(0))) is None:
                    raise DamagedError(f"{path} has gaps in its column '{name}'. {FETCH_AGAIN}")
                for row in np.flatnonzero(np.diff(values, prepend=value)).tolist():
                    if at + row > first:
                        yield value, first, at + row - first
                    value, first = int(values[row]), at + row
                at += len(values)
        if at > first:
            yield value, first, at - first

    def read(self, path: Path, name: str, start: int, stop: int, row_bytes: int) -> Any:
        """Return some rows of a column as one Arrow array. `row_bytes` is a rough size."""
        metadata, bounds = self._footer(path)
        rows = max(1, BLOCK_BYTES // max(row_bytes, 1))
        parts = []
        while start < stop:
            group = int(np.searchsorted(bounds, start, side="right")) - 1
            number, skip = divmod(start - int(bounds[group]), rows)
            if (block := self._recall((path, name, group, number))) is None:
                last = (min(stop, int(bounds[group + 1])) - 1 - int(bounds[group])) // rows
                blocks = self._decode(path, metadata, name, group, rows, range(number, last + 1))
                block = require("pyarrow", "robot").concat_arrays(blocks)
            if not len(part := block.slice(skip, stop - start)):
                raise DamagedError(f"{path} has fewer rows than it states. {FETCH_AGAIN}")
            parts.append(part)
            start += len(part)
        return require("pyarrow", "robot").concat_arrays(parts)

    def _decode(
        self, path: Path, metadata: Any, name: str, group: int, rows: int, wanted: range
    ) -> list[Any]:
        """Parquet can't seek within a row group, so the blocks on the way are kept too."""
        blocks = []
        with _parquet(path, metadata) as file:
            _require_columns(file, [name], path)
            batches = file.iter_batches(rows, [group], [name], use_threads=False)
            for number, batch in zip(range(wanted.stop), batches, strict=False):
                block = batch.column(name)
                block.validate(full=True)
                self._keep((path, name, group, number), block, block.get_total_buffer_size())
                if number in wanted:
                    blocks.append(block)
        return blocks
