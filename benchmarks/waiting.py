"""Simulated stages: they sleep where real ones would keep a device or a simulator busy."""

import time
from typing import Any

import gymnasium as gym
import numpy as np


class Waiting(gym.Env):
    """Each step takes `seconds` on average. With `tail`, episodes differ by a log-normal factor."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, seconds: float, length: int = 8, tail: float = 0.0) -> None:
        self.seconds, self.length, self.tail = seconds, length, tail

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.time, self.slowness = 0, self.np_random.lognormal(-(self.tail**2) / 2, self.tail)
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        time.sleep(self.seconds * self.slowness)
        self.time += 1
        return np.zeros(1, np.float32), float(action), self.time == self.length, False, {}


def __getattr__(name: str) -> Any:
    """Define the parts that need torch on first use, so that env workers start without it."""
    if name not in ("Network", "Learning"):
        raise AttributeError(name)
    import etude
    from etude.policies.actor_critic import ActorCritic

    class Network(ActorCritic):
        class Config(etude.NetworkConfig):
            call_seconds: float = 0.0
            row_seconds: float = 0.0

        def __init__(self, observation_space: Any, action_space: Any, config: Config) -> None:
            super().__init__(observation_space, action_space, config)
            self.config = config

        def act(self, obs: Any, state: Any, rng: Any) -> Any:
            time.sleep(self.config.call_seconds + self.config.row_seconds * len(obs))
            return super().act(obs, state, rng)

    class Learning(etude.PPO):
        class Config(etude.PPO.Config):
            row_seconds: float = 0.0

        def loss(self, outputs: Any, minibatch: Any) -> Any:
            time.sleep(self.config.row_seconds * len(minibatch["weight"]))
            return super().loss(outputs, minibatch)

    globals().update(Network=Network, Learning=Learning)
    return globals()[name]
