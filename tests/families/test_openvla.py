"""OpenVLA against openvla/openvla, which must be on PYTHONPATH."""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import checks
from families.openvla_cases import (
    ARM,
    ONE_EYE,
    acted,
    holds_up_as_on_a_cluster,
    observe,
    opened,
    rows,
    through_every_stage,
)
from families.openvla_models import END, add_code, evaluation, for_libero, save_tiny
from safetensors.torch import save_file
from support.embodied import train

import etude
from etude.backends.single import _recomputed
from etude.core.rng import Rng
from etude.policies import checkpoints
from etude.policies.embodied.families.openvla import inputs as openvla_inputs
from etude.policies.embodied.families.openvla.prismatic import upstream

pytestmark = pytest.mark.families


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("openvla"))


def upstreams(folder):
    """Load as `get_vla` does, which itself insists on FlashAttention."""
    code = evaluation()
    code.AutoConfig.register("openvla", code.OpenVLAConfig)
    code.AutoImageProcessor.register(code.OpenVLAConfig, code.PrismaticImageProcessor)
    code.AutoProcessor.register(code.OpenVLAConfig, code.PrismaticProcessor)
    model, report = code.OpenVLAForActionPrediction.from_pretrained(
        folder, attn_implementation="sdpa", output_loading_info=True
    )
    assert not any(report.values()), report
    model.norm_stats = json.loads(Path(folder, "dataset_statistics.json").read_text())
    return model, code.get_processor(SimpleNamespace(pretrained_checkpoint=str(folder)))


def upstream_action(loaded, image, text, crop=True):
    return evaluation().get_vla_action(*loaded, "openvla", {"full_image": image}, text, None, crop)


@pytest.mark.parametrize(("crop", "gripper"), [(True, "low_opens"), (False, "as_is")])
def test_it_acts_as_upstream_does(checkpoint, crop, gripper):
    obs, loaded = observe(), upstreams(checkpoint)
    theirs = [upstream_action(loaded, images[0], text, crop) for images, _, text in rows(obs)]
    theirs = np.stack(list(map(for_libero, theirs)) if gripper == "low_opens" else theirs)
    policy = opened("openvla", checkpoint, center_crop=crop, gripper=gripper)
    np.testing.assert_allclose(acted(policy, obs)[:, 0], theirs, atol=1e-6)
    assert len(np.unique(theirs, axis=0)) == 3  # so the model heeds its inputs


def test_its_loss_and_probabilities_are_those_of_upstreams_forward_pass(checkpoint):
    from PIL import Image

    (model, processor), obs = upstreams(checkpoint), observe()
    policy = opened("openvla", checkpoint, published=False, center_crop=False, temperature=1.6)
    actions = torch.tensor([-1.3, -1.0, -0.31, 0.001, 0.6, 0.999, 1.0]).expand(3, 1, 7)
    words = SimpleNamespace(vocab_size=END, decode=lambda ids: ids)
    ids = torch.tensor(
        upstream("vla.action_tokenizer").ActionTokenizer(words)(actions[0, 0].numpy())
    )
    loss = policy.imitate(obs, actions, torch.arange(3))
    logprob = policy.evaluate(obs, (END - 1 - ids).expand(3, -1))["logprob"]
    for row, (images, _, text) in enumerate(rows(obs)):
        prompt = f"In: What action should the robot take to {text.lower()}?\nOut:"
        inputs = processor(prompt, Image.fromarray(images[0]))
        whole = torch.cat([inputs["input_ids"][0], torch.tensor([29871]), ids])[None]
        labels = whole.where(whole >= END - 256, -100)
        theirs = model(whole, torch.ones_like(whole), inputs["pixel_values"], labels)
        torch.testing.assert_close(loss[row, 0], theirs.loss, atol=1e-4, rtol=0)
        masked = (theirs.logits[0, -8:-1, END - 256 : END] / 1.6).log_softmax(1)
        expected = masked[range(7), ids - (END - 256)]
        torch.testing.assert_close(logprob[row, 0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("keys", [{}, {"lora": 4}, {"freeze": ["backbone"]}], ids=str)
def test_it_learns(checkpoint, keys):
    policy, obs = opened("openvla", checkpoint, temperature=1.6, **keys), observe()
    checks.ratio_starts_at_one(policy, obs)
    checks.rl_favours_the_advantaged(policy, obs)
    checks.overfits_one_batch(policy, obs, steps=40, lr=1e-2)


def test_recomputing_layers_leaves_the_gradient_as_it_is(checkpoint):
    def gradients(recompute):
        policy, obs = opened("openvla", checkpoint), observe()
        with torch.no_grad():
            drawn = policy.act(obs, None, Rng(torch.arange(3)))[0]["action"]
        for block in policy.blocks() if recompute else ():
            block.forward = functools.partial(_recomputed, block.forward)
        policy.evaluate(obs, drawn)["logprob"].sum().backward()
        assert all(p.grad is not None for block in policy.blocks() for p in block.parameters())
        return {name: p.grad for name, p in policy.named_parameters() if p.grad is not None}

    torch.testing.assert_close(gradients(True), gradients(False))


def test_it_holds_up_as_on_a_cluster(checkpoint):
    holds_up_as_on_a_cluster("openvla", checkpoint)


def test_images_are_cropped_as_by_tensorflow():
    code, image = evaluation(), observe(replace(ONE_EYE, cameras={"a": [200, 260]}))["images"]["a"]
    tf = code.tf
    floats = tf.image.convert_image_dtype(image[0].numpy(), tf.float32)
    theirs = tf.image.convert_image_dtype(code.crop_and_resize(floats, 0.9, 1), tf.uint8, True)
    errors = openvla_inputs.center_cropped(image.numpy(), 224)[0] - theirs.numpy().astype(int)
    assert np.abs(errors).max() <= 1 and np.count_nonzero(errors) < 1e-3 * errors.size


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("projector.fc1.bias"), "lacks projector.fc1.bias"),
        (lambda x: x.update({"value_head.bias": torch.ones(1)}), "no place for value_head.bias"),
    ],
)
def test_a_checkpoint_is_loaded_whole_or_not_at_all(checkpoint, change, message):
    folder = Path(shutil.copytree(checkpoint, "copy", ignore=shutil.ignore_patterns("model*")))
    change(tensors := checkpoints.read_model(checkpoint))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(etude.InputError, match=message):
        opened("openvla", folder)


def test_a_published_checkpoint_is_evaluated_and_reinforced_and_its_code_never_runs(checkpoint):
    add_code(Path(shutil.copytree(checkpoint, "base")))
    keys = ARM | {"policy.gripper": "low_opens", "policy.unnorm_key": "suite"}
    assert etude.evaluate("base", keys)["episodes"] == 2
    train("vla-ppo", keys | {"policy.model": "base", "train.iterations": 1, "policy.lora": 2})
    chunk = etude.load("run").predict(
        {"images": {"front": observe()["images"]["front"][0].numpy()}, "state": [0.0]}
    )
    assert abs(chunk[0, -1]) == 1
    assert not list(Path("run").rglob("*.py"))


def test_it_is_fine_tuned_reinforced_and_exported(checkpoint):
    keys = {"policy.gripper": "low_opens"}
    obs, chunk = through_every_stage(checkpoint, keys, {"policy.lora": 2})
    theirs = upstream_action(upstreams("exported"), obs["images"]["front"], obs["instruction"])
    np.testing.assert_allclose(chunk[0], for_libero(theirs), atol=1e-5)
