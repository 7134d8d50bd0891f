"""Copies of one Gymnasium environment, stepped here or in workers."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from etude.envs.base import Envs, EpisodeSeeds, StepResult, final_observations
from etude.envs.stepper import Stepper, make_arrays
from etude.envs.workers import Workers


class GymnasiumEnvs(Envs):
    def __init__(
        self,
        make: Callable[[], gym.Env],
        shape: tuple[int, gym.Space, gym.Space],
        seeds: EpisodeSeeds,
        workers: int = 0,
    ) -> None:
        super().__init__(*shape)
        self._stepper: Stepper | Workers
        if workers:
            self._stepper = Workers(make, shape, seeds, workers)
        else:
            self._stepper = Stepper(make, range(self.num_envs), seeds, make_arrays(*shape))

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> Any:
        self._stepper.rebuild(episodes, actions)
        return self._stepper.arrays["obs"]

    def step(self, actions: np.ndarray) -> StepResult:
        arrays = self._stepper.arrays
        arrays["action"][:] = actions
        ended, reports_success = self._stepper.step()
        terminated, truncated = arrays["terminated"], arrays["truncated"]
        info = {"success": arrays["success"]} if reports_success else {}
        if ended:
            info["final_obs"] = final_observations(arrays["final_obs"], terminated | truncated)
        return arrays["obs"], arrays["reward"], terminated, truncated, info

    def close_extras(self, **_: Any) -> None:
        self._stepper.close()
