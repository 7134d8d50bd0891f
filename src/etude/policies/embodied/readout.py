"""Reads an instruction, and finds in each camera's features the points that it speaks of."""

import functools
import itertools
import re
import zlib

import torch
from torch import Tensor, nn

from etude.core.embodiment import unpack_texts

_BUCKETS = 2048
_VALUES = 2
_SHARPNESS = 6.0


@functools.lru_cache(4096)
def _buckets(text: str) -> tuple[int, ...]:
    words = re.findall(r"\w+", text.casefold())
    terms = [*words, *map(" ".join, itertools.pairwise(words))]
    return tuple(zlib.crc32(term.encode()) % _BUCKETS for term in terms)


class Words(nn.Module):
    """Hashes words and pairs of words, so that it needs no vocabulary."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BUCKETS, size)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, instruction: Tensor) -> Tensor:
        texts, index = unpack_texts(instruction.cpu().numpy())
        terms, device = [_buckets(text) for text in texts], instruction.device
        ids = torch.tensor([i for some in terms for i in some], dtype=torch.long, device=device)
        counts = torch.tensor([len(some) for some in terms], device=device)
        offsets = counts.cumsum(0) - counts
        sums = nn.functional.embedding_bag(ids, self.embedding.weight, offsets, mode="sum")
        return sums[torch.from_numpy(index).to(device)]


class Keypoints(nn.Module):
    """Each point attends over a grid, with a query that the instruction shifts.

    It yields where it looks (arXiv:1504.00702) and a little of what it finds there.
    """

    def __init__(self, channels: int, words: int, points: int) -> None:
        super().__init__()
        self.points, self.size = points, points * (2 + _VALUES)
        self.queries = nn.Linear(words, points * channels)
        self.values = nn.Linear(channels, _VALUES, bias=False)

    def forward(self, grid: Tensor, words: Tensor) -> Tensor:
        axes = (torch.linspace(-1, 1, size, device=grid.device) for size in grid.shape[1:3])
        places, cells = torch.cartesian_prod(*axes), grid.flatten(1, 2)
        # By direction and not by size, or the brightest thing draws every point to itself.
        cells = cells - cells.mean(1, keepdim=True)
        cells = cells * (torch.linalg.vector_norm(cells, dim=2, keepdim=True).square() + 1).rsqrt()
        queries = self.queries(words).unflatten(1, (self.points, -1)) * _SHARPNESS
        attention = (queries @ cells.transpose(1, 2)).softmax(2)
        return torch.cat([2 * attention @ places, self.values(attention @ cells)], 2).flatten(1)
