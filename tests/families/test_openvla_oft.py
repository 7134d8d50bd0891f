"""OpenVLA-OFT against moojink/openvla-oft and its fork of transformers, both on PYTHONPATH."""

import contextlib
import inspect
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import checks
from families.openvla_cases import (
    ONE_EYE,
    TWO_EYES,
    acted,
    holds_up_as_on_a_cluster,
    observe,
    opened,
    rows,
    through_every_stage,
)
from families.openvla_models import WIDTH, evaluation, for_libero, save_tiny

import etude
from etude.core import store
from etude.policies.embodied.families.openvla import inputs as openvla_inputs
from etude.policies.embodied.families.openvla.prismatic import upstream

pytestmark = pytest.mark.families
NAME = "openvla-oft"
TOKENS = {"head": "parallel_tokens"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    """Upstream saves these two parts from inside DDP."""
    folder = save_tiny(tmp_path_factory.mktemp("regression"))
    parts = {
        "action_head": upstream("models.action_heads").L1RegressionActionHead(WIDTH, WIDTH),
        "proprio_projector": upstream("models.projectors").ProprioProjector(WIDTH, 8),
    }
    for name, part in parts.items():
        torch.save(part.state_dict(prefix="module."), folder / f"{name}--150000_checkpoint.pt")
    return folder


def upstream_chunks(folder, observations, *, l1, states=8):
    """Load and act as upstream's evaluation does, on a copy, as it writes into a checkpoint."""
    from transformers.models.llama.modeling_llama import LlamaSdpaAttention

    assert "is_causal=False" in inspect.getsource(LlamaSdpaAttention), "The fork is not imported."
    code, observations = evaluation(), list(observations)
    settings = SimpleNamespace(
        pretrained_checkpoint=shutil.copytree(folder, tempfile.mkdtemp(dir=Path.cwd()) + "/copy"),
        **dict.fromkeys(("load_in_8bit", "load_in_4bit", "use_film", "use_diffusion"), False),
        **dict.fromkeys(("use_l1_regression", "use_proprio"), l1),
        num_images_in_input=len(observations[0][0]),
        center_crop=True,
        unnorm_key="suite_no_noops",
    )
    with contextlib.chdir(Path(inspect.getfile(code.get_vla)).parents[2]):
        model = code.get_vla(settings)
    processor = code.get_processor(settings)
    heads = []
    if l1:
        heads = (
            code.get_action_head(settings, WIDTH),
            code.get_proprio_projector(settings, WIDTH, states),
        )
    chunks = []
    for images, state, text in observations:
        obs = dict(zip(("full_image", "wrist_image"), images, strict=False), state=state)
        chunks.append(code.get_vla_action(settings, model, processor, obs, text, *heads))
    return np.array(chunks)


def test_the_l1_head_acts_as_upstreams_does(regression):
    obs = observe(TWO_EYES)
    theirs = upstream_chunks(regression, rows(obs), l1=True)
    np.testing.assert_allclose(acted(opened(NAME, regression, TWO_EYES), obs), theirs, atol=1e-3)
    shorter = opened(NAME, regression, TWO_EYES, chunk=3, horizon=8, gripper="low_opens")
    np.testing.assert_allclose(acted(shorter, obs), for_libero(theirs[:, :3]), atol=1e-3)
    swapped = opened(NAME, regression, TWO_EYES, cameras=["wrist", "front"])
    assert np.abs(acted(swapped, obs) - theirs).max() > 0.02


def test_the_tokens_act_as_upstreams_do(plain):
    obs = observe()
    theirs = upstream_chunks(plain, rows(obs), l1=False)
    np.testing.assert_allclose(acted(opened(NAME, plain, **TOKENS), obs), theirs, atol=1e-6)
    some = {"action_dims": [0, 1, 2, 6], "gripper": "high_opens"}
    smaller = opened(NAME, plain, replace(ONE_EYE, action_size=4), **TOKENS, **some)
    expected = np.concatenate([theirs[..., :3], -for_libero(theirs)[..., 6:]], 2)
    np.testing.assert_allclose(acted(smaller, obs), expected, atol=1e-6)
    assert not np.array_equal(acted(opened(NAME, plain, **TOKENS, stop_token=False), obs), theirs)


def test_it_needs_no_fork_of_transformers(regression, monkeypatch):
    """The fork changes only sdpa."""
    obs = observe(TWO_EYES)
    policy = opened(NAME, regression, TWO_EYES)
    monkeypatch.setattr(type(policy.network), "attention", "eager")
    unchanged = opened(NAME, regression, TWO_EYES)
    assert type(unchanged.network.blocks()[-1].self_attn).__name__ == "LlamaAttention"
    np.testing.assert_allclose(acted(unchanged, obs), acted(policy, obs), atol=1e-4)


def test_images_are_scaled_nearly_as_by_tensorflow():
    image = observe(replace(ONE_EYE, cameras={"a": [256, 256]}))["images"]["a"][0].numpy()
    image[100:140, 60:90] = 250, 10, 30
    theirs = evaluation().resize_image_for_policy(image, 224).astype(int)
    errors = np.abs(openvla_inputs.like_training_data(image, 224) - theirs)
    assert errors.mean() < 1.5 and errors.max() <= 8


@pytest.mark.parametrize("keys", [{}, {"lora": 4}, {"freeze": ["backbone"]}], ids=str)
@pytest.mark.parametrize("head", ["regression", "parallel_tokens"])
def test_it_learns(regression, head, keys):
    policy = opened(NAME, regression, published=False, head=head, chunk=2, temperature=1.6, **keys)
    obs = policy.digest(observe())
    assert ("features" in obs) == ("freeze" in keys)
    checks.ratio_starts_at_one(policy, observe())
    checks.rl_favours_the_advantaged(policy, obs)
    pace = (
        {"steps": 200, "lr": 3e-3}
        if head == "regression"
        else {"steps": 60, "lr": 3e-2 if "freeze" in keys else 1e-2}
    )
    checks.overfits_one_batch(policy, obs, **pace)


def test_it_holds_up_as_on_a_cluster(plain):
    holds_up_as_on_a_cluster(NAME, plain, **TOKENS)


def test_a_part_is_loaded_whole_or_not_at_all(regression):
    file = Path(shutil.copytree(regression, "copy"), "action_head--150000_checkpoint.pt")
    tensors = torch.load(file)
    torch.save({name: x for name, x in tensors.items() if "fc2.bias" not in name}, file)
    with pytest.raises(etude.InputError, match=r"action_head--.*lacks model\.fc2\.bias"):
        opened(NAME, file.parent)
    with pytest.raises(etude.InputError, match=r"another shape for fc1\.weight"):
        opened(NAME, regression, replace(ONE_EYE, state_size=3), published=False)


def test_an_export_has_all_of_the_models_dimensions(plain):
    robot, keys = replace(ONE_EYE, action_size=4), {"action_dims": [0, 1, 2, 6], **TOKENS}
    policy, obs = opened(NAME, plain, robot, **keys), observe()
    (folder := Path("exported")).mkdir()
    policy.network.export(store.weights(policy.network), policy.normalization, folder)
    theirs = upstream_chunks(folder, rows(obs), l1=False)
    np.testing.assert_allclose(acted(policy, obs), theirs[..., [0, 1, 2, 6]], atol=1e-6)
    np.testing.assert_allclose(
        acted(policy, obs), acted(opened(NAME, folder, robot), obs), atol=1e-6
    )


@pytest.mark.parametrize(
    ("keys", "reinforcing"),
    [
        (
            {"policy.proprio": True, "policy.lora": 4, "train.iterations": 40},
            {"policy.freeze": ["backbone"]},
        ),
        ({"policy.head": "parallel_tokens"}, {"policy.lora": 2}),
    ],
    ids=["regression", "tokens"],
)
def test_openvla_is_fine_tuned_reinforced_and_exported(plain, keys, reinforcing):
    keys = keys | {"policy.name": NAME, "policy.gripper": "low_opens"}
    obs, chunk = through_every_stage(plain, keys, reinforcing)
    seen = [([obs["images"]["front"]], obs["state"], obs["instruction"])]
    theirs = upstream_chunks("exported", seen, l1="policy.proprio" in keys, states=1)
    np.testing.assert_allclose(chunk, for_libero(theirs[0]).clip(-1, 1), atol=1e-3)
