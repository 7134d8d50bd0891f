"""The keys and values of the sequences that are decoding."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from etude.policies.packing import Tree


class DecodeCache:
    """A `Layout` of one new token for each live sequence. Live ones fill the first slots."""

    tokens: Tensor
    positions: Tensor

    def __init__(self) -> None:
        self._lengths: list[int] = []
        self._shifts: list[int] = []
        self._layers: dict[int, list[Tensor]] = {}

    def admit(self, prompts: Tree, following: list[int], longest: int) -> None:
        """Give each prompt the next slot, which the pass that is about to read them fills.

        Args:
            following: The position of each one's first new token. Images make it differ from the
                prompt's length.
            longest: How long any of the sequences may grow.
        """
        lengths = [len(path) for path in prompts.paths]
        padded = [path + [0] * (max(lengths) - len(path)) for path in prompts.paths]
        index = torch.tensor(padded, device=prompts.tokens.device)
        prompts.on_keys = functools.partial(self._fill, len(self._lengths), index, longest)
        self._lengths += lengths
        self._shifts += [position - n for position, n in zip(following, lengths, strict=True)]

    def _fill(self, first: int, index: Tensor, longest: int, layer: int, *given: Tensor) -> None:
        end, stores = first + len(index), self._layers.setdefault(layer, [])
        for kind, x in enumerate(given):
            if len(stores) == kind:
                stores.append(x.new_zeros(end, x.shape[1], longest, x.shape[2]))
            slots, _, room, _ = stores[kind].shape
            if end > slots or longest > room:
                more = (0, 0, 0, max(0, longest - room), 0, 0, 0, max(0, end - slots))
                stores[kind] = functional.pad(stores[kind], more)
            stores[kind][first:end, :, : index.shape[1]] = x[index].transpose(1, 2)

    def keep(self, live: list[bool]) -> list[int]:
        """Drop finished sequences by moving the last live ones into their slots.

        Returns:
            The slot that each remaining sequence was in.
        """
        count = sum(live)
        movers = (slot for slot in range(count, len(live)) if live[slot])
        order = [slot if live[slot] else next(movers) for slot in range(count)]
        for new, old in enumerate(order):
            if new != old:
                length = self._lengths[old]
                for stores in self._layers.values():
                    for store in stores:
                        store[new, :, :length] = store[old, :, :length]
        self._lengths = [self._lengths[slot] for slot in order]
        self._shifts = [self._shifts[slot] for slot in order]
        return order

    def feed(self, tokens: list[int], device: torch.device) -> None:
        """Set up the next pass."""
        self.tokens, self._columns, shifts = torch.tensor(
            [tokens, self._lengths, self._shifts], device=device
        )
        self.positions = self._columns + shifts
        self._slots = torch.arange(len(tokens), device=device)
        columns = torch.arange(max(self._lengths) + 1, device=device)
        self._mask = (columns <= self._columns[:, None])[:, None, None]
        self._lengths = [length + 1 for length in self._lengths]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        keys, values = self._layers[layer]
        keys[self._slots, :, self._columns] = k
        values[self._slots, :, self._columns] = v
        count, length = q.shape[0], self._mask.shape[-1]
        # The query heads that share a key head go in as its queries, so the cache is read once.
        output = functional.scaled_dot_product_attention(
            q.unflatten(1, (k.shape[1], -1)),
            keys[:count, :, :length],
            values[:count, :, :length],
            self._mask,
            scale=scale,
        )
        return output.flatten(1, 2)
