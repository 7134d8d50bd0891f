"""Random numbers that belong to a sample, whichever batch or worker it is in."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """Scramble 32-bit values held in int64. The factors are under 2**31, so nothing overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW
    return x ^ (x >> 15)


class Rng:
    """Noise for a batch, as a hash of each row's key. It traces like any other tensor maths.

    Args:
        keys: [B] int64, one for each row.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys
        self._drawn = 0

    def uniform(self, *shape: int) -> Tensor:
        """Return [B, *shape] values strictly between 0 and 1."""
        count = math.prod(shape)
        counter = torch.arange(self._drawn, self._drawn + count, device=self.keys.device)
        self._drawn += count
        keys = self.keys[:, None]
        bits = _mix(_mix((keys & _LOW) ^ counter) ^ (keys >> 32))
        return (((bits >> 9).float() + 0.5) / 2**23).reshape(keys.shape[0], *shape)

    def normal(self, *shape: int) -> Tensor:
        """Return [B, *shape] standard normal values."""
        return math.sqrt(2) * torch.erfinv(2 * self.uniform(*shape) - 1)

    def categorical(self, logits: Tensor) -> Tensor:
        """Return [B, ...] indices drawn from [B, ..., N] logits, by the Gumbel trick."""
        return (logits - (-self.uniform(*logits.shape[1:]).log()).log()).argmax(-1)


def seed_globals(key: int, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and Python, for code that draws from them."""
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(key)
    else:
        torch.manual_seed(key)
    np.random.seed(key & _LOW)
    random.seed(key)


@contextmanager
def borrowed_globals() -> Iterator[None]:
    """Give the caller its global CPU generators back as they were."""
    saved = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])
