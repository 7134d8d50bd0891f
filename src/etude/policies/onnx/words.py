"""What `Words` does to an instruction, in tensor operations on its UTF-8 bytes.

A CRC is linear in its message's bits. So a term's bucket is the XOR of one table entry for each of
its bytes, by its distance from the term's end, and one for the term's length. That needs no loop.
"""

import functools
import re
import zlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_SPACE = 32
_CODE_POINTS = 0x40000  # the later planes have no letters
_PAGE = 64
_SLOTS, _GROWTH = 6, 3  # folded, a character has at most 6 bytes, and 3 times its own
_APART, _KEPT = 0, 1


@functools.cache
def _characters() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each code point's kind as an index of pages and those, and each kind's bytes."""
    spellings, kinds = [b" ", b""], np.full(_CODE_POINTS, _APART, np.int32)
    separator = re.compile(r"\W")
    for point, character in enumerate(map(chr, range(_CODE_POINTS))):
        if (folded := character.casefold()) != character:
            kinds[point] = len(spellings)
            spellings.append(separator.sub(" ", folded).encode())
        elif not separator.match(character):
            kinds[point] = _KEPT
    pages, index = np.unique(kinds.reshape(-1, _PAGE), axis=0, return_inverse=True)
    table = np.array([list(each.ljust(_SLOTS, b"\0")) for each in spellings], np.uint8)
    return index.reshape(-1), pages.reshape(-1), table


@functools.cache
def _checksums(longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the CRC of each number of zeros, and what a byte changes that so many follow."""
    blank = np.array([zlib.crc32(bytes(count)) for count in range(longest + 2)])
    starts = [zlib.crc32(bytes([byte])) for byte in range(256)]
    found = [[zlib.crc32(bytes(count), crc) for crc in starts] for count in range(longest + 1)]
    return blank, np.array(found) ^ blank[1:, None]


def _packed(values: Tensor, keep: Tensor, size: int, fill: int) -> Tensor:
    """Move the kept values of each row to its front."""
    places = torch.where(keep, keep.long().cumsum(1) - 1, size)
    empty = torch.full_like(values[:, :1], fill).expand(-1, size + 1)
    return empty.scatter(1, places, values)[:, :size]


def _previous(values: Tensor, first: int) -> Tensor:
    return functional.pad(values, (1, 0), value=first)[:, :-1]


class HashedWords(nn.Module):
    """Takes [B, L] uint8 for any L up to `longest`."""

    index: Tensor
    pages: Tensor
    spellings: Tensor
    blank: Tensor
    changes: Tensor
    powers: Tensor

    def __init__(self, embedding: nn.Embedding, longest: int) -> None:
        super().__init__()
        self.embedding, buckets = embedding, embedding.weight.shape[0]
        assert buckets.bit_count() == 1
        self.size = _GROWTH * longest + 1
        for name, table in zip(("index", "pages", "spellings"), _characters(), strict=True):
            self.register_buffer(name, torch.tensor(table))
        for name, table in zip(("blank", "changes"), _checksums(self.size), strict=True):
            self.register_buffer(name, torch.tensor(table.reshape(-1) % buckets).short())
        self.register_buffer("powers", 2 ** torch.arange(buckets.bit_length() - 1))

    def _folded(self, instruction: Tensor) -> Tensor:
        """Return the words in lower case, each followed by one space, and then more spaces."""
        length, padded = instruction.shape[1], functional.pad(instruction.long(), (0, _SLOTS))
        run = torch.stack([padded[:, i : i + length] for i in range(_SLOTS)], 2)
        first = run[..., 0]
        count = 1 + (first >= 0xC0).long() + (first >= 0xE0).long() + (first >= 0xF0).long()
        point = first - torch.tensor([0, 0, 0xC0, 0xE0, 0xF0])[count]
        for i in range(1, 4):
            point = torch.where(count > i, point * 64 + run[..., i] % 64, point)
        point = point.clamp(max=_CODE_POINTS - 1)
        kind = self.pages[self.index[point // _PAGE] * _PAGE + point % _PAGE].long()
        own = run * (torch.arange(_SLOTS) < count[..., None])
        slots = torch.where((kind == _KEPT)[..., None], own, self.spellings[kind].long())
        slots = (slots * (first // 64 != 2)[..., None]).flatten(1)  # not from inside a character
        text = _packed(slots, slots != 0, self.size, _SPACE)
        follows_word = (text != _SPACE) | (_previous(text, _SPACE) != _SPACE)
        return _packed(text, follows_word, self.size, _SPACE)

    def _bits(self, values: Tensor) -> Tensor:
        """Return a number for each bit, which is odd where that is set. Adding them is XOR."""
        return values.long()[..., None] // self.powers

    def forward(self, instruction: Tensor) -> Tensor:
        text, most = self._folded(instruction), instruction.shape[1]
        space, place = text == _SPACE, torch.arange(self.size).expand_as(text)
        ends = _packed(place, space & (_previous(text, _SPACE) != _SPACE), most + 2, -1)
        word = (space.long().cumsum(1) - space.long()).clamp(max=most)
        own_end, next_end = ends[:, :most], ends[:, 1 : most + 1]
        start = _previous(own_end, -1) + 1

        def by_word(end: Tensor) -> Tensor:
            """Return what each word and its space add to a term that ends at its `end`."""
            distance = end.gather(1, word) - 1 - place
            added = self.changes[distance.clamp(min=0) * 256 + text].long() * (distance >= 0)
            last = own_end.clamp(min=0)[..., None].expand(-1, -1, len(self.powers))
            totals = self._bits(added).cumsum(1).gather(1, last)
            return totals + functional.pad(totals, (0, 0, 1, 0))[:, :-1]

        def embedded(bits: Tensor, end: Tensor) -> Tensor:
            bits = bits + self._bits(self.blank[(end - start).clamp(min=0)])
            vectors: Tensor = self.embedding((bits % 2 * self.powers).sum(2))
            return (vectors * (end >= 0)[..., None]).sum(1)

        alone = by_word(ends)
        paired = by_word(ends[:, 1:]) + functional.pad(alone, (0, 0, 0, 1))[:, 1:]
        return embedded(alone, own_end) + embedded(paired, next_end)
