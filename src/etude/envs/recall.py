"""A task that takes memory. Without one, half of all episodes succeed."""

from typing import Any

import gymnasium as gym
import numpy as np


class Recall(gym.Env):
    """Shows a sign, and then noise for a while. When it asks, the action must name the sign."""

    observation_space = gym.spaces.Box(-1, 1, (3,))  # the sign, noise, and whether it asks
    action_space = gym.spaces.Discrete(2)

    def __init__(self, shortest: int = 5, longest: int = 12) -> None:
        self.waits = shortest, longest

    def _observe(self, sign: int) -> np.ndarray:
        return np.array([sign, self.np_random.uniform(-1, 1), self._left == 0], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._answer = int(self.np_random.integers(2))
        self._left = int(self.np_random.integers(*self.waits, endpoint=True))
        return self._observe(2 * self._answer - 1), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        asked, self._left = self._left == 0, self._left - 1
        right = asked and bool(action == self._answer)
        return self._observe(0), float(right), asked, False, {"success": right}
