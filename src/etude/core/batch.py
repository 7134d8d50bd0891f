"""A batch is a plain dict of tensors with one row for each sample.

Three things in it are not indexed by row: a tensor without dimensions, a `Shared` table, and
`meta`, which holds lists of Python objects. docs/api.md lists the keys.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from etude.core.tree import tree_map

Batch = dict[str, Any]


class Shared(dict[str, Any]):
    """Tensors that rows refer to by index, such as a group's prompt. Minibatches keep it whole."""


def num_rows(batch: Batch) -> int:
    return int(batch["action"].shape[0])


def select(batch: Any, rows: Tensor | slice) -> Any:
    """Return the given rows of a batch, or of any part of one."""
    if isinstance(batch, Tensor):
        return batch[rows] if batch.ndim else batch
    if isinstance(batch, Shared):
        return batch
    if isinstance(batch, dict):
        return {key: select(value, rows) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(select(value, rows) for value in batch)
    if isinstance(batch, list):
        return batch[rows] if isinstance(rows, slice) else [batch[i] for i in rows.tolist()]
    return batch


def split(batch: Batch, size: int | None) -> Iterator[Batch]:
    """Yield consecutive pieces of at most `size` rows."""
    rows = num_rows(batch)
    if size is None or 0 < rows <= size:
        yield batch
    else:
        for start in range(0, rows, size):
            yield select(batch, slice(start, start + size))


def concat(parts: Sequence[Any]) -> Any:
    """Put batches end to end, and their `Shared` tables too. Rows of tokens are padded with 0."""
    first = parts[0]
    if isinstance(first, dict):
        return type(first)({key: concat([part[key] for part in parts]) for key in first})
    if isinstance(first, tuple):
        return tuple(map(concat, zip(*parts, strict=True)))
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if first.ndim == 2 and len(widths := {part.shape[1] for part in parts}) > 1:
        parts = [torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])) for x in parts]
    return torch.cat(list(parts))


def to_device(batch: Any, device: torch.device) -> Any:
    return tree_map(
        lambda x: x.to(device) if isinstance(x, Tensor) and x.device != device else x, batch
    )


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Give [B] values trailing axes, so that they broadcast against [B, ...] by row."""
    return values.reshape(*values.shape, *(1,) * (like.ndim - values.ndim))
