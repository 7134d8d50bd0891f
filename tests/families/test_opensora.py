"""RLinf's OpenSora at a tiny size, beside its own sampler and loss."""

import importlib
import json
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.embodied import QUIET, train

import etude
from etude.core.errors import InputError
from etude.core.rng import Rng

pytestmark = pytest.mark.families
# Upstream imports these, which need a GPU, and its model calls none of them.
UNUSED = [
    "torchvision._meta_registrations",
    "colossalai",
    "colossalai.booster",
    "colossalai.checkpoint_io",
    "colossalai.utils",
    "colossalai.utils.safetensors",
    "colossalai.cluster.dist_coordinator",
    "tensornvme.async_file_io",
    "xformers",
    "xformers.ops",
]
SIZE = {"height": torch.tensor([8.0]), "width": torch.tensor([8.0])}
SIZE |= {"num_frames": torch.tensor([12.0])}
NOISY = torch.tensor([[0.0] * 4 + [1.0] * 8] * 2)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    import diffusers

    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in UNUSED}):
        stdit = importlib.import_module("opensora.models.stdit.stdit3")
        import opensora.schedulers.rf

        imported = {name: module for name, module in sys.modules.items() if name not in UNUSED}
    sys.modules.update(imported)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "depth": 2, "num_heads": 2, "caption_channels": 4}
    model = stdit.STDiT3(
        stdit.STDiT3Config(**sizes, model_max_length=3, action_dim=2, pad_action_num=4)
    )
    for tensor in model.parameters():  # some start at 0, which would hide their use
        tensor.data += 0.1 * torch.randn_like(tensor)
    folder = tmp_path_factory.mktemp("opensora")
    save_file(model.state_dict(), folder / "model-00001.safetensors")
    diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[4, 4],
        norm_num_groups=2,
    ).save_pretrained(folder / "vae")
    quantiles = {"action": {"q01": [-1.0, 0.0], "q99": [1.0, 0.5]}}
    (folder / "dataset_statistics.json").write_text(json.dumps(quantiles))
    return folder, model.eval(), opensora.schedulers.rf.RFLOW(use_timestep_transform=True)


def inside(model, demos):
    return {"env.id": "world", "env.world.model": str(model), "env.world.data": demos}


@pytest.fixture
def model(published, demos):
    from etude.envs.embodied.factory import SceneConfig
    from etude.run.tasks.embodied.imagined import ImaginedFactory

    world = {"model": str(published[0]), "data": demos}
    return ImaginedFactory(SceneConfig(id="world", world=world)).model


def test_it_imagines_what_upstream_does(published, model):
    from opensora.models.vae.vae import SDXL

    folder, upstream, sampler = published
    vae, keys = SDXL(from_pretrained=folder / "vae"), torch.arange(2)
    images, actions = torch.randint(256, (2, 4, 8, 8, 3), dtype=torch.uint8), torch.rand(2, 8, 2)
    past = {"images": {"front": images}, "state": torch.ones(2, 4, 1)}
    ours = model.imagine(past, actions, keys)
    gaussian = "diffusers.models.autoencoders.vae.DiagonalGaussianDistribution.sample"
    with torch.no_grad(), mock.patch(gaussian, lambda self: self.mean.clone()):
        known = vae.encode(images.permute(0, 4, 1, 2, 3) / 127.5 - 1)
        z = torch.cat([known, Rng(keys).normal(4, 8, 4, 4)], 2)
        scaled = 2 * (actions - torch.tensor([-1.0, 0.0])) / torch.tensor([2.0, 0.5]) - 1
        z = sampler.sample(upstream, z, scaled, "cpu", dict(SIZE), NOISY, progress=False)
        theirs = (vae.decode(z[:, :, 4:]).clamp(-1, 1).permute(0, 2, 3, 4, 1) + 1) * 127.5
    assert theirs.std() > 5
    torch.testing.assert_close(ours["images"]["front"].float(), theirs, atol=0.51, rtol=0)
    assert (ours["state"] == 1).all()


def test_its_loss_is_upstreams(published, model):
    from opensora.schedulers.rf.rectified_flow import timestep_transform

    _, upstream, sampler = published
    images, actions = torch.randint(256, (2, 12, 8, 8, 3), dtype=torch.uint8), torch.rand(2, 8, 2)
    clip, rng = {"images": {"front": images}, "state": torch.ones(2, 12, 1)}, Rng(torch.arange(2))
    t = timestep_transform(1000 * rng.normal().sigmoid(), dict(SIZE), num_timesteps=1000)
    told = SIZE | {"y": model._actions(actions), "x_mask": NOISY.bool()}
    clean, noise = model.network._latents(clip), rng.normal(4, 12, 4, 4)
    theirs = sampler.training_losses(upstream, clean, told, noise, NOISY.bool(), t=t)["loss"]
    torch.testing.assert_close(model.imitate(clip, actions, rng.keys).mean(1), theirs)


def test_it_is_fine_tuned_and_is_an_environment(published, demos):
    keys = {"policy.name": "opensora", "policy.model": str(published[0]), "data.path": demos}
    keys |= {"algorithm.examples": 8, "algorithm.minibatch_size": 8, "out": "world"}
    tuned = etude.train("world-model", QUIET | keys | {"policy.flow_steps": 2})
    for number, world in enumerate((published[0], tuned.out)):
        keys = inside(world, demos) | {"train.iterations": 1, "out": f"run{number}"}
        result = train("vla-grpo", keys | {"algorithm.prompts": 1}, reward=lambda obs: 1)
        assert result.summary["eval"]["success"] == 1


def test_a_checkpoint_with_a_tensor_missing_is_refused(published, demos, tmp_path):
    import shutil

    file = shutil.copytree(published[0], tmp_path / "broken") / "model-00001.safetensors"
    save_file({n: x.clone() for n, x in load_file(file).items() if n != "t_block.1.bias"}, file)
    with pytest.raises(InputError, match=r"lacks t_block\.1\.bias"):
        train("vla-grpo", inside(file.parent, demos), reward=lambda obs: 1)
