"""A robot, statistics and runs for the tests of OpenVLA, OpenVLA-OFT and StarVLA."""

import shutil

import numpy as np
import torch
from gymnasium import spaces
from support.embodied import Point, collect, train
from support.runs import cli, metrics

import etude
from etude.core import registry, store
from etude.core.embodiment import Embodiment, Normalization, pack_texts
from etude.core.skeleton import without_weights
from etude.policies.embodied.building import build
from etude.policies.embodied.network import Origin

SIDE = 224
ONE_EYE = Embodiment({"front": [SIDE, SIDE]}, state_size=8, action_size=7)
TWO_EYES = Embodiment({"front": [SIDE, SIDE], "wrist": [SIDE, SIDE]}, 8, 7)
TEXTS = ["Put the RED block on the plate", "go left", "lift it up"]
WORDS = "in : what action should the robot take to ? out put red block on plate go left right"
ARM = {"env.id": "families.openvla_cases:Arm", "env.num_envs": 2, "eval.episodes": 2}


def statistics(state="proprio", seed=0):
    """The quantiles lie inside the extremes, and the gripper is masked as upstream's is."""
    rng = np.random.default_rng(seed)

    def part(size):
        low, high = rng.uniform(-0.8, -0.1, size), rng.uniform(0.1, 0.8, size)
        bounds = {"q01": low, "q99": high, "min": low - 0.1, "max": high + 0.2}
        return {name: values.tolist() for name, values in bounds.items()}

    action = part(7) | {"mask": [True] * 6 + [False]}
    for name, value in {"q01": 0.0, "min": 0.0, "q99": 1.0, "max": 1.0}.items():
        action[name][-1] = value
    return {"action": action, state: part(8)}


def observe(robot=ONE_EYE):
    """Some of the states are outside of the quantiles."""
    generator = torch.Generator().manual_seed(0)
    images = {}
    for name, size in robot.cameras.items():
        coarse = torch.rand(len(TEXTS), 3, 6, 6, generator=generator) * 255
        images[name] = torch.nn.functional.interpolate(coarse, size, mode="bilinear")
    return {
        "images": {name: x.byte().permute(0, 2, 3, 1).contiguous() for name, x in images.items()},
        "state": torch.randn(len(TEXTS), robot.state_size, generator=generator) * 0.5,
        "instruction": torch.from_numpy(pack_texts(TEXTS)),
    }


def rows(obs):
    """Yield the images, the state and the instruction of each observation."""
    for row, text in enumerate(TEXTS):
        yield [x[row].numpy() for x in obs["images"].values()], obs["state"][row].numpy(), text


def opened(name, folder, robot=ONE_EYE, *, published=True, **keys):
    """Return a checkpoint's policy, with its own statistics or else with none."""
    family = registry.find("model", name, "policy.name")
    config = family.Config(**(family.stated_keys(folder) or {}) | {"model": str(folder)} | keys)
    scale = family.published(config, robot) if published else Normalization.from_bounds(robot)
    return build(family, config, robot, scale, Origin()).eval()


@torch.no_grad()
def acted(policy, obs):
    return policy.act(obs, None, None)[0]["chunk"].numpy()


class Arm(Point):
    """Has the seven actions and the size of image that upstream's evaluation takes."""

    def __init__(self):
        super().__init__(joints=7)
        self.observation_space["images"]["front"] = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)

    def observe(self):
        obs = super().observe()
        image = obs["images"]["front"].repeat(SIDE // 8, 0).repeat(SIDE // 8, 1)
        return obs | {"images": {"front": image}}

    def expert(self):
        return np.float32([*super().expert()[:-1], np.sign(self.x)])


def holds_up_as_on_a_cluster(name, checkpoint, **keys):
    """It is built without weights, as for fsdp, and trains in bfloat16 with recomputed layers."""
    family = registry.find("model", name, "policy.name")
    whole = opened(name, checkpoint, lora=2, **keys)
    with without_weights():
        hollow = build(family, whole.config, ONE_EYE, whole.normalization, Origin(weights=False))
    assert all(p.is_meta for p in hollow.parameters())
    shapes = [{n: x.shape for n, x in store.weights(each).items()} for each in (whole, hollow)]
    assert shapes[0] == shapes[1]
    own = {f"policy.{key}": value for key, value in keys.items()}
    own |= {"policy.name": name, "policy.model": str(checkpoint), "policy.gripper": "low_opens"}
    own |= {"backend.precision": "bf16", "backend.activation_checkpointing": True}
    train("vla-ppo", ARM | own | {"train.iterations": 1, "algorithm.epochs": 1})
    assert 0 < metrics("run")[0]["grad_norm"] < np.inf


def through_every_stage(checkpoint, keys, reinforcing):
    """Fine-tune, reinforce twice and export. Return an observation, and the last run's chunk."""
    collect(ARM | {"collect.episodes": 6, "collect.video": False})
    shutil.copytree(checkpoint, "base")
    own = {"policy.model": "base", "data.path": "data", "data.held_out": 0.34, "out": "sft"}
    own |= {"algorithm.lr": 0.01, "algorithm.minibatch_size": 4, "train.iterations": 12}
    train("sft", ARM | own | keys)
    assert metrics("sft")[-1]["loss"] < 0.8 * metrics("sft")[0]["loss"]
    shutil.rmtree("base")
    one_step = {"train.iterations": 1, "algorithm.minibatch_size": None, "algorithm.epochs": 1}
    groups = {"algorithm.prompts": 2, "algorithm.skip_equal_groups": False}
    for start, recipe, more in (("sft", "vla-ppo", {}), ("vla-ppo", "vla-grpo", groups)):
        train(recipe, ARM | one_step | more | reinforcing | {"policy.model": start, "out": recipe})
        assert metrics(recipe)[0]["approx_kl"] < 1e-6
    assert metrics("vla-ppo")[0]["grad_norm"] > 0
    assert cli("export", "vla-grpo", "--format", "hf", "--to", "exported") == 0
    obs = Arm().reset(seed=0, options={"task": "left"})[0]
    chunk = etude.load("vla-grpo").predict(obs)
    np.testing.assert_allclose(etude.load("exported").predict(obs), chunk, atol=1e-4)
    return obs, chunk
