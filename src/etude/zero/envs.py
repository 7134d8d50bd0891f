"""A script's vector of environments, and how a run borrows it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from etude.core import registry
from etude.core.errors import InputError
from etude.envs.factory import EnvConfig, EnvMaker
from etude.envs.stepper import require_step_result, reward_number
from etude.zero.spellings import also_named


class BaseEnv(gym.Env):
    """A Gymnasium environment: set the two spaces, and define `reset` and `step`."""

    device = torch.device("cpu")
    auto_reset = False


@also_named(env_id="env", env_spec="env")
def get_env(env: Any, num_envs: int = 1, render_mode: str | None = None) -> VectorEnv:
    """Return copies of an id, class, function or object, which reset in the step that ends them."""
    if isinstance(env, VectorEnv):
        return env
    named = isinstance(env, str)
    config = EnvConfig(
        id=env if named else registry.name_of(env),
        kwargs={"render_mode": render_mode} if named and render_mode else {},
        engine="gymnasium",
    )
    make = EnvMaker(config, None if named else env).single
    return SyncVectorEnv([make] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


vectorize_env = get_env


def get_obs_act(env: Any) -> tuple[Any, Any, Any, int, bool]:
    """Return the two shapes, the two widths, and whether actions are discrete.

    The width of an image is its space.
    """
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    obs, action = getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")
    if obs.shape is None or action.shape is None:
        raise InputError(
            f"A buffer holds single arrays, and the spaces are {obs} and {action}. Wrap the "
            "environment in gymnasium.wrappers.FlattenObservation, or use etude.train."
        )
    discrete = isinstance(action, gym.spaces.Discrete)
    width = obs if len(obs.shape) == 3 else (1, *obs.shape)[-1]
    choices = int(action.n) if discrete else math.prod(action.shape)
    return obs.shape, action.shape, width, choices, discrete


def is_plain(env: VectorEnv) -> bool:
    return type(env) is SyncVectorEnv


def lend(env: Any, returns: list[float]) -> Callable[[], Any]:
    """Return a run's `env=`, which steps the script's very objects and adds to `returns`.

    A plain vector is taken apart, as Etude steps its environments faster.
    """
    if not is_plain(env):
        return functools.partial(_LentVector, env, returns)
    turns = itertools.cycle([env.envs[-1], *env.envs[:-1]])  # the first is only looked at
    return lambda: _Lent(next(turns), returns)


class _FromVector(gym.Wrapper):
    """A script expects a Discrete action as a vector hands it out: as a NumPy number."""

    def step(self, action: Any) -> Any:
        return self.env.step(np.int64(action) if type(action) is int else action)


class _Lent(_FromVector):
    def __init__(self, env: gym.Env, returns: list[float]) -> None:
        super().__init__(env)
        self._returns, self._total = returns, 0.0

    def step(self, action: Any) -> Any:
        result = super().step(action)
        reward = require_step_result(result)[1]
        self._total += reward if isinstance(reward, float) else reward_number(reward)
        if result[2] or result[3]:
            self._returns.append(float(self._total))
            self._total = 0.0
        return result

    def close(self) -> None:
        pass


class _LentVector(VectorWrapper):
    def __init__(self, env: VectorEnv, returns: list[float]) -> None:
        super().__init__(env)
        self._returns, self._totals = returns, np.zeros(env.num_envs)

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self._totals += np.asarray(result[1])
        done = np.logical_or(result[2], result[3])
        self._returns += self._totals[done].tolist()
        self._totals[done] = 0
        return result

    def close(self, **_: Any) -> None:
        pass


def another(make: Callable[[], gym.Env], render_mode: str | None = None) -> gym.Env:
    """Build one more of a vector's environments, to draw in `render_mode` if that is given."""
    env = make()
    if render_mode:
        inner = env.unwrapped
        inner.render_mode = render_mode
        if not inner.metadata.get("render_modes"):  # zeroRL does not ask for them
            inner.metadata = inner.metadata | {"render_modes": [render_mode]}
    return _FromVector(env)
