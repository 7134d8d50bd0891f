"""Finds a data set's files, and tells from a few bytes whether each is whole."""

import hashlib
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from etude.core.errors import DamagedError, InputError

FETCH_AGAIN = "Download or copy the data set again."
HASHED_BYTES = 128 * 2**20
_LFS_POINTER = b"version https://git-lfs"


def stays_inside(name: str) -> bool:
    """Judge by the name alone: a hub cache is made of links that lead elsewhere."""
    path = PureWindowsPath(name)  # knows both separators
    return not path.anchor and ".." not in path.parts and "\0" not in name


def fill(template: str, source: Path, **values: int | str) -> str:
    """Fill in a path template. `str.format` would let a data set reach into attributes."""

    def field(match: re.Match[str]) -> str:
        return str(values[match[1]]).zfill(int(match[2] or 0)) if match[1] in values else match[0]

    name = re.sub(r"\{(\w+)(?::0(\d)d?|:d)?\}", field, template)
    if "{" in name:
        raise InputError(
            f"{source}: can't fill in the path '{template}'. It may name {', '.join(values)}, "
            "each as {name} or {name:03d}."
        )
    if not stays_inside(name):
        raise InputError(
            f"{source}: the path '{name}' leads outside the data set. Move the files into its "
            "folder, or link to them from there."
        )
    return name


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise DamagedError(
                    f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in the "
                    "data set's folder, or fetch it with `hf download --repo-type dataset`."
                )
            file.seek(0)
            yield file
    except (FileNotFoundError, NotADirectoryError):
        link = ": it is a link to nothing" if path.is_symlink() else ""
        raise DamagedError(f"{path} is missing{link}. {FETCH_AGAIN}") from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the file.") from None


def check_parquet(path: Path) -> None:
    with opened(path) as file:
        head = file.read(4)
        file.seek(max(4, file.seek(0, os.SEEK_END) - 4))
        if head != b"PAR1" or file.read(4) != b"PAR1":
            raise DamagedError(
                f"{path} is not a whole Parquet file: it was cut short, or its recording was not "
                f"finalised. {FETCH_AGAIN}"
            )


def check_mp4(path: Path) -> None:
    """An MP4 file is a row of boxes that state their sizes, and `moov` is its index."""
    with opened(path) as file:
        size, at, indexed = file.seek(0, os.SEEK_END), 0, False
        while at + 8 <= size:
            file.seek(at)
            length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
            length = {0: size - at, 1: long_length}.get(length, length)
            if length < 8:
                break
            at, indexed = at + length, indexed or kind == b"moov"
        if at > size or not indexed:
            raise DamagedError(f"{path} is not a whole MP4 file. {FETCH_AGAIN}")


def digest(paths: Sequence[Path]) -> str:
    """Hash files whole, or if they are too large, their sizes and eight spans of each."""
    found = hashlib.sha256()
    sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
    whole = sum(sizes) <= HASHED_BYTES
    span = max(64, HASHED_BYTES // (8 * len(paths) or 1))
    for path, size in zip(paths, sizes, strict=True):
        found.update(size.to_bytes(8))
        with opened(path) as file:
            if whole or size <= 8 * span:
                while block := file.read(2**20):
                    found.update(block)
            else:
                for i in range(8):
                    found.update(os.pread(file.fileno(), span, (size - span) * i // 7))
    return found.hexdigest()
