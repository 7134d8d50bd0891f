"""What OpenVLA, OpenVLA-OFT and StarVLA do before they need upstream's packages."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from families.openvla_cases import ONE_EYE, TWO_EYES, opened, statistics

import etude
from etude.core.embodiment import Normalization
from etude.core.recipe import read_recipe
from etude.policies.embodied.families.base import recognise
from etude.policies.embodied.families.openvla import conventions
from etude.policies.embodied.families.openvla.heads import ActionTokens, Gripper, Prediction
from etude.policies.embodied.families.openvla.network import OpenVla
from etude.policies.embodied.families.openvla.oft import OpenVlaOft
from etude.policies.embodied.families.starvla.network import StarVla
from etude.run.job import Job

LIBERO = replace(ONE_EYE, action_low=[-1.0] * 7, action_high=[1.0] * 7)
L1 = ["action_head--9_checkpoint.pt", "proprio_projector--9_checkpoint.pt"]


def prismatic(files=(), known=None, name="model"):
    (folder := Path(name)).mkdir()
    config = {"model_type": "openvla", "norm_stats": known or {"suite_no_noops": statistics()}}
    (folder / "config.json").write_text(json.dumps(config))
    for file in files:
        (folder / file).write_text("NUM_ACTIONS_CHUNK")
    return folder


def starvla(framework="QwenOFT", **data):
    (folder := Path("star")).mkdir()
    head = {"future_action_window_size": 15, "num_inference_timesteps": 3}
    settings = {"framework": {"name": framework, "action_model": head}}
    (folder / "config.yaml").write_text(json.dumps(settings | {"datasets": {"vla_data": data}}))
    (folder / "dataset_statistics.json").write_text(json.dumps({"franka": statistics("state")}))
    return folder


def published(family, folder, robot=ONE_EYE, **keys):
    return family.published(family.Config(model=str(folder), **keys), robot)


def bounds(shift, scale):
    return np.subtract(shift, scale), np.add(shift, scale)


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ([], {"name": "openvla"}),
        (L1, {"name": "openvla-oft", "head": "regression", "proprio": True}),
        (
            ["modeling_prismatic.py"],
            {"name": "openvla-oft", "head": "parallel_tokens", "proprio": False},
        ),
    ],
)
def test_the_files_beside_one_config_tell_the_family(files, keys):
    assert recognise(prismatic(files)) == keys


def test_a_run_of_starvla_is_recognised():
    assert recognise(starvla()) == {"name": "starvla", "chunk": 16, "flow_steps": 3}


@pytest.mark.parametrize("text", [b"", b"[1]", b"{", b"\xff\xfe\x00", b'{"framework": "pt"}'])
def test_a_foreign_folder_is_not_claimed(text):
    for name in ("config.json", "config.yaml"):
        Path(name).write_bytes(text)
    assert [f.stated_keys(Path()) for f in (OpenVla, OpenVlaOft, StarVla)] == [None] * 3


def test_another_family_is_refused_by_name():
    star, oft = starvla(), prismatic(L1)
    for name, folder, other in [
        ("openvla", oft, "openvla-oft"),
        ("openvla-oft", star, "starvla"),
        ("starvla", oft, "openvla-oft"),
    ]:
        with pytest.raises(etude.InputError, match=f"no {name} checkpoint, but one of {other}"):
            opened(name, folder)


@pytest.mark.parametrize(
    ("name", "files", "robot", "keys", "message"),
    [
        ("openvla", [], TWO_EYES, {}, r"policy.cameras=\[front\]"),
        ("openvla", [], ONE_EYE, {"cameras": ["frnt"]}, "'frnt'.*front"),
        ("openvla", [], replace(ONE_EYE, cameras={}), {}, "needs a camera"),
        ("openvla", [], ONE_EYE, {"chunk": 2}, "one action at a time"),
        ("openvla", [], ONE_EYE, {"unnorm_key": "bridge"}, "'bridge'.*one of: suite_no_noops"),
        ("openvla", [], replace(ONE_EYE, action_size=4), {}, "size 7, and 4 is needed"),
        ("openvla", [], LIBERO, {}, "Set policy.gripper"),
        ("openvla-oft", [], ONE_EYE, {}, "has policy.head=parallel_tokens"),
        ("openvla-oft", L1, ONE_EYE, {"proprio": False}, "has policy.proprio=true"),
        ("openvla-oft", L1, ONE_EYE, {"action_dims": [0, 6]}, "does not fit actions of size 7"),
        ("openvla-oft", L1, ONE_EYE, {"horizon": 5}, "more than the model predicts"),
        ("openvla-oft", [*L1, "action_head--8_checkpoint.pt"], ONE_EYE, {}, "Keep the one"),
        ("openvla-oft", [*L1, "vision_backbone--9_checkpoint.pt"], ONE_EYE, {}, "FiLM"),
        ("openvla-oft", [*L1, "noisy_action_projector--9_checkpoint.pt"], ONE_EYE, {}, "diffusion"),
    ],
)
def test_what_does_not_fit_is_refused_before_it_is_built(name, files, robot, keys, message):
    with pytest.raises(etude.InputError, match=message):
        opened(name, prismatic(files), robot, **keys)


def test_the_key_chooses_the_statistics_and_the_mask_spares_the_gripper():
    entry = statistics(seed=1)
    folder = prismatic(L1, {"bridge": statistics(), "suite_no_noops": entry})
    with pytest.raises(etude.InputError, match=r"several data sets.*bridge, suite_no_noops"):
        published(OpenVlaOft, folder, proprio=True)
    scale = published(OpenVlaOft, folder, proprio=True, unnorm_key="suite")
    expected = [[*entry["action"]["q01"][:6], -1], [*entry["action"]["q99"][:6], 1]]
    np.testing.assert_allclose(bounds(scale.action_shift, scale.action_scale), expected, atol=1e-7)
    expected = [entry["proprio"][name] for name in ("q01", "q99")]
    np.testing.assert_allclose(bounds(scale.state_shift, scale.state_scale), expected, atol=1e-7)


def test_a_last_action_that_is_scaled_is_not_taken_for_a_gripper():
    del (entry := statistics())["action"]["mask"]
    with pytest.raises(etude.InputError, match="no gripper from 0 to 1"):
        published(OpenVla, prismatic(known={"arm": entry}), gripper="low_opens")


@pytest.mark.parametrize(("mix", "high"), [("libero_all", "max"), ("bridge_rt_1", "q99")])
def test_starvlas_data_mix_says_how_it_was_normalised(mix, high):
    scale = published(StarVla, starvla(data_mix=mix))
    found = bounds(scale.action_shift, scale.action_scale)[1]
    np.testing.assert_allclose(found, statistics()["action"][high], atol=1e-7)


@pytest.mark.parametrize(
    ("framework", "data", "message"),
    [
        ("QwenOFT", {"data_mix": "mine"}, "set policy.normalize"),
        ("QwenOFT", {"data_mix": "bridge", "include_state": True}, "reads the state"),
        ("QwenFast", {"data_mix": "bridge"}, "lacks StarVLA's framework QwenFast"),
    ],
)
def test_starvla_does_not_guess(framework, data, message):
    with pytest.raises(etude.InputError, match=message):
        opened("starvla", starvla(framework, **data))


def test_written_statistics_are_read_as_they_were():
    config = OpenVlaOft.Config(gripper="low_opens")
    scale = Normalization("quantile", [0.5] * 8, [2.0] * 8, [0.3] * 6 + [0], [0.1] * 6 + [1])
    known = conventions.written_statistics({}, config, scale, "proprio")
    again = published(OpenVlaOft, prismatic(L1, known), proprio=True, gripper="low_opens")
    for name in ("state_shift", "state_scale", "action_shift", "action_scale"):
        np.testing.assert_allclose(getattr(again, name), getattr(scale, name), atol=1e-7)


def test_a_recipe_does_not_quietly_change_what_a_model_was_trained_with(capsys):
    conventions.write_notes(OpenVla.Config(), folder := prismatic())
    with pytest.raises(etude.InputError, match=r"misread\. Set policy\.gripper=auto"):
        opened("openvla", folder, gripper="low_opens")
    conventions.require_as_trained(folder, OpenVla.Config(center_crop=False))
    assert "policy.center_crop=True" in capsys.readouterr().err


def test_the_last_words_are_the_bins_in_reverse():
    """Five edges make four bins, in the words 9 down to 5 of 12. Word 11 is padding."""
    head = ActionTokens((1, 4), bins=5, end=10, temperature=1.0, gripper=Gripper(0))
    logits = torch.eye(12)[[9, 8, 6, 5]][None] * 30
    logits[..., [0, 11]] = 31
    percept = Prediction(torch.zeros(1, 1), values=logits)
    _, chunk, logprob = head.sample(percept, None)
    assert chunk.tolist() == [[[-0.75, -0.25, 0.75, 0.75]]] and logprob.abs().max() < 1e-6
    loss = head.imitate(percept, torch.tensor([[[-3.0, -0.5, 0.99, 1.0]]]), None)
    assert loss.item() == pytest.approx(np.log(1 + 2 * np.e), abs=1e-5)


@pytest.mark.parametrize("opening", [-1, 1])
def test_the_gripper_is_converted_both_ways(opening):
    robots = Gripper(opening).to_robot(torch.tensor([[0.2, 0.9], [0.7, 0.3]]))
    np.testing.assert_allclose(robots, [[0.2, opening], [0.7, -opening]], atol=1e-7)
    assert Gripper(opening).to_model(robots)[:, 1].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("recipe", "size", "opening"),
    [
        ("libero-grpo-oft", 7, -1),
        ("metaworld-grpo-oft", 4, 0),
        *((f"maniskill-{a}-{m}", 7, 1) for a in ("ppo", "grpo") for m in ("oft", "openvla")),
    ],
)
def test_a_shipped_recipe_takes_a_published_checkpoint(recipe, size, opening):
    known = dict.fromkeys(("libero_spatial_no_noops", "bridge_orig", "meta_world_strict"))
    folder = prismatic(known={name: statistics() for name in known})
    job = Job(read_recipe(recipe, {"policy.model": str(folder)}), blank=True)
    family, config = job.task.network, job.recipe.policy
    assert family is (OpenVlaOft if recipe.endswith("oft") else OpenVla)
    robot = replace(LIBERO, action_size=size, action_low=[-1.0] * size)
    assert len(family.published(config, robot).action_scale) == size and config.opening == opening
