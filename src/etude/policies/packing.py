"""Runs many sequences as one, with every shared token computed once and no padding.

The sequences form a tree, which forks wherever two of them first differ. A model sees the tree's
tokens in one row, and only its attention needs to know how they are related. That takes three
levels in turn, each of about one length: the start of all prompts, their rests, and continuations.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

Tokens = Sequence[int]


class Layout(Protocol):
    """Tokens for one forward pass, and which of them attend to which."""

    tokens: Tensor
    positions: Tensor

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """Map [tokens, heads, width] queries, keys and values to outputs of the same form."""


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the start that both have."""
    differ = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differ, min(len(first), len(second)))


def common_start(sequences: Sequence[Tokens]) -> list[int]:
    low, high = min(map(tuple, sequences)), max(map(tuple, sequences))
    return list(low[: shared_length(low, high)])


def _padded(rows: Sequence[list[int]], device: torch.device) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([row + row[-1:] * (longest - len(row)) for row in rows], device=device)


class Tree:
    """A `Layout` of prompts and their continuations.

    Attributes:
        paths: For each sequence, where its tokens lie in `tokens`.
        on_keys: If set, is given each layer's number, keys and values, to fill a cache.
    """

    on_keys: Callable[[int, Tensor, Tensor], None] | None = None

    def __init__(
        self, prompts: Sequence[Tokens], continuations: Sequence[Tokens], device: torch.device
    ) -> None:
        common = len(common_start(prompts))
        tokens: list[int] = []
        positions: list[int] = []
        places: dict[tuple[int, int], int] = {}  # of each token, by the place of the one before it

        def grown(before: list[int], piece: Tokens) -> list[int]:
            path = before.copy()
            for token in piece:
                path.append(places.setdefault((path[-1] if path else -1, token), len(tokens)))
                if path[-1] == len(tokens):
                    tokens.append(token)
                    positions.append(len(path) - 1)
            return path

        self.paths: list[list[int]] = [[] for _ in prompts]
        self._levels: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        for pieces in ([p[:common] for p in prompts], [p[common:] for p in prompts], continuations):
            paths: dict[Any, list[int]] = {}
            own: list[list[int]] = []
            seen: list[list[int]] = []
            for row, piece in enumerate(pieces):
                first, identity = len(tokens), (tuple(self.paths[row][-1:]), *piece)
                if identity not in paths:
                    paths[identity] = grown(self.paths[row], piece)
                self.paths[row] = paths[identity]
                if len(tokens) > first:
                    own.append(list(range(first, len(tokens))))
                    seen.append(self.paths[row])
            if own:
                self._add_level(own, seen, positions, device)
        self.tokens = torch.tensor(tokens, device=device)
        self.positions = torch.tensor(positions, device=device)

    def _add_level(
        self,
        own: list[list[int]],
        seen: list[list[int]],
        positions: list[int],
        device: torch.device,
    ) -> None:
        queries, keys = _padded(own, device), _padded(seen, device)
        # Column j of `keys` holds position j, so this mask also hides the padding.
        reach = torch.tensor(positions, device=device)[queries]
        mask = torch.arange(keys.shape[1], device=device) <= reach[:, None, :, None]
        real = [i * queries.shape[1] + j for i, row in enumerate(own) for j in range(len(row))]
        self._levels.append((queries, keys, mask, torch.tensor(real, device=device)))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if self.on_keys is not None:
            self.on_keys(layer, k, v)
        outputs = []
        for queries, keys, mask, real in self._levels:
            output = functional.scaled_dot_product_attention(
                _gather(q, queries),
                _gather(k, keys),
                _gather(v, keys),
                mask,
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1).index_select(0, real))
        return torch.cat(outputs)


def _gather(x: Tensor, index: Tensor) -> Tensor:
    """Return [sequences, heads, length, width] from [tokens, heads, width]."""
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
