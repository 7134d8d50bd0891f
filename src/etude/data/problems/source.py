"""The problems of some files or of a task, each built when it is asked for."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from etude.core.errors import InputError
from etude.data.problems import digests
from etude.data.problems.config import DataConfig
from etude.data.problems.layout import find_layout
from etude.data.problems.reader import Problem, Reader
from etude.data.rows.table import Chunk, Table

LARGE_ROWS, LARGE_BYTES = 50_000, 2**27
"""Beyond either, only the first rows are checked in full before training."""
FIRST_ROWS, _FIRST_BYTES = 2000, 2**25


@contextlib.contextmanager
def _located(chunk: Chunk, index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{chunk.where(index)}: {error}") from None


class Source:
    """Reads all the rows once, and keeps of each only a number that stands for its prompt."""

    def __init__(
        self, name: str, chunks: Iterator[Chunk], config: DataConfig, replies: bool, lone_file: bool
    ) -> None:
        self._table = table = Table()
        self._built: dict[int, Problem] = {}
        chunks = map(table.add, chunks)
        self.large = any(
            len(table) > LARGE_ROWS or table.size > LARGE_BYTES for chunk in chunks if chunk.size
        )
        if not len(table):
            raise InputError(f"{name} has no rows. Write one problem on each line.")
        first = self._first_chunks()
        rows = [row for chunk in first for row in chunk.rows()]
        self._reader = Reader(find_layout(rows, config, name, lone_file=lone_file), config, replies)
        self.layout = self._reader.layout
        self.stored_digest: str | None = None
        ids, self.digest = self._check(first, rows)
        self.checked = len(rows)
        if self.large:
            ids, self.digest = self._skim(itertools.chain(table.chunks(), chunks))
        # Eight bytes order the prompts as their whole hashes do.
        self.ids = np.frombuffer(ids, ">u8")[::4].astype(np.uint64)
        self.usable = np.flatnonzero(self._imitated()) if replies else np.arange(len(table))

    def _first_chunks(self) -> list[Chunk]:
        first, rows, size = [], 0, 0
        for chunk in self._table.chunks():
            first.append(chunk)
            rows, size = rows + len(chunk), size + chunk.size
            if self.large and (rows >= FIRST_ROWS or size >= _FIRST_BYTES):
                break
        return first

    def _check(self, chunks: list[Chunk], rows: list[Any]) -> tuple[bytearray, str]:
        reader, ids, stored, meant = self._reader, bytearray(), [], []
        places = ((chunk, index) for chunk in chunks for index in range(len(chunk)))
        for number, (row, (chunk, index)) in enumerate(zip(rows, places, strict=True)):
            with _located(chunk, index):
                question = reader.question(row, chunk)
                problem = reader.problem(row, question, chunk, chunk.where(index))
            if not problem.images:
                self._built[number] = problem
            if not self.large:
                ids += question.digest()
                stored.append(digests.as_stored(row, problem, reader.layout))
                meant.append(digests.as_meant(problem, bytes(ids[-32:]), reader.layout))
        self.stored_digest = None if self.large else digests.digest(stored)
        return ids, digests.digest(meant)

    def _skim(self, chunks: Iterator[Chunk]) -> tuple[bytearray, str]:
        ids, content = bytearray(), hashlib.sha256()
        for chunk in chunks:
            ids += b"".join(digests.quick_digests(chunk, self._reader.layout) or self._hash(chunk))
            content.update(chunk.content())
        content.update(ids)
        return ids, content.hexdigest()

    def _hash(self, chunk: Chunk) -> Iterator[bytes]:
        for index, row in enumerate(chunk.rows()):
            with _located(chunk, index):
                yield self._reader.question(row, chunk).digest()

    def _imitated(self) -> Any:
        if (label := self._reader.layout.label) is None:
            return np.ones(len(self), bool)
        cells = (value for chunk in self._table.chunks() for value in chunk.columns([label])[0])
        return [self._reader.is_imitated({label: value}) for value in cells]

    def __len__(self) -> int:
        return len(self._table)

    def problem(self, number: int) -> Problem:
        if number in self._built:
            return self._built[number]
        chunk, index = self._table.find(number)
        row = chunk.row(index)
        with _located(chunk, index):
            question = self._reader.question(row, chunk)
            return self._reader.problem(row, question, chunk, chunk.where(index))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": {}}
