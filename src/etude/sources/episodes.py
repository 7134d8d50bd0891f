"""Keeps count of the episodes in flight, and of what it takes to rebuild them."""

from typing import Any

import numpy as np
import torch

_LONGEST_REPLAY = 100_000  # an endless episode's actions would fill the memory


class Episodes:
    def __init__(self, count: int) -> None:
        self.number = np.zeros(count, np.int64)
        self.length = np.zeros(count, np.int64)
        self.reward = np.zeros(count)
        self.success = np.zeros(count, bool)
        self.actions: list[list[np.ndarray]] = [[] for _ in range(count)]
        self.finished: list[tuple[float, int, bool]] = []

    def add(
        self,
        reward: np.ndarray,
        done: np.ndarray,
        success: np.ndarray,
        real: np.ndarray,
        actions: np.ndarray,
    ) -> np.ndarray:
        """Take in [N, T] steps, and return which episode of its environment each belongs to."""
        numbers = self.number[:, None] + done.cumsum(1) - done
        for env in range(len(done)):
            start = 0
            for end in [*(done[env].nonzero()[0] + 1).tolist(), None]:
                steps = slice(start, end)
                self.reward[env] += reward[env, steps].sum()
                self.length[env] += np.count_nonzero(real[env, steps])
                self.success[env] |= np.count_nonzero(success[env, steps]) > 0
                if end is not None:
                    self.finished.append((self.reward[env], self.length[env], self.success[env]))
                    self._next(env)
                    start = end
            if self.length[env] <= _LONGEST_REPLAY:
                self.actions[env].append(actions[env, start:].copy())
        return numbers

    def _next(self, env: int) -> None:
        self.number[env] += 1
        self.reward[env], self.length[env], self.success[env], self.actions[env] = 0, 0, False, []

    def abandon(self) -> None:
        """Give up the episodes in flight, and move on to the next ones."""
        for env in range(len(self.number)):
            self._next(env)

    def taken(self) -> list[Any]:
        """Return each environment's actions since its last reset."""
        return [np.concatenate(parts) if parts else np.zeros(0) for parts in self.actions]

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name).tolist() for name in _COUNTERS}
        return state | {"actions": [torch.from_numpy(taken) for taken in self.taken()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _COUNTERS:
            getattr(self, name)[:] = state[name]
        self.actions = [[taken.numpy().copy()] if len(taken) else [] for taken in state["actions"]]


_COUNTERS = ("number", "length", "reward", "success")
