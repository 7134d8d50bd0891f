"""Makes room for replay buffers, or says why there is none."""

import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from etude.algorithms.off_policy import ReplayConfig
from etude.core import memory
from etude.core.errors import InputError
from etude.core.ranks import Ranks
from etude.data.replay import Replay, row_bytes

_USABLE = 0.8  # of free memory; the networks and their batches need the rest


def make_buffers(
    config: ReplayConfig,
    envs: int,
    obs: Any,
    action: np.ndarray,
    sizes: Iterable[int],
    ranks: Ranks,
) -> list[Replay | None]:
    """Return a buffer for each size but 0. The first is the one that `buffer_size` sets."""
    sizes, row, folder = list(sizes), row_bytes(obs, action), _folder(config)
    copies = ranks.gather(platform.node()).count(platform.node())
    free = min(ranks.gather(int(memory.free_bytes() * _USABLE) // copies))
    # A cycle's minibatches are drawn at once. Each row has two observations, which are copied.
    drawn = 4 * row * config.updates_per_cycle(envs) * config.minibatch_size // ranks.size
    if drawn > free:
        raise InputError(
            f"The minibatches of one cycle take {drawn / 1e9:,.1f} GB, and memory has room for "
            f"{free / 1e9:,.1f}. Lower algorithm.cycle_steps or algorithm.minibatch_size."
        )
    room = memory.free_bytes(folder) // copies if folder else free - drawn
    if (needed := row * sum(sizes)) > (room := min(ranks.gather(room))):
        fitting = room // row - sum(sizes[1:])
        smaller = f"Lower algorithm.buffer_size to {fitting:_}" if fitting > 0 else "Use less data"
        raise InputError(
            f"{sum(sizes):,} observations of {row:,} bytes take {needed / 1e9:,.1f} GB, and "
            f"{folder or 'memory'} has room for {room / 1e9:,.1f}. {smaller}, or set "
            f"algorithm.buffer_folder to a folder on a {'larger ' if folder else ''}disk."
        )
    return [Replay(obs, action, size, folder) if size else None for size in sizes]


def _folder(config: ReplayConfig) -> Path | None:
    if config.buffer_folder is None:
        return None
    if not (folder := Path(config.buffer_folder).expanduser()).is_dir():
        raise InputError(f"algorithm.buffer_folder={folder} is not a folder. Make it first.")
    try:
        memory.zeros(1, np.dtype(np.uint8), folder)
    except OSError as error:
        raise InputError(
            f"Can't write to algorithm.buffer_folder={folder}: {error.strerror}. Choose another."
        ) from None
    return folder
