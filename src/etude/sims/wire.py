"""Messages between two interpreters: JSON, with its arrays beside it. Nothing is pickled."""

from __future__ import annotations

import json
import math
import mmap
import os
import socket
import struct
from typing import Any

import numpy as np

from .base import to_numpy

FORMAT = 1
_HEAD = struct.Struct("!QQ")


class Wire:
    """The two sides take turns, so one piece of shared `memory` serves both.

    Without that file descriptor, the arrays follow on the socket.
    """

    def __init__(self, connection: socket.socket, memory: int | None = None) -> None:
        self.connection, self._file = connection, memory
        self._memory: Any = b""

    def _mapped(self, size: int) -> Any:
        assert self._file is not None
        if len(self._memory) < size:
            if os.fstat(self._file).st_size < size:
                os.ftruncate(self._file, size)
            self._memory = mmap.mmap(self._file, size)
        return self._memory

    def send(self, message: Any) -> None:
        arrays: list[np.ndarray] = []

        def placeholder(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            arrays.append(array := np.ascontiguousarray(to_numpy(value)))
            if array.dtype.hasobject:
                raise TypeError(f"A {type(value).__name__} can't be sent to another interpreter.")
            return {"$array": [array.dtype.str, array.shape]}

        text = json.dumps(message, default=placeholder).encode()
        size = sum(array.nbytes for array in arrays)
        block, start = bytearray(size) if self._file is None else self._mapped(size), 0
        for array in (array for array in arrays if array.size):
            np.ndarray(array.shape, array.dtype, block, start)[...] = array
            start += array.nbytes
        beside = block if self._file is None else b""
        self.connection.sendall(b"".join([_HEAD.pack(len(text), size), text, beside]))

    def _read(self, size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size:
            if not (count := self.connection.recv_into(memoryview(data)[done:])):
                raise EOFError("The other side has gone.")
            done += count
        return data

    def receive(self, at_most: int = 2**40) -> Any:
        length, size = _HEAD.unpack(self._read(_HEAD.size))
        if length + size > at_most:
            raise EOFError("The other side speaks another protocol.")
        text, start = self._read(length), 0
        block = self._read(size) if self._file is None else self._mapped(size)

        def restored(value: dict[str, Any]) -> Any:
            nonlocal start
            if "$array" not in value:
                return value
            kind, shape = value["$array"]
            count = math.prod(shape)
            array = np.frombuffer(block, kind, count, start) if count else np.zeros(0, kind)
            start += array.nbytes
            return array.reshape(shape).copy()

        return json.loads(text, object_hook=restored)
