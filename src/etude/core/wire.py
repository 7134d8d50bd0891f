"""The messages of a policy server: msgpack maps with arrays, as openpi writes them."""

import base64
import json
from typing import Any

import numpy as np

from etude.core.errors import InputError, first_line, require
from etude.core.tree import Path

FORMAT = 1
BAD_REQUEST = "Bad request: "
"""Starts the text of an error that the client caused."""
_UNREADABLE = (ValueError, TypeError, KeyError, OverflowError, RecursionError, SyntaxError)


def part_name(path: Path) -> str:
    """Return what a message calls a part of a control policy's observation."""
    return "/".join(["observation", *map(str, path)])


def _dtype(name: Any, kinds: str = "biufSU") -> np.dtype:
    if (dtype := np.dtype(name)).kind not in kinds:
        raise TypeError(f"it holds values of the type {dtype}")
    return dtype


def _encoded(value: Any) -> Any:
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": _dtype(value.dtype).str}
    array = np.asarray(value)
    described = {b"dtype": _dtype(array.dtype).str, b"shape": array.shape}
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return {b"__ndarray__": True, b"data": data} | described


def _decoded(entry: dict[Any, Any]) -> Any:
    if b"__ndarray__" in entry:
        return np.frombuffer(entry[b"data"], _dtype(entry[b"dtype"])).reshape(entry[b"shape"])
    if b"__npgeneric__" in entry:
        return _dtype(entry[b"dtype"], "biuf").type(entry[b"data"])
    if "base64" in entry:
        data = base64.b64decode(entry["base64"], validate=True)
        return np.frombuffer(data, _dtype(entry["dtype"])).reshape(entry["shape"])
    return entry


def pack(message: dict[str, Any]) -> bytes:
    try:
        return require("msgpack", "serve").packb(message, default=_encoded)
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(f"Send arrays, numbers and text ({first_line(error)}).") from None


def pack_json(message: dict[str, Any]) -> bytes:
    return json.dumps(message, default=lambda array: array.tolist()).encode()


def unpack(data: bytes, *, as_json: bool = False) -> dict[str, Any]:
    """Return a message, whose arrays are read-only."""
    read = json.loads if as_json else require("msgpack", "serve").unpackb
    form = "a JSON object" if as_json else "a msgpack map"
    try:
        message = read(data, object_hook=_decoded)
    except _UNREADABLE as error:
        raise InputError(f"Send {form} ({first_line(error)[:200]}).") from None
    if not isinstance(message, dict):
        raise InputError(f"Send {form}, not a value of the type {type(message).__name__}.")
    return message
