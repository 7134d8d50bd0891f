"""The vector environment that the rest of Etude sees."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from etude.core import timeline
from etude.core.seeds import Split, episode_seed
from etude.core.spaces import require_supported, space_tree
from etude.core.tree import tree_map

SUCCESS_KEYS = ("success", "is_success")
StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


@dataclass(frozen=True)
class EpisodeSeeds:
    """Gives each episode of each environment a seed, whichever process steps it."""

    base: int
    split: Split
    first: int = 0
    """The number, among all of the run's, of the environment that asks as 0."""
    plan: tuple[tuple[tuple[int, int], ...], ...] = ()
    """The seed and the task of each environment's first episodes, if an evaluation sets them."""

    def __call__(self, env: int, episode: int) -> int:
        return episode_seed(self.base, self.split, self.first + int(env), int(episode))

    def start(self, env: int, episode: int, tasks: int) -> tuple[int, int]:
        planned = self.plan[self.first + env] if self.plan else ()
        if episode < len(planned):
            return planned[episode]
        return self(env, episode), (self.first + env) % tasks


@dataclass(frozen=True)
class Benchmark:
    """A simulator's tasks, each with its step limit and its number of official initial states."""

    tasks: list[str]
    limits: list[int]
    official: list[int]


class Envs(VectorEnv):
    """A Gymnasium `VectorEnv` with same-step autoreset, whose episodes can be rebuilt.

    What `step` returns is valid until the next call. Its `info` holds at most:

    - `final_obs`: [N] objects, the last observation of each episode that just ended.
    - `success`: [N] bool, where the task reports it.
    - `lost`: [N] bool, true where a simulator's crash has truncated the episode.
    - `idle`: [N] bool, true where the step only reset an environment and is no experience.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, count: int, observation: spaces.Space, action: spaces.Space) -> None:
        require_supported(observation, action)
        self.num_envs = count
        self.single_observation_space, self.single_action_space = observation, action
        self.observation_space = batch_space(observation, count)
        self.action_space = batch_space(action, count)
        self.layout = space_tree(observation)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start every environment's first episode. Seeds are given at construction."""
        return self.rebuild([0] * self.num_envs, [()] * self.num_envs), {}

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> Any:
        """Start episode `episodes[i]` in environment i, take `actions[i]`, and observe."""
        raise NotImplementedError

    def begin(self, actions: np.ndarray) -> Callable[[], StepResult]:
        """Start a step, if it can run elsewhere. Return the function that finishes it."""
        return functools.partial(timeline.timed("simulate", self.step), actions)


def final_observations(obs: Any, done: np.ndarray) -> np.ndarray:
    """Copy the rows of a batched observation where `done`, in the form of `final_obs`."""
    final = np.full(len(done), None, object)
    for index in np.flatnonzero(done):
        final[index] = tree_map(lambda leaf, row=index: np.array(leaf[row]), obs)
    return final


def put_rows(into: Any, rows: np.ndarray, values: Any) -> None:
    tree_map(lambda array, value: array.__setitem__(rows, value), into, values)


def success_of(info: dict[str, Any]) -> dict[str, Any]:
    return next(({"success": np.asarray(info[key]) > 0} for key in SUCCESS_KEYS if key in info), {})
