"""GR00T N1.5 and N1.6, Dexbotic and DreamZero against their own code, which is on PYTHONPATH."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from families import checks, dexbotic_upstream, dreamzero_upstream, groot_upstream
from support import embodied

import etude
from etude.core import registry
from etude.core.embodiment import pack_texts, single_observation
from etude.core.errors import InputError
from etude.core.tree import tree_map
from etude.policies import checkpoints
from etude.policies.embodied import building
from etude.policies.embodied.export import export
from etude.policies.embodied.families.base import recognise
from etude.policies.embodied.network import Origin

pytestmark = pytest.mark.families
CASES = {
    "n15": groot_upstream.N15,
    "n16": groot_upstream.N16,
    "pi0": dexbotic_upstream.Pi0,
    "dm0": dexbotic_upstream.DM0,
    "dreamzero": dreamzero_upstream.DreamZero,
    "wan22": dreamzero_upstream.Wan22,
}
also_on_wan22 = pytest.mark.parametrize("case", CASES, indirect=True)


@pytest.fixture(scope="module", params=list(CASES)[:-1])
def case(request, tmp_path_factory):
    made, root = CASES[request.param](), tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch, groot_upstream.Exact():
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        patch.setenv("HF_MODULES_CACHE", str(tmp_path_factory.getbasetemp() / "modules"))
        made.prepare(patch)
        torch.manual_seed(0)
        made.write(root / "checkpoint")
        made.folder = root / "checkpoint"
        yield made


def opened(case, folder=None, body=None, **keys):
    folder, body = folder or case.folder, body or case.body
    family = registry.find("model", case.name, "policy.name")
    config = family.Config(**recognise(folder) | {"model": str(folder)} | keys)
    return building.build(family, config, body, family.published(config, body), Origin())


def observations(body):
    """Their prompts differ in length, and some of the states lie beyond the statistics."""
    random = np.random.default_rng(0)
    images = {
        k: random.integers(256, size=(2, *x, 3), dtype=np.uint8) for k, x in body.cameras.items()
    }
    state = random.normal(size=(2, body.state_size)).astype(np.float32)
    texts = pack_texts(["Put the bowl on a plate.", "go left"])
    return {"images": images, "state": state, "instruction": texts}


def tensors(body):
    return tree_map(torch.from_numpy, observations(body))


def assert_acts_as_upstream(case, policy, folder, new=False):
    """Upstream gets each observation alone, and Etude gets them as one batch."""
    obs, act, theirs = observations(policy.embodiment), case.policy(folder, new), []
    for row in range(2):
        torch.manual_seed(row)
        theirs.append(act(single_observation(obs, row))[: policy.chunk])
    if case.name == "dreamzero":  # it has one noise, and so has Etude's adapter
        mine = policy.act(tensors(policy.embodiment), None, None)[0]["chunk"]
    else:
        shape, generator = policy.network.head.padded, torch.Generator()
        noise = torch.stack(
            [torch.randn(shape, generator=generator.manual_seed(i)) for i in (0, 1)]
        )
        mine = policy.network.head.decode(policy._percept(tensors(policy.embodiment)), noise)
        mine = mine * policy.action_scale + policy.action_shift
    np.testing.assert_allclose(mine.detach(), np.stack(theirs), atol=1e-4)
    assert np.abs(theirs[0] - theirs[1]).max() > 100 * 1e-4  # or the observations went unseen


@also_on_wan22
def test_it_acts_as_upstream_does(case):
    with torch.no_grad():
        assert_acts_as_upstream(case, opened(case, **case.own), case.folder)


@also_on_wan22
def test_the_ratio_starts_at_one_and_rl_favours_the_advantaged(case):
    policy = opened(case, **case.own).train()
    checks.ratio_starts_at_one(policy, tensors(case.body))
    checks.rl_favours_the_advantaged(policy, tensors(case.body))


def test_fine_tuning_overfits_one_batch(case):
    policy = opened(case, **case.own)
    checks.overfits_one_batch(policy, policy.digest(tensors(case.body)))


def test_what_is_taught_is_what_would_be_executed(case):
    robot, state = opened(case, **case.own).network.robot, observations(case.body)["state"] / 10
    actions = np.random.default_rng(0).uniform(-0.2, 0.2, (2, robot.horizon, 3)).astype(np.float32)
    taught = robot.encode(actions, state)
    assert np.abs(taught[..., :3] - actions).max() > 0.05
    np.testing.assert_allclose(robot.decode(taught, state)[..., :3], actions, atol=1e-5)


def test_upstream_loads_an_export_with_merged_adapters(case):
    policy = opened(case, **case.own, lora=2, lora_alpha=4)
    before = policy.predict(single_observation(observations(case.body), 0))
    for name, weight in policy.named_parameters():
        if "lora_B" in name and "attn.out_proj" not in name:  # DM0 never calls that layer
            torch.nn.init.normal_(weight, std=0.05)
    assert (
        np.abs(policy.predict(single_observation(observations(case.body), 0)) - before).max() > 1e-3
    )
    (folder := Path("out").absolute()).mkdir()
    export(policy, "hf", folder)
    assert recognise(folder)["robot"] == case.own["robot"]
    with torch.no_grad():
        assert_acts_as_upstream(case, policy, folder)


@pytest.mark.parametrize("fault", ["lacks", "has no place for"])
def test_a_missing_or_an_extra_tensor_is_refused_by_name(case, fault):
    folder = Path(shutil.copytree(case.folder, "changed"))
    weights, name = checkpoints.read_model(folder), "stray.weight"
    if fault == "lacks":
        del weights[name := next(n for n in weights if "action_de" in n or "action_out" in n)]
    else:
        weights[name] = torch.zeros(1)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    checkpoints.write_tensors(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match=f"{fault} {name}"):
        opened(case, folder, **case.own)


def test_what_does_not_fit_the_robot_is_refused(case):
    with pytest.raises(InputError, match=r"policy\.chunk is 7"):
        opened(case, **case.own, chunk=7)
    with pytest.raises(InputError, match="robot=other is not in the checkpoint"):
        opened(case, **case.own | {"robot": "other"})
    if case.name != "dexbotic":
        with pytest.raises(InputError, match=r"env\.cameras\.OLD=NEW"):
            opened(case, body=groot_upstream.body("top"), **case.own)
    if case.name.startswith("groot"):
        with pytest.raises(InputError, match=r"policy\.prompt_tokens=4"):
            opened(case, **case.own, prompt_tokens=4).act(tensors(case.body), None, None)


def test_a_new_robot_is_fine_tuned_improved_reopened_and_exported(case):
    start = str(Path(shutil.copytree(case.folder, "start")).absolute())
    embodied.collect({"collect.episodes": 4})
    small = {"train.iterations": 1, "eval.episodes": 2, "env.num_envs": 2}
    small |= {"algorithm.minibatch_size": 4}
    sft = {"policy.model": start, "data.path": "data", "algorithm.examples": 4, "out": "sft"}
    embodied.train(
        "sft", small | sft | {"backend.activation_checkpointing": case.name != "dexbotic"}
    )
    shutil.rmtree(start)
    ppo = {"policy.model": "sft", "policy.lora": 2, "policy.freeze": ["backbone"], "out": "ppo"}
    embodied.train("vla-ppo", small | ppo | {"algorithm.lr": 1e-3, "eval.episodes": 0})
    policy = etude.load("ppo")
    assert policy.caches
    assert any(x.any() for name, x in policy.named_parameters() if "lora_B" in name)
    assert policy.normalization.action_scale != [1, 1]
    etude.export("ppo", "hf", "out")
    with torch.no_grad():
        assert_acts_as_upstream(case, policy, Path("out").absolute(), new=True)
    obs = single_observation(observations(policy.embodiment), 0)
    again = opened(case, Path("out"), policy.embodiment)
    np.testing.assert_allclose(again.predict(obs), policy.predict(obs), atol=1e-4)
    grpo = {f"policy.{key}": value for key, value in case.exported.items()}
    grpo |= {"policy.model": "out", "algorithm.prompts": 1, "algorithm.group_size": 2}
    mixed = {"out": "grpo", "eval.episodes": 0, "backend.precision": "bf16"}
    assert embodied.train("vla-grpo", small | grpo | mixed).finished
    scores = etude.evaluate("out", embodied.POINT | {"eval.episodes": 2, "eval.video": False})
    assert scores["episodes"] == 2
    with pytest.raises(InputError, match=r"trained with policy\.robot=None"):
        embodied.train("vla-grpo", small | grpo | {"policy.model": "sft", "out": "refused"})
