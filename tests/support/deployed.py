"""Policies with random weights, stored as training stores them, and observations for them."""

import contextlib

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.run.stored import save_model
from etude.serve.policy.server import serving

VECTOR = spaces.Box(-3, 3, (4,))
TORQUES = spaces.Box(np.float32([-1, 0]), np.float32([2, 0.5]))
MIXED = spaces.Dict(
    arm=spaces.Tuple([VECTOR, spaces.Discrete(3, start=1)]),
    pixels=spaces.Box(0, 255, (8, 10, 3), np.uint8),
    switches=spaces.MultiBinary(2),
)


class Still(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


class Rig(Still):
    """A robot with two cameras."""

    tasks, metadata = ["wait"], {"render_fps": 30, "action_units": ["rad", "m"]}

    def __init__(self, height=8, width=12, cameras=("front", "wrist"), state=3):
        image = spaces.Box(0, 255, (height, width, 3), np.uint8)
        seen = spaces.Dict(
            images=spaces.Dict(dict.fromkeys(cameras, image)),
            state=spaces.Box(-3, 3, (state,)),
            instruction=spaces.Text(20),
        )
        super().__init__(seen, TORQUES)


def _store(folder, recipe, keys, seed, card=None, change=None, learns=True, **given):
    job = Job(read_recipe(recipe, {"seed": seed, "env.num_envs": 1} | keys), given, learns=learns)
    with job.running(), torch.no_grad():
        for name, tensor in job.policy.state_dict().items():  # fresh ones would hide mistakes
            if tensor.is_floating_point() and "backbone.model" not in name:
                tensor += 0.1 * torch.randn_like(tensor)
        if change:
            change(job.policy)
        card = {"recipe": job.settings()} | job.task.card() | (card or {})
        save_model(folder, lambda to: job.task.save_policy(job.policy, to), card)
    return folder


def control(folder, seen=VECTOR, actions=TORQUES, recipe="ppo", keys=None, seed=0, **options):
    keys = {"policy.hidden": [8]} | (keys or {})
    return _store(folder, recipe, keys, seed, env=lambda: Still(seen, actions), **options)


def recurrent(folder, **options):
    keys = {"algorithm.name": "recurrent-ppo", "policy.memory": 4}
    return control(folder, keys=keys, **options)


def embodied(folder, keys=None, recipe="vla-ppo", seed=0, **options):
    keys = {"env.id": "support.deployed:Rig"} | (keys or {})
    if not keys.keys() & {"policy.model", "policy.name"}:
        keys = {"policy.channels": [4], "policy.hidden": [16], "policy.chunk": 3} | keys
    return _store(folder, recipe, keys, seed, **options)


def steered(folder, name, **options):
    base = embodied(folder.with_name(f"{folder.name}-base"))
    keys = {"policy.model": str(base), "steering.name": name, "steering.hidden": [8]}
    keys |= {"steering.token_width": 8, "steering.token_layers": 1, "steering.token_inputs": 5}
    return embodied(folder, keys, learns=False, **options)


def seen_by(embodiment, seed=0, instruction="put the red block on the plate"):
    rng = np.random.default_rng(seed)
    cameras = embodiment.cameras.items()
    return {
        "images": {name: rng.integers(256, size=(*hw, 3), dtype=np.uint8) for name, hw in cameras},
        "state": rng.normal(size=embodiment.state_size).astype(np.float32),
        "instruction": instruction,
    }


@contextlib.contextmanager
def served(model, trust=False, **keys):
    keys = {"port": 0, "reload_every": 0} | keys
    with serving(model, {"serve": keys}, trust) as url:
        yield url
