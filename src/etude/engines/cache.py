"""The keys and values of the sequences that are decoding."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from etude.policies.packing import Tree

_ROOM = 128  # stores grow in such steps for a conversation, as growing copies them


@dataclass(frozen=True)
class Memory:
    """The keys and values of a sequence that has left the cache, and may return."""

    weights: object
    length: int
    shift: int
    layers: dict[int, list[Tensor]]


class DecodeCache:
    """A `Layout` of the new tokens of each live sequence. Live ones fill the first slots.

    Samples of one prompt often begin alike. While they do, their token is computed once.
    """

    tokens: Tensor
    positions: Tensor
    _sharing: tuple[Tensor, Tensor] | None

    def __init__(self) -> None:
        self._lengths: list[int] = []
        self._shifts: list[int] = []
        self._texts: list[object] = []  # the same object for those whose tokens are the same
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
        self._texts += _identities(path[-1] for path in prompts.paths)

    def _fill(self, first: int, index: Tensor, longest: int, layer: int, *given: Tensor) -> None:
        self._write(layer, first, longest, [x[index].transpose(1, 2) for x in given])

    def _write(self, layer: int, first: int, longest: int, given: list[Tensor]) -> None:
        """Put [sequences, heads, length, width] keys and values into the slots from `first`."""
        end, stores = first + len(given[0]), self._layers.setdefault(layer, [])
        for kind, x in enumerate(given):
            if len(stores) == kind:
                stores.append(x.new_zeros(end, x.shape[1], longest, x.shape[3]))
            slots, _, room, _ = stores[kind].shape
            if end > slots or longest > room:
                more = (0, 0, 0, max(0, longest - room), 0, 0, 0, max(0, end - slots))
                stores[kind] = functional.pad(stores[kind], more)
            stores[kind][first:end, :, : x.shape[2]] = x

    def memory(self, slot: int, weights: object) -> Memory:
        length = self._lengths[slot]
        layers = {
            layer: [store[slot : slot + 1, :, :length].clone() for store in stores]
            for layer, stores in self._layers.items()
        }
        return Memory(weights, length, self._shifts[slot], layers)

    def restore(self, memory: Memory, longest: int) -> None:
        """Give a sequence that returns the next slot."""
        for layer, given in memory.layers.items():
            self._write(layer, len(self._lengths), -(-longest // _ROOM) * _ROOM, given)
        self._lengths.append(memory.length)
        self._shifts.append(memory.shift)
        self._texts.append(object())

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
        self._texts = [self._texts[slot] for slot in order]
        return order

    def feed(
        self, last: list[int], unread: Sequence[Sequence[int]], device: torch.device
    ) -> list[int]:
        """Set up the next pass, and return where each sequence ends in it.

        Args:
            last: One token for each of the first sequences.
            unread: Any number for each of the others, which have just returned.
        """
        counts, single = [1] * len(last) + [len(tokens) for tokens in unread], len(last)
        places = [
            (slot, self._lengths[slot] + i, self._shifts[slot])
            for slot, count in enumerate(counts)
            for i in range(count)
        ]
        self.tokens = torch.tensor([*last, *itertools.chain(*unread)], device=device)
        self._slots, self._columns, shifts = torch.tensor(places, device=device).T
        self.positions = self._columns + shifts
        self._lengths = [length + n for length, n in zip(self._lengths, counts, strict=True)]

        def mask(tokens: slice, slots: slice) -> Tensor:
            columns = torch.arange(max(self._lengths[slots]), device=device)
            return columns <= self._columns[tokens, None]

        self._mask = mask(slice(single), slice(single))[:, None, None] if single else None
        stops = list(itertools.accumulate(counts))
        self._returned = []
        for slot in range(single, len(counts)):
            slots, tokens = slice(slot, slot + 1), slice(stops[slot] - counts[slot], stops[slot])
            self._returned.append((slots, tokens, mask(tokens, slots)))
        copies = self._share(last)
        return [copies[stop - 1] for stop in stops]

    def _share(self, last: list[int]) -> list[int]:
        """Leave out of the pass the tokens that it has twice. Return where each token now is."""
        self._texts[: len(last)] = _identities(zip(self._texts, last, strict=False))
        firsts, copies = distinct([*self._texts[: len(last)], *range(len(last), len(self.tokens))])
        self._sharing = None
        if len(firsts) < len(copies):
            self._sharing = self.tokens.new_tensor(firsts), self.tokens.new_tensor(copies)
            self.tokens, self.positions = self.tokens[firsts], self.positions[firsts]
        return copies

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if self._sharing is None:
            return self._attend(layer, q, k, v, scale)
        firsts, copies = self._sharing  # each slot keeps keys of its own, as they may yet part
        return self._attend(layer, q[copies], k[copies], v[copies], scale)[firsts]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        keys, values = self._layers[layer]
        keys[self._slots, :, self._columns] = k
        values[self._slots, :, self._columns] = v

        def attention(queries: Tensor, slots: slice, mask: Tensor, **options: bool) -> Tensor:
            seen = slots, slice(None), slice(mask.shape[-1])
            return functional.scaled_dot_product_attention(
                queries, keys[seen], values[seen], mask, scale=scale, **options
            )

        outputs = []
        if self._mask is not None:
            # The query heads that share a key head go in as its queries, so the cache is read once.
            first = slice(len(self._mask))
            grouped = q[first].unflatten(1, (k.shape[1], -1))
            outputs.append(attention(grouped, first, self._mask).flatten(1, 2))
        for slot, tokens, mask in self._returned:
            output = attention(q[tokens].transpose(0, 1)[None], slot, mask, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def distinct(items: Sequence[Hashable]) -> tuple[list[int], list[int]]:
    """Return where each value first stands, and for each item, which of those values it has."""
    numbers: dict[Hashable, tuple[int, int]] = {}
    copies = [numbers.setdefault(item, (len(numbers), at))[0] for at, item in enumerate(items)]
    return [at for _, at in numbers.values()], copies


def _identities(items: Iterable[Hashable]) -> list[object]:
    made: dict[Hashable, object] = {}
    return [made.setdefault(item, object()) for item in items]
