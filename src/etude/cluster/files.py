"""Carries files between processes that have no folder in common."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from etude.cluster.code import scratch
from etude.core.errors import EtudeError
from etude.core.ranks import Ranks

_CHUNK = 32 * 2**20


class Gone(EtudeError):
    """A file was asked of a process that has taken the place of the one that wrote it."""


class Outbox:
    """A folder on this node, whose files another process copies piece by piece."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(tempfile.mkdtemp(prefix="etude-", dir=scratch()))

    def empty(self) -> Path:
        shutil.rmtree(self.folder)
        self.folder.mkdir()
        return self.folder

    def sizes(self) -> dict[str, int]:
        files = sorted(file for file in self.folder.rglob("*") if file.is_file())
        return {str(file.relative_to(self.folder)): file.stat().st_size for file in files}

    def read(self, name: str, offset: int) -> bytes:
        if not (self.folder / name).is_file():
            raise Gone(f"{name} is no longer there.")
        with (self.folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK)


def copy(sizes: dict[str, int], read: Callable[[str, int], bytes], to: Path | None) -> None:
    """Write the files that `read` gives. Without a folder, only take part in the reading."""
    for name, size in sizes.items():
        if to is not None:
            (to / name).parent.mkdir(parents=True, exist_ok=True)
        for offset in range(0, max(size, 1), _CHUNK):
            chunk = read(name, offset)
            if to is not None:
                with (to / name).open("ab" if offset else "wb") as file:
                    file.write(chunk)


def carry(ranks: Ranks, sender: int, receivers: list[int], folder: Path | None) -> None:
    """Copy the sender's `folder` into each receiver's. Every rank calls it."""
    outbox = Outbox(folder) if ranks.rank == sender else None

    def read(name: str, offset: int) -> bytes:
        chunk = outbox.read(name, offset) if outbox else None
        return ranks.exchange([chunk if r in receivers else None for r in range(ranks.size)])[
            sender
        ]

    sizes = ranks.gather(outbox.sizes() if outbox else None)[sender]
    copy(sizes, read, folder if ranks.rank in receivers else None)
