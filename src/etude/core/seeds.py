"""Seeds as a pure function of what they are for, so that there is no generator to save."""

import zlib
from typing import Any, Literal

import numpy as np

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
_MASK = 2**64 - 1


def _mix(x: Any) -> Any:
    """SplitMix64's step, for a Python int or a uint64 array."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return x ^ (x >> 31)


def key(*parts: int | str) -> int:
    """Hash names and counters into 63 bits."""
    state = 0
    for part in parts:
        state = _mix(state ^ (zlib.crc32(part.encode()) if isinstance(part, str) else int(part)))
    return state >> 1


def keys(base: int, ids: np.ndarray) -> np.ndarray:
    """Return one int64 key for each of `ids`, derived from the key `base`."""
    if ids.size == 1:  # a lone environment's step, for which NumPy takes ten times as long
        return np.array(_mix(_mix(ids.item() & _MASK) ^ int(base)) >> 1, np.int64).reshape(
            ids.shape
        )
    return (_mix(_mix(ids.astype(np.uint64)) ^ np.uint64(base)) >> 1).astype(np.int64)


def split_of(seed: int) -> Split:
    """Return the split of an `episode_seed`. Any other number gets some split."""
    return SPLITS[seed % 4 % 3]


def episode_seed(base: int, split: Split, env: int, episode: int) -> int:
    """Return a 31-bit seed. Its low bits name the split, so splits never share a seed."""
    return _mix(_mix(base ^ env) ^ episode) >> 35 << 2 | SPLITS.index(split)
