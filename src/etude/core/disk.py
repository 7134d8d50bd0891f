"""Files that are written whole or not at all, and what to say when the disk is full."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etude.core.errors import EtudeError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a name to write to. That file replaces `path` once all of it is on disk."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as draft:
        draft.write_bytes(content)


def is_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in _FULL


def as_os_error(error: Exception, path: Path) -> OSError | None:
    """The writers in Rust (safetensors, tokenizers) and `copytree` give the cause only in words."""
    if isinstance(error, OSError) and error.errno:
        return None
    found = re.search(r"(?:\(os error|\[Errno) (\d+)[)\]]", str(error))
    return OSError(int(found[1]), os.strerror(int(found[1])), str(path)) if found else None


@contextmanager
def explaining_a_full_disk(
    place: Callable[[], Any], then: str = "the same command then goes on from what is saved"
) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_full(error):
            raise
        raise EtudeError(
            f"Can't write to {place()}: {error.strerror}. Free some space; {then}."
        ) from error
