"""Tensors whose rows are spread over ranks or files, and how rows travel between processes."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from etude.core.partition import overlap


class Share(Tensor):
    """Has the shape of a whole tensor, and the values of only some rows, or of none."""

    start: int
    rows: Tensor

    @classmethod
    def of(cls, shape: Sequence[int], start: int = 0, rows: Tensor | None = None) -> "Share":
        share = torch.empty(shape, device="meta").as_subclass(cls)
        share.start, share.rows = start, torch.empty(0, *shape[1:]) if rows is None else rows
        return share


class Elsewhere(nn.Parameter):
    """Stands for a weight that the ranks keep in another form. All must `fetch` it together."""

    fetch: Callable[[], Tensor]


def is_sharded(tensor: Any) -> bool:
    # The second is a DTensor, whose module takes a second to import.
    return isinstance(tensor, Share) or hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Return the rows that this process holds, in the same memory."""
    if isinstance(tensor, Share):
        return tensor.rows
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Return every row. If the tensor is sharded, every rank must ask."""
    if isinstance(tensor, Elsewhere):
        return tensor.fetch()
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def held_rows(tensor: Any) -> range:
    if not is_sharded(tensor):
        return range(len(tensor) if tensor.ndim else 1)
    if isinstance(tensor, Share):
        return range(tensor.start, tensor.start + len(tensor.rows))
    mesh = tensor.device_mesh
    start = min(len(tensor), mesh.get_local_rank() * -(-len(tensor) // mesh.size()))
    return range(start, start + len(local(tensor)))


def write_rows(tensor: Tensor, start: int, rows: Tensor) -> None:
    """Copy in those of `rows`, which begin at row `start`, that this process holds."""
    held, rows = held_rows(tensor), torch.atleast_1d(rows)
    if both := overlap(held, range(start, start + len(rows))):
        into = torch.atleast_1d(local(tensor).detach())
        into[both.start - held.start : both.stop - held.start] = rows[
            both.start - start : both.stop - start
        ]


@dataclass(frozen=True)
class Pieces:
    """A stored tensor that several ranks wrote. Its pieces are mapped, and read when used."""

    shape: torch.Size
    pieces: Sequence[tuple[int, Tensor]]


def gathered(stored: Tensor | Pieces) -> Tensor:
    if isinstance(stored, Tensor):
        return stored
    return torch.cat([rows for _, rows in sorted(stored.pieces, key=lambda piece: piece[0])])


def stored_rows(stored: Tensor | Pieces, wanted: range) -> Tensor:
    """Return some rows, and read no others."""
    pieces = [(0, stored)] if isinstance(stored, Tensor) else stored.pieces
    cut = [(at, x[max(0, wanted.start - at) : max(0, wanted.stop - at)]) for at, x in pieces]
    return gathered(Pieces(stored.shape, cut))


@dataclass(frozen=True)
class Wired:
    """A tensor as NumPy holds it, which is how Ray passes it on without a copy."""

    array: np.ndarray
    dtype: str

    @classmethod
    def of(cls, tensor: Tensor, *, copy: bool = False) -> "Wired":
        host = tensor.detach().to("cpu", copy=copy).contiguous()
        bits = host.view(torch.int16) if host.dtype == torch.bfloat16 else host
        return cls(bits.numpy(), str(tensor.dtype).removeprefix("torch."))

    def view(self) -> Tensor:
        """Return the tensor in the same memory, which may be read-only."""
        if self.array.flags.writeable:
            return torch.from_numpy(self.array).view(getattr(torch, self.dtype))
        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(self.array).view(getattr(torch, self.dtype))


def _convert(value: Any, kind: type, function: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return type(value)({key: _convert(item, kind, function) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(_convert(item, kind, function) for item in value)
    return value


def to_wire(value: Any) -> Any:
    return _convert(value, Tensor, Wired.of)


def from_wire(value: Any) -> Any:
    return _convert(value, Wired, lambda wired: Wired(wired.array.copy(), wired.dtype).view())


Bucket = list[tuple[str, int, Wired]]
"""Pieces of weights: each has its tensor's name and its first row."""


Named = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def buckets(tensors: Named, size: int) -> Iterator[Bucket]:
    """Copy the rows that this process holds into buckets of at most `size` bytes, or one row."""
    bucket: Bucket = []
    filled = 0
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        rows, start = torch.atleast_1d(local(tensor)), held_rows(tensor).start
        for piece in rows.split(max(1, size * len(rows) // rows.nbytes)) if rows.numel() else ():
            if bucket and filled + piece.nbytes > size:
                yield bucket
                bucket, filled = [], 0
            bucket.append((name, start, Wired.of(piece, copy=True)))
            filled, start = filled + piece.nbytes, start + len(piece)
    if bucket:
        yield bucket


def pour(given: Iterable[Bucket], into: Iterable[tuple[str, Tensor]]) -> None:
    """Write each piece to every tensor of its name."""
    targets: dict[str, list[Tensor]] = {}
    for name, tensor in into:
        targets.setdefault(name, []).append(tensor)
    for bucket in given:
        for name, start, piece in bucket:
            for tensor in targets.get(name, ()):
                write_rows(tensor, start, piece.view())
