"""The keys and values of the sequences that are decoding."""

import torch
from torch import Tensor
from torch.nn import functional

from etude.policies.packing import Tree


class DecodeCache:
    """A `Layout` of one new token for each live sequence. Live ones fill the first slots.

    Args:
        prompts: The pass that is about to read the prompts. It fills the cache.
        room: How many tokens a sequence may add.
    """

    tokens: Tensor

    def __init__(self, prompts: Tree, room: int) -> None:
        device = prompts.tokens.device
        self.positions = torch.tensor([len(path) for path in prompts.paths], device=device)
        self._longest = max(map(len, prompts.paths))
        padded = [path + [0] * (self._longest - len(path)) for path in prompts.paths]
        self._prompt_tokens = torch.tensor(padded, device=device)
        self._capacity = self._longest + room
        self._layers: dict[int, list[Tensor]] = {}
        prompts.on_keys = self._fill

    def _fill(self, layer: int, *keys_and_values: Tensor) -> None:
        self._layers[layer] = []
        for x in keys_and_values:
            store = x.new_zeros(len(self.positions), x.shape[1], self._capacity, x.shape[2])
            store[:, :, : self._longest] = x[self._prompt_tokens].transpose(1, 2)
            self._layers[layer].append(store)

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
                length = int(self.positions[old])
                for stores in self._layers.values():
                    for store in stores:
                        store[new, :, :length] = store[old, :, :length]
        self.positions = self.positions[order]
        return order

    def feed(self, tokens: list[int]) -> None:
        """Set up the next pass."""
        device = self.positions.device
        self.tokens = torch.tensor(tokens, device=device)
        self._slots = torch.arange(len(tokens), device=device)
        columns = torch.arange(int(self.positions.max()) + 1, device=device)
        self._mask = (columns <= self.positions[:, None])[:, None, None]

    def advance(self) -> None:
        self.positions = self.positions + 1

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        keys, values = self._layers[layer]
        keys[self._slots, :, self.positions] = k
        values[self._slots, :, self.positions] = v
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
