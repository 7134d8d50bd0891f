"""Keeps the rows of a source of any size, in chunks that are decoded when they are asked for."""

import bisect
import io
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from etude.core.errors import InputError

Row = dict[str, Any]
_IN_MEMORY = 2**25


@dataclass
class Chunk:
    """Some neighbouring rows of one file."""

    source: str
    unit: str
    numbers: Sequence[int]
    """Where each row stands, in lines or rows."""
    size: int
    """Roughly how many bytes the rows take; 0 if they come from no file."""

    pads_with_nulls: ClassVar[bool] = False
    """Whether each nested object has the keys of all the others."""

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.numbers[index]}"

    def rows(self) -> list[Row]:
        raise NotImplementedError

    def row(self, index: int) -> Row:
        return self.rows()[index]

    def columns(self, names: Sequence[str]) -> list[list[Any]]:
        """Return the cells under these exact names, with None where a row has none."""
        rows = self.rows()
        return [[row.get(name) for row in rows] for name in names]

    def content(self) -> bytes:
        """Return bytes that differ if the rows do."""
        return repr(self.rows()).encode()


@dataclass
class Listed(Chunk):
    listed: list[Row]

    def rows(self) -> list[Row]:
        return self.listed


def _packed(chunk: Chunk) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # rows hold no cycles, so no text need be remembered
    pickler.dump(chunk)
    return file.getvalue()


class Table:
    """A private copy of the rows, so that a file may change or vanish while a run goes on."""

    def __init__(self) -> None:
        self.size = 0
        self._starts = [0]
        self._chunks: list[Chunk | tuple[int, int]] = []
        self._open()

    def _open(self) -> None:
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        self._last: tuple[int, Chunk] | None = None
        weakref.finalize(self, self._spool.close)

    def __len__(self) -> int:
        return self._starts[-1]

    def add(self, chunk: Chunk) -> Chunk:
        self._chunks.append(self._write(_packed(chunk)) if chunk.size else chunk)
        self._starts.append(len(self) + len(chunk))
        self.size += chunk.size
        return chunk

    def _write(self, data: bytes) -> tuple[int, int]:
        try:
            start = self._spool.seek(0, 2)
            self._spool.write(data)
            self._spool.flush()
        except OSError as error:
            raise InputError(
                f"Can't keep a copy of the data in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a folder with room for it."
            ) from None
        return start, len(data)

    def _chunk(self, number: int) -> Chunk:
        if isinstance(place := self._chunks[number], Chunk):
            return place
        with self._lock:
            if self._last is None or self._last[0] != number:
                self._spool.seek(place[0])
                self._last = number, pickle.loads(self._spool.read(place[1]))
            return self._last[1]

    def chunks(self) -> Iterator[Chunk]:
        return map(self._chunk, range(len(self._chunks)))

    def find(self, index: int) -> tuple[Chunk, int]:
        """Return the chunk that holds a row, and the row's place in it."""
        number = bisect.bisect_right(self._starts, index) - 1
        return self._chunk(number), index - self._starts[number]

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            self._spool.seek(0)
            return self.size, self._starts, self._chunks, self._spool.read()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.size, self._starts, self._chunks, data = state
        self._open()
        self._write(data)
