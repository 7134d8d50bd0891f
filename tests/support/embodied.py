"""A small body for the tests of embodied policies, and runs on it that take a moment."""

import contextlib

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import etude
from etude.core.recipe import read_recipe
from etude.run.job import Job

HEADS = {
    "flow-sde": {"policy.head": "flow"},
    "flow-noise": {"policy.head": "flow", "policy.flow_noise": "learned"},
    "tokens": {"policy.head": "tokens", "policy.bins": 5, "policy.temperature": 1.5},
    "parallel_tokens": {"policy.head": "parallel_tokens", "policy.bins": 5},
    "regression": {"policy.head": "regression"},
    "gaussian": {"policy.head": "gaussian"},
}
POINT = {"env.id": "support.embodied:Point", "env.num_envs": 6}
QUIET = {"eval.episodes": 4, "eval.video": False, "train.iterations": 3, "out": "run"}
SMALL = {"policy.channels": [4], "policy.keypoints": 2, "policy.hidden": [32], "policy.chunk": 3}
SIZES = {
    "sft": {},
    "classifier": {},
    "vla-ppo": {"algorithm.rollout_steps": 8, "algorithm.minibatch_size": 11},
    "vla-grpo": {"algorithm.prompts": 5, "algorithm.group_size": 4, "algorithm.minibatch_size": 23},
    "dagger": {"algorithm.rollout_steps": 8, "algorithm.examples": 100},
    "hg-dagger": {"algorithm.rollout_steps": 8, "algorithm.examples": 100},
}


class Point(gym.Env):
    """Go to the named wall, within 8 steps. The image shows where the point is."""

    tasks = ["left", "right"]

    def __init__(self, camera="front", joints=2, fps=10, **metadata):
        self.camera, self.metadata = camera, {"render_fps": fps, **metadata}
        self.action_space = spaces.Box(-1, 1, (joints,))
        self.observation_space = spaces.Dict(
            images=spaces.Dict({camera: spaces.Box(0, 255, (8, 8, 3), np.uint8)}),
            state=spaces.Box(-np.inf, np.inf, (1,)),
            instruction=spaces.Text(20),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.task, self.time = self.np_random.uniform(-0.5, 0.5), options["task"], 0
        self.side = -1 if self.task == "left" else 1
        return self.observe(), {}

    def observe(self):
        image = np.zeros((8, 8, 3), np.uint8)
        image[:, int(np.clip(self.x * 3 + 4, 0, 7))] = 255
        state = np.array([self.x], np.float32)
        return {"images": {self.camera: image}, "state": state, "instruction": f"go {self.task}"}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.x, self.time = self.x + 0.5 * float(action[0]), self.time + 1
        won = self.x * self.side >= 1
        return self.observe(), float(won), abs(self.x) >= 1, self.time == 8, {"success": won}

    def expert(self):
        return np.array([0.8 * self.side, *[self.x] * (self.action_space.shape[0] - 1)], np.float32)


class Joint(gym.Env):
    """Takes absolute angles, far from 0. Its expert moves 2 degrees a step toward 100."""

    action_space = spaces.Box(0, 180, (1,))
    observation_space = spaces.Dict(state=action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(80, 120, 1).astype(np.float32), 0
        return {"state": self.x}, {}

    def step(self, action):
        self.x, self.time = np.array(action, np.float32), self.time + 1
        won = bool(abs(self.x[0] - 100) < 1)
        return {"state": self.x}, float(won), won, self.time == 15, {"success": won}

    def expert(self):
        return self.x + np.clip(100 - self.x, -2, 2)


def settings(recipe, changes=None):
    changes = changes or {}
    network = {} if "policy.model" in changes else SMALL
    return POINT | QUIET | network | SIZES[recipe] | changes


def train(recipe, changes=None, **objects):
    return etude.train(recipe, settings(recipe, changes), **objects)


def collect(changes=None, **objects):
    usual = {"collect.episodes": 12, "out": "data"}
    return etude.collect("collect", POINT | usual | (changes or {}), **objects)


@contextlib.contextmanager
def opened(recipe, changes=None):
    """Yield a job that is ready to train, and its source."""
    job = Job(read_recipe(recipe, settings(recipe, changes)))
    with job.running(), contextlib.closing(job.task.build_source(job.recipe.algorithm)) as source:
        yield job, source
