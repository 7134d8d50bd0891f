import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes how many steps it has taken, and pays 1 for each."""

    observation_space = spaces.Box(0, 1e6, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=3, ends_by="terminated"):
        self.length, self.ends_by = length, ends_by

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.time], np.float32)

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        over = self.time == self.length
        terminated, truncated = self.ends_by != "truncated", self.ends_by != "terminated"
        return self.observe(), 1.0, over and terminated, over and truncated, {}


class Target(gym.Env):
    """Pays for naming the side of 100 on which the observation lies."""

    observation_space = spaces.Box(90, 110, (1,), np.float64)
    action_space = spaces.Discrete(2, start=5)
    fault = None

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.fault == "seed" else seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.value = self.np_random.uniform(99, 101, 1)
        return self.value

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        reward = float((self.value[0] > 100) == (action == 6))
        obs, late = self.observe(), self.time == 3
        if late and self.fault == "raise":
            raise ZeroDivisionError("planted")
        if late and self.fault == "die":
            os._exit(9)
        faults = {
            "nan_reward": (obs, np.nan),
            "nan_obs": (obs * np.nan, reward),
            "outside": (obs + 50, reward),
            "shape": (np.zeros(2), reward),
        }
        if self.fault in faults and (late or self.fault == "shape"):
            obs, reward = faults[self.fault]
        if self.fault == "nan_final" and self.time == 7:
            obs = obs * np.nan
        if self.fault == "constant":
            reward = 0.0
        return obs, reward, False, self.time == 7, {"success": late and reward == 1}


class Spaces(gym.Env):
    """Gives random observations of any space, and insists on valid actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        done = self.np_random.random() < 0.2
        return self.observation_space.sample(), float(np.sum(action) > 0), done, False, {}


class BrightHalf(gym.Env):
    """Pays for naming the bright half of a picture."""

    observation_space = spaces.Box(0, 255, (10, 10, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        picture = self.np_random.integers(0, 60, (10, 10, 3), np.uint8)
        picture[:, 5 * self.side : 5 * self.side + 5] += 150
        return picture, {}

    def step(self, action):
        return np.zeros((10, 10, 3), np.uint8), float(action == self.side), True, False, {}


ODD_OBSERVATIONS = spaces.Dict(
    z=spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
    a=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    picture=spaces.Box(0, 255, (8, 9, 3), np.uint8),
    m=spaces.MultiDiscrete([2, 3], start=[1, -4]),
)
