"""Steps a slice of ordinary Gymnasium environments, and writes the results into arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from etude.core.errors import InputError
from etude.core.spaces import space_tree
from etude.core.tree import pick, spell, tree_map, walk
from etude.envs.base import EpisodeSeeds

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]


def make_arrays(
    count: int, observation: gym.Space, action: Any, allocate: Allocate = np.zeros
) -> dict[str, Any]:
    """Return the arrays through which `count` environments are driven."""
    layout = space_tree(observation)

    def observations() -> Any:
        return tree_map(lambda space: allocate((count, *space.shape), space.dtype), layout)

    return {
        "obs": observations(),
        "final_obs": observations(),
        "action": allocate((count, *action.shape), action.dtype),
        "reward": allocate((count,), np.float64),
        "terminated": allocate((count,), bool),
        "truncated": allocate((count,), bool),
        "success": allocate((count,), bool),
    }


class Stepper:
    """Owns the environments numbered `rows`, in this process or in a worker."""

    def __init__(
        self, make: Callable[[], gym.Env], rows: range, seeds: EpisodeSeeds, arrays: dict[str, Any]
    ) -> None:
        self.envs = {row: make() for row in rows}
        if len({id(env.unwrapped) for env in self.envs.values()}) < len(rows):
            raise InputError(
                "The env function returned one object twice. Build a new one per call."
            )
        self.seeds, self.arrays = seeds, arrays
        self.episodes = dict.fromkeys(rows, 0)
        self._obs, self._final = list(walk(arrays["obs"])), list(walk(arrays["final_obs"]))
        # One number goes through a memoryview in half the time that NumPy takes.
        self._numbers = [arrays[name].data for name in ("reward", "terminated", "truncated")]
        self._reports_success = False
        self._step_checked = False

    def rebuild(self, episodes: Sequence[int], actions: Sequence[Any]) -> None:
        for row, env in self.envs.items():
            self.episodes[row] = episodes[row]
            obs = self._reset(row)
            self._check(obs, "reset")
            for action in _one_by_one(np.array(actions[row])):
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:  # it went differently this time
                    break
            _write(self._obs, row, obs)

    def step(self) -> tuple[bool, bool]:
        """Take `arrays["action"]`. Return whether an episode ended, and if success is reported."""
        arrays, ended = self.arrays, False
        actions = _one_by_one(arrays["action"].copy())  # an environment may keep or change its own
        rewards, terminations, truncations = self._numbers
        whole = arrays["obs"] if isinstance(arrays["obs"], np.ndarray) else None
        for row, env in self.envs.items():
            result = env.step(actions[row])
            if not self._step_checked:
                self._check_step(result)
            obs, reward, terminated, truncated, info = result
            rewards[row] = reward if isinstance(reward, float) else reward_number(reward)
            terminations[row], truncations[row] = terminated, truncated
            if info or self._reports_success:
                success = info.get("success", info.get("is_success"))
                self._reports_success |= success is not None
                arrays["success"][row] = bool(success)
            if terminated or truncated:
                ended = True
                _write(self._final, row, obs)
                self.episodes[row] += 1
                obs = self._reset(row)
            if whole is None:
                _write(self._obs, row, obs)
            else:
                whole[row] = obs
        return ended, self._reports_success

    def close(self) -> None:
        for env in self.envs.values():
            env.close()

    def _reset(self, row: int) -> Any:
        seed = self.seeds(row, self.episodes[row])
        return require_reset_result(self.envs[row].reset(seed=seed))[0]

    def _check_step(self, result: Any) -> None:
        self._check(require_step_result(result)[0], "step")
        self._step_checked = True

    def _check(self, obs: Any, method: str) -> None:
        for path, array in self._obs:
            try:
                found = f"has shape {np.shape(pick(obs, path))}"
            except (KeyError, IndexError, TypeError):
                found = "is missing"
            if found != f"has shape {array.shape[1:]}":
                raise InputError(
                    f"{spell('obs', path)} from the environment's {method}() {found}, but its "
                    f"observation_space says {array.shape[1:]}. Make the two agree."
                )


def require_reset_result(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError("The environment's reset() must return (observation, info dict).")
    return result


def require_step_result(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
        raise InputError(
            "The environment's step() must return (observation, reward, terminated, "
            "truncated, info dict), as Gymnasium's do."
        )
    return result


def _one_by_one(actions: np.ndarray) -> Any:
    if actions.ndim > 1:
        return actions
    # Discrete actions are plain ints, and those of a Box without dimensions are still arrays.
    return actions.tolist() if actions.dtype.kind in "iu" else [np.array(x) for x in actions]


def _write(arrays: list[tuple[Any, np.ndarray]], row: int, obs: Any) -> None:
    for path, array in arrays:
        array[row] = pick(obs, path) if path else obs


def reward_number(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InputError(
            f"The environment's step() gave the reward {reward!r}. Return one number."
        ) from None
