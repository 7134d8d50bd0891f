"""A user's own `VectorEnv`, in any of Gymnasium's autoreset modes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from etude.core.tree import tree_map
from etude.envs.base import Envs, EpisodeSeeds, StepResult, final_observations, success_of


class ForeignEnvs(Envs):
    """Its environments step only together, so an episode in flight can't be replayed."""

    def __init__(self, inner: VectorEnv, seeds: EpisodeSeeds) -> None:
        super().__init__(inner.num_envs, inner.single_observation_space, inner.single_action_space)
        self.inner, self.seeds = inner, seeds
        # Gymnasium's own vectors write their mode into a dict that all copies of a class share.
        mode = getattr(inner.unwrapped, "autoreset_mode", inner.metadata.get("autoreset_mode"))
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._resetting = np.zeros(self.num_envs, bool)

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> Any:
        self._resetting[:] = False
        return self.inner.reset(seed=self.seeds(0, sum(episodes)))[0]

    def step(self, actions: np.ndarray) -> StepResult:
        obs, reward, terminated, truncated, theirs = self.inner.step(actions)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        reward, done = np.array(reward, np.float64), terminated | truncated
        info = success_of(theirs)
        if self.mode is AutoresetMode.NEXT_STEP:
            info["idle"], self._resetting = self._resetting, done
        if done.any() and self.mode is AutoresetMode.SAME_STEP:
            info["final_obs"] = theirs["final_obs"]
            if final := success_of(theirs.get("final_info", {})):
                info["success"] = np.where(done, final["success"], info.get("success", False))
        elif done.any():
            obs = tree_map(np.asarray, obs)
            info["final_obs"] = final_observations(obs, done)
            if self.mode is AutoresetMode.DISABLED:
                obs = self.inner.reset(options={"reset_mask": done})[0]
        return obs, reward, terminated, truncated, info

    def close_extras(self, **_: Any) -> None:
        self.inner.close()
