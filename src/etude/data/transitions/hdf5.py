"""Reads arrays from one HDF5 file, and never from the others to which it may point."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from etude.core.errors import DamagedError, InputError, first_line, require, suggest
from etude.data.lerobot import files
from etude.data.lerobot.files import FETCH_AGAIN

_DEPTH = 8  # of groups and of links, either of which may form a circle
_CHUNK_CACHE = 16 * 2**20  # or each episode would unpack the chunks that it shares again


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    h5py = require("h5py", "offline")
    with files.opened(path):
        if not h5py.is_hdf5(path):
            raise InputError(
                f"{path} is not an HDF5 file. Give one, or the folder of a LeRobot or Minari "
                "data set."
            )
    with _reading(path), h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE) as file:
        yield file


@contextmanager
def _reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise InputError(f"Another program is writing {path}. Let it finish first.") from None
    except (OSError, RuntimeError, KeyError) as error:  # as h5py reports a broken structure
        raise DamagedError(f"{path} can't be read ({first_line(error)}). {FETCH_AGAIN}") from None


def _elsewhere(group: Any, name: str) -> InputError:
    return InputError(
        f"{group.file.filename}: '{_full(group, name)}' points to another file, which Etude does "
        "not follow. Copy its data into this one."
    )


def _full(group: Any, name: str) -> str:
    return f"{group.name}/{name}".strip("/")


def is_group(node: Any) -> bool:
    return hasattr(node, "keys")


def child(group: Any, name: str, depth: int = 0) -> Any:
    """Return `group[name]`, with a look at each link before it is followed."""
    h5py, node = require("h5py", "offline"), group.file if name.startswith("/") else group
    for key in (key for key in name.split("/") if key not in ("", ".")):
        link = node.get(key, getlink=True) if is_group(node) and depth < _DEPTH else None
        if link is None:
            hint = suggest(key, node) if is_group(node) and depth < _DEPTH else ""
            raise InputError(f"{group.file.filename} has no '{_full(node, key)}'. {hint}".strip())
        if isinstance(link, h5py.ExternalLink):
            raise _elsewhere(node, key)
        node = child(node, link.path, depth + 1) if isinstance(link, h5py.SoftLink) else node[key]
    if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
        raise _elsewhere(group, name)
    return node


def _holds_numbers(node: Any) -> bool:
    if not getattr(node, "shape", None):
        return False
    return (
        np.dtype(require("h5py", "offline").check_vlen_dtype(node.dtype) or node.dtype).kind
        in "biuf"
    )


def array(group: Any, name: str) -> Any:
    """Return a data set with rows of numbers, unread."""
    if not _holds_numbers(node := child(group, name)):
        raise InputError(
            f"{group.file.filename}: '{_full(group, name)}' must be an array of numbers, with a "
            "row for each step. Store it as one."
        )
    return node


def layout(group: Any, name: str, depth: int = 0) -> Any:
    """Return an array, or a group as a dict of those that it holds. Text is left out."""
    if not is_group(node := child(group, name)) or depth == _DEPTH:
        return array(group, name)
    kept = [key for key in node if is_group(part := child(node, key)) or _holds_numbers(part)]
    return {key: layout(node, key, depth + 1) for key in kept}


def names(group: Any, depth: int = 0) -> list[str]:
    """List what a group holds, down to its arrays. Links are listed and not followed."""
    found, hard = [], require("h5py", "offline").HardLink
    for key in group:
        is_here = isinstance(group.get(key, getlink=True), hard)
        inner = (
            names(group[key], depth + 1) if is_here and depth < 2 and is_group(group[key]) else []
        )
        found += [f"{key}/{name}" for name in inner] or [key]
    return found


def rows(node: Any, start: int = 0, stop: int | None = None) -> np.ndarray:
    try:
        return node[start:stop]
    except OSError as error:
        raise DamagedError(
            f"{node.file.filename}: '{node.name[1:]}' can't be read ({first_line(error)}). "
            f"{FETCH_AGAIN} If it is whole, store it with gzip or without compression."
        ) from None


def numbered(group: Any, prefix: str) -> list[int]:
    """Return each N for which the group holds `{prefix}N`."""
    ends = [key.removeprefix(prefix) for key in group if key.startswith(prefix)]
    return sorted(int(end) for end in ends if end.isdecimal() and str(int(end)) == end)
