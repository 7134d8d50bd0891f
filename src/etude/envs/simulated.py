"""An adapter of `etude.sims` as a vector environment, for policies that act step by step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from etude.core.tree import tree_map
from etude.envs.base import Envs, EpisodeSeeds, StepResult, final_observations, put_rows
from etude.envs.simulators import Rules, refusals
from etude.sims.base import Simulator, to_numpy


class SimulatedEnvs(Envs):
    """Each environment keeps to one task. With several, the state ends with its one-hot number."""

    def __init__(self, simulator: Simulator, rules: Rules, count: int, seeds: EpisodeSeeds) -> None:
        self.simulator, self.rules, self.seeds = simulator, rules, seeds
        body, tasks = simulator.facts.body, len(simulator.facts.tasks)
        self._codes = np.eye(tasks, dtype=np.float32)[:, : tasks if tasks > 1 else 0]
        state = spaces.Box(-np.inf, np.inf, (body["state_size"] + self._codes.shape[1],))
        cameras = {
            c: spaces.Box(0, 255, (*size, 3), np.uint8) for c, size in body["cameras"].items()
        }
        low, high = (
            np.array(body.get(f"action_{side}") or [bound] * body["action_size"], np.float32)
            for side, bound in (("low", -np.inf), ("high", np.inf))
        )
        observation = spaces.Dict(cameras | {"state": state}) if cameras else state
        super().__init__(count, observation, spaces.Box(low, high))
        self._rows, self._episodes, self._tasks = np.arange(count), *np.zeros((2, count), np.int64)

    def _begin(self, rows: np.ndarray) -> None:
        starts = [self.seeds.start(row, int(self._episodes[row]), len(self._codes)) for row in rows]
        seeds, tasks = np.array(starts).T
        self._tasks[rows] = tasks
        with refusals():
            self.simulator.reset(rows, self.rules.begin(rows, seeds, tasks), tasks)

    def _observe(self, rows: np.ndarray) -> Any:
        with refusals():
            seen = self.simulator.observe(rows)
        state = np.concatenate([seen["state"], self._codes[self._tasks[rows]]], 1)
        images = tree_map(to_numpy, seen["images"])
        return images | {"state": state} if images else state

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> Any:
        self._episodes[:] = episodes
        self._begin(self._rows)
        lengths = np.array([len(taken) for taken in actions])
        for time in range(0 if self.simulator.facts.lockstep else lengths.max()):
            rows = self._rows[lengths > time]
            taken = np.array([actions[row][time] for row in rows], np.float32)
            self.rules.apply(rows, self.simulator.step(rows, taken))
        return self._observe(self._rows)

    def step(self, actions: np.ndarray) -> StepResult:
        stepped = self.simulator.step(self._rows, np.asarray(actions, np.float32))
        reward, terminated, truncated, success = self.rules.apply(self._rows, stepped)
        obs, done = self._observe(self._rows), terminated | truncated
        info = {} if np.isnan(success).all() else {"success": success > 0}
        if done.any():
            info["final_obs"], ended = final_observations(obs, done), self._rows[done]
            info["lost"] = done & self.simulator.lost(self._rows)
            self._episodes += done
            self._begin(ended)
            put_rows(obs, ended, self._observe(ended))
        return obs, reward, terminated, truncated, info

    def close_extras(self, **_: Any) -> None:
        self.simulator.close()


class SharedEnvs(SimulatedEnvs):
    """Its simulator is the user's only one, so an evaluation cuts the episodes of training short.

    Args:
        users: Holds whichever of those that share the simulator has reset it last.
    """

    def __init__(self, *arguments: Any, users: list[Envs]) -> None:
        super().__init__(*arguments)
        self._users = users

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> Any:
        self._users[:], self._obs = [self], super().rebuild(episodes, actions)
        return self._obs

    def step(self, actions: np.ndarray) -> StepResult:
        if self._users[0] is self:
            self._obs, *rest = super().step(actions)
            return self._obs, *rest  # type: ignore[return-value]
        cut = np.ones(self.num_envs, bool)
        info = {"final_obs": final_observations(self._obs, cut), "idle": cut}
        obs = self.rebuild((self._episodes + 1).tolist(), [()] * self.num_envs)
        return obs, np.zeros(self.num_envs), ~cut, cut, info
