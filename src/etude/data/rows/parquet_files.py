"""Reads Parquet a few rows at a time, however large its row groups are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, first_line, require
from etude.data.rows.table import Chunk, Row

_BYTES = 2**18


@dataclass
class ArrowRows(Chunk):
    batch: Any

    pads_with_nulls = True

    def rows(self) -> list[Row]:
        return self.batch.to_pylist()

    def row(self, index: int) -> Row:
        return self.batch.slice(index, 1).to_pylist()[0]

    def columns(self, names: Sequence[str]) -> list[list[Any]]:
        present = self.batch.schema.names
        return [
            self.batch.column(name).to_pylist() if name in present else [None] * len(self)
            for name in names
        ]

    def content(self) -> bytes:
        return self.batch.serialize().to_pybytes()


def read_parquet(path: Path) -> Iterator[Chunk]:
    arrow, parquet = require("pyarrow", "llm"), require("pyarrow.parquet", "llm")
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size = 1 + sum(group.total_byte_size for group in groups)
            rows, done = min(2000, 1 + _BYTES * file.metadata.num_rows // size), 0
            for batch in file.iter_batches(rows, use_threads=False):
                numbers = range(done + 1, done + len(batch) + 1)
                yield ArrowRows(str(path), "row", numbers, 1 + batch.nbytes, batch)
                done += len(batch)
    except (arrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is not a whole Parquet file ({first_line(error)}). Export or copy it again."
        ) from None
