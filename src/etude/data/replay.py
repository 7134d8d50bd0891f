"""A ring of transitions in which each observation is stored once.

A row holds an observation and the step that led to it, with the number of the row from which that
step was taken. An episode's first observation has a row without a step. So rows are only ever
appended, whichever environment they come from.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from etude.core import memory, seeds
from etude.core.errors import InputError
from etude.core.ledger import Ledger, StoredLedger
from etude.core.tree import fill, leaves

Arrays = dict[str, Any]
_STEP = ("source", "action", "reward", "length", "terminated")


def _types(obs: Any, action: np.ndarray) -> tuple[np.dtype, np.dtype]:
    """A row's parts lie side by side, so that drawing it from a large ring misses few caches."""
    frame = [(f"obs.{i}", leaf.dtype, leaf.shape) for i, leaf in enumerate(leaves(obs))]
    numbers = [("source", "i8"), ("follower", "i8"), ("reward", "f4"), ("length", "i4")]
    step = [*numbers, ("action", action.dtype, action.shape), ("terminated", "?")]
    return np.dtype(frame, align=True), np.dtype(step, align=True)


def row_bytes(obs: Any, action: np.ndarray) -> int:
    return sum(dtype.itemsize for dtype in _types(obs, action))


class Replay:
    """Keeps the newest `capacity` rows, in memory or in `folder`.

    Args:
        obs: An example of one observation, as nested arrays.
        action: An example of one action, which may be a whole chunk.
    """

    def __init__(
        self, obs: Any, action: np.ndarray, capacity: int, folder: Path | None = None
    ) -> None:
        self.capacity, self._layout = capacity, obs
        self._frames, self._steps = (memory.zeros(capacity, t, folder) for t in _types(obs, action))
        self._parts = [self._frames[name] for name in self._frames.dtype.names or ()]
        self._columns = {name: self._steps[name] for name in (*_STEP, "follower")}
        self.rows = range(0)

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, steps: Arrays, last: np.ndarray, final: Any, after: np.ndarray) -> np.ndarray:
        """Append stretches of consecutive steps, and return the row at which each of them ends.

        Args:
            steps: [N] of `obs`, `action`, `reward`, `terminated`, and the `length` of a chunk.
            last: [N], true where a stretch ends.
            final: The observation that followed each stretch.
            after: For each stretch, the row at which an earlier one ended that it continues, or -1.
        """
        ends = last.nonzero()[0]
        firsts, opens = np.concatenate([[0], ends[:-1] + 1]), after < 0
        extra = np.zeros(len(last), np.int64)
        extra[firsts[opens]] = 1
        rows = np.arange(self.rows.stop, self.rows.stop + len(last)) + extra.cumsum()
        if (
            stop := int(rows[-1]) + 1
        ) - self.rows.stop > self.capacity // 2 and stop > self.capacity:
            raise InputError(
                f"algorithm.buffer_size={self.capacity} is too small for {len(last)} steps at a "
                f"time. Raise it to {4 * len(last)} or more."
            )
        source = rows - 1
        source[firsts[~opens]] = after[~opens]
        self.rows = range(max(self.rows.start, stop - self.capacity), stop)

        at, columns = rows % self.capacity, self._columns
        if opens.any():
            openings = (rows[firsts[opens]] - 1) % self.capacity
            self._steps[openings] = 0
            columns["source"][openings] = -1
            for part, seen in zip(self._parts, leaves(steps["obs"]), strict=True):
                part[openings] = seen[firsts[opens]]
        inner = (~last).nonzero()[0]
        for part, seen, ended in zip(self._parts, leaves(steps["obs"]), leaves(final), strict=True):
            part[at[inner]], part[at[ends]] = seen[inner + 1], ended
        given = {"length": 1} | steps | {"source": source, "follower": 0}
        for name, column in columns.items():
            column[at] = given[name]
        self._link(rows, source)
        return rows[ends]

    def _link(self, rows: np.ndarray, source: np.ndarray) -> None:
        """Note the step that leaves each observation. Row 0 holds none, so 0 can mean none."""
        kept = source >= self.rows.start
        self._columns["follower"][source[kept] % self.capacity] = rows[kept]

    def _draw(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Choose steps uniformly among those whose observation is still there."""
        rows = self.rows.start + keys % len(self.rows)
        steps = self._steps.take(rows % self.capacity)
        while len(again := (steps["source"] < self.rows.start).nonzero()[0]):
            keys = keys.copy()
            keys[again] = seeds.keys(0, keys[again])
            rows[again] = self.rows.start + keys[again] % len(self.rows)
            steps[again] = self._steps.take(rows[again] % self.capacity)
        return rows, steps

    def _observed(self, rows: np.ndarray) -> Any:
        frames = self._frames.take(rows % self.capacity)
        return fill(self._layout, (frames[name].copy() for name in frames.dtype.names or ()))

    def sample(self, keys: np.ndarray, gamma: float, n_step: int = 1) -> Arrays:
        """Return a transition for each key. It spans `n_step` steps, or as many as are known.

        Its target is `reward + discount * value(next_obs)`.
        """
        rows, first = self._draw(keys)
        reward, length = first["reward"].astype(np.float64), first["length"].copy()
        reached = first.copy() if n_step > 1 else first
        for _ in range(n_step - 1):
            going = ((reached["follower"] > 0) & ~reached["terminated"]).nonzero()[0]
            rows[going] = reached["follower"][going]
            reached[going] = steps = self._steps.take(rows[going] % self.capacity)
            reward[going] += gamma ** length[going] * steps["reward"]
            length[going] += steps["length"]
        return {
            "obs": self._observed(first["source"]),
            "action": first["action"].copy(),
            "reward": reward.astype(np.float32),
            "discount": (gamma**length * ~reached["terminated"]).astype(np.float32),
            "next_obs": self._observed(rows),
        }

    def _stored(self) -> dict[str, np.ndarray]:
        frames = dict(zip(self._frames.dtype.names or (), self._parts, strict=True))
        return frames | {name: self._columns[name] for name in _STEP}

    def ledger(self, name: str = "replay") -> Ledger:
        def read(rows: range) -> dict[str, torch.Tensor]:
            at = np.arange(rows.start, rows.stop) % self.capacity
            return {key: torch.from_numpy(x[at]) for key, x in self._stored().items()}

        return Ledger(name, self.rows, self._frames.itemsize + self._steps.itemsize, read)

    def load(self, stored: StoredLedger) -> None:
        self.rows, columns = stored.rows[-self.capacity :], self._stored()
        for span, part in stored.parts(self.rows):
            if {n: x.shape[1:] for n, x in columns.items()} != {
                n: x.shape[1:] for n, x in part.items()
            }:
                raise InputError(
                    f"The replay buffer of {stored.folder} has other observations or actions than "
                    "this run. Use the environment that it was trained in."
                )
            at = (rows := np.arange(span.start, span.stop)) % self.capacity
            for name, column in columns.items():
                column[at] = part[name].numpy()
            self._columns["follower"][at] = 0
            self._link(rows, part["source"].numpy())
