"""Observations and references for the tests of pretrained embodied networks."""

import functools

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_processing_backends import PilBackend

from etude.backends.single import _recomputed
from etude.core.embodiment import Embodiment, Normalization, pack_texts
from etude.policies.embodied.building import build
from etude.policies.embodied.families.pi0.network import Pi0, Pi05
from etude.policies.embodied.network import Origin

ROBOT = Embodiment({"front": [32, 32], "wrist": [24, 48]}, state_size=3, action_size=3)
TEXTS = ["put the red block on the yellow plate", " lift_it\nup ", ""]
NETWORKS = {"pi0": Pi0, "pi05": Pi05}
MOMENTS = {"state_mean": [0.1, -0.2, 0.3], "state_std": [0.5, 1.0, 2.0]}
MOMENTS |= {"actions_mean": [1.0, 0.0, -1.0], "actions_std": [0.1, 0.5, 2.0]}
QUANTILES = {"state_q01": [-1.1, -0.7, 0.3], "state_q99": [0.9, 1.3, 0.3]}
QUANTILES |= {"actions_q01": [-1.0, 0.0, -3.0], "actions_q99": [1.0, 0.5, 1.0]}
STATISTICS = {"pi0": MOMENTS, "pi05": MOMENTS | QUANTILES}


def observe(robot=ROBOT, texts=TEXTS):
    """The states are inside, at the edge of, and outside of the quantiles."""
    rng = np.random.default_rng(0)
    images = {
        name: torch.from_numpy(rng.integers(256, size=(len(texts), *size, 3), dtype=np.uint8))
        for name, size in robot.cameras.items()
    }
    state = torch.tensor([[0.21, 0.43, 0.3], [-1.1, -0.7, 0.3], [-3.0, 4.0, 0.9]])
    instruction = torch.from_numpy(pack_texts(texts))
    state = state[: len(texts), : robot.state_size]
    return {"images": images, "state": state, "instruction": instruction}


def pictures(obs, row):
    return [Image.fromarray(images[row].numpy()) for images in obs["images"].values()]


def pi_policy(kind, folder, robot=ROBOT, normalization=None, origin=None, **keys):
    network = NETWORKS[kind]
    config = network.Config(**{"model": folder and str(folder), "chunk": 4, "flow_steps": 3} | keys)
    normalization = normalization or network.published(config, robot)
    normalization = normalization or Normalization.from_bounds(robot)
    return build(network, config, robot, normalization, origin or Origin()).eval()


def upstream_processor(kind, folder):
    """Its image processor needs torchvision, so the same steps run on the Pillow backend."""
    processor = getattr(transformers, f"{kind.upper()}Processor")
    settings = processor.get_processor_dict(folder)[0]["image_processor"]
    steps = dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_pad"), True)
    usual = {"resample": 3, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return processor.from_pretrained(folder, image_processor=PilBackend(**steps | usual | settings))


def upstream_inputs(processor, obs, texts=TEXTS, **more):
    images = [pictures(obs, row) for row in range(len(texts))]
    state = obs["state"] if obs["state"].numel() else None
    return processor(images=images, text=list(texts), state=state, padding="longest", **more)


def gradients(module, loss, *, recompute=False):
    if recompute:
        for block in module.blocks():
            block.forward = functools.partial(_recomputed, block.forward)
    module.zero_grad()
    loss().backward()
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
