"""DSRL and RLT, on a policy that stays as it is."""

import contextlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.embodied import POINT, QUIET, Point, train
from support.runs import assert_same_run, stop_after
from support.vla_models import save_tiny_pi0

import etude
from etude.algorithms.off_policy import noise
from etude.core.recipe import read_recipe
from etude.core.tree import tree_map
from etude.policies.embodied.network import Percept
from etude.policies.embodied.rl_token import RlToken
from etude.run.job import Job
from etude.run.learner import Learner
from etude.sources.embodied.steering import chunk_stretches

SMALL = POINT | QUIET | {"steering.hidden": [16], "steering.token_width": 8}
REPLAY = {
    "algorithm.rollout_steps": 8,
    "algorithm.cycle_steps": 4,
    "algorithm.start_steps": 30,
    "algorithm.minibatch_size": 16,
    "algorithm.critic_hidden": [16],
    "algorithm.buffer_size": 999,
}


@pytest.fixture(scope="module")
def base(demos, tmp_path_factory):
    out = str(tmp_path_factory.mktemp("base") / "run")
    train("sft", {"data.path": demos, "out": out})
    return out


@pytest.fixture(scope="module")
def token(base, demos, tmp_path_factory):
    keys = {"algorithm.name": "rl-token", "policy.model": base, "data.path": demos}
    return str(etude.train("sft", SMALL | keys | {"out": tmp_path_factory.mktemp("token")}).out)


@pytest.fixture
def keys(base, token):
    refining = {"algorithm.name": "rlt", "policy.model": token, "algorithm.base_updates": 15}
    return {"dsrl": SMALL | REPLAY | {"policy.model": base}, "rlt": SMALL | REPLAY | refining}


@contextlib.contextmanager
def learner_of(keys):
    job = Job(read_recipe("dsrl", keys))
    with job.running(), contextlib.ExitStack() as cleanup:
        yield Learner(job, cleanup)


def assert_keeps(run, earlier):
    before, after = (load_file(f"{each}/model/model.safetensors") for each in (earlier, run))
    assert len(after) > len(before)
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dsrl", "rlt"])
def test_a_run_resumes_exactly_and_leaves_the_base_as_it_was(name, keys, base):
    assert [f for f in etude.check("dsrl", keys[name]) if f.status == "problem"] == []
    whole = etude.train("dsrl", keys[name] | {"out": "whole"})
    etude.train("dsrl", keys[name], callbacks=stop_after(2))
    etude.train("dsrl", keys[name])
    assert_same_run("run", "whole")
    assert_keeps("run", base)
    assert_keeps("run", keys[name]["policy.model"])
    for model in ("run", "run/checkpoints/00000003"):
        assert etude.evaluate(model, trust=True) == whole.summary["eval"]
    obs = Point().reset(seed=0, options={"task": "left"})[0]
    assert not np.allclose(etude.load("run").predict(obs), etude.load(base).predict(obs))
    with pytest.raises(etude.InputError, match="steers"):
        train("vla-ppo", {"policy.model": "run", "out": "other"})


def test_what_another_algorithm_added_is_not_dropped(keys, token):
    with pytest.raises(etude.InputError, match="which dsrl would drop"):
        etude.train("dsrl", keys["dsrl"] | {"policy.model": token})


def test_dsrl_keeps_the_noise_and_the_chunk_follows_from_it_alone(keys):
    with learner_of(keys["dsrl"]) as learner:
        batch, policy = learner.source.inner.collect(0), learner.job.policy
    assert batch["action"].shape[1:] == (1, 2) and batch["action"].abs().max() <= 1.5
    percept = Percept(batch["obs"]["summary"])
    assert list(batch["obs"]) == list(policy.actor.observation_space)
    chunk = policy.network.head.decode(percept, batch["action"])
    executed = (chunk * policy.action_scale + policy.action_shift).clamp(-1, 1)
    torch.testing.assert_close(executed, batch["executed"])
    from_zero = policy.network.head.decode(percept, 0 * batch["action"])
    torch.testing.assert_close(from_zero, policy.network.head.sample(percept, None)[1])


def test_a_chunk_is_one_step_with_its_rewards_discounted_inside():
    batch = {name: torch.zeros(2) for name in ("obs", "action", "terminated", "episode")}
    batch |= {"rewards": torch.tensor([[1.0, 2, 4], [8, 8, 99]]), "length": torch.tensor([3, 2])}
    batch |= {"mask": batch["rewards"] < 50, "last": torch.tensor([False, True])}
    steps, _, final, _ = chunk_stretches(batch | {"final_obs": torch.tensor([0.0, 7])}, 0.5)
    assert (steps["reward"].tolist(), steps["length"].tolist(), final) == ([3, 12], [3, 2], [7])


def test_rlt_targets_and_its_hold_on_the_reference(keys):
    changes = {"algorithm.critic_hidden": [], "algorithm.reference_coef": 3.0}
    with learner_of(keys["rlt"] | changes | {"algorithm.reference_dropout": 1.0}) as learner:
        learner.source.collect(0)
        batch, rlt, models = learner.source.collect(0), learner.algorithm, learner.backend.models
    seen, later, actor = batch["obs"], batch["next_obs"], models["policy"].actor

    def by_hand(critics, obs, action):
        inputs = torch.cat([obs["state"], obs["token"], action.flatten(1)], 1)
        return (inputs @ critics.layers[0].weight + critics.layers[0].bias)[..., 0]

    action = actor.act(later, None, noise(batch, 1))[0]["action"]
    target = batch["reward"] + batch["discount"] * by_hand(models["targets"], later, action).amin(0)
    torch.testing.assert_close(rlt.estimate(models, batch)["target"], target)
    assert set(batch["discount"].tolist()) <= {0, *(np.float32(0.99**n) for n in (1, 2, 3))}
    blind = actor.act(seen | {"reference": 0 * seen["reference"]}, None, None)[0]["action"]
    distance = (blind.flatten(1) - seen["reference"]).square().mean(1)
    loss = 3 * distance - by_hand(models["critics"], seen, blind)[0]
    torch.testing.assert_close(rlt.actor_loss(rlt.propose(models, batch), batch)["loss"], loss)


def test_the_decoder_sees_the_token_and_only_earlier_embeddings():
    torch.manual_seed(0)
    runs = [torch.randn(2, 1, 5), torch.randn(2, 3, 4)]
    module, token = RlToken(runs, 8, 2), torch.randn(2, 8)
    changed = [runs[0], runs[1] + torch.tensor([0.0, 1, 1])[:, None]]
    same = tree_map(torch.isclose, *(tuple(module.rebuilt(token, x)) for x in (runs, changed)))
    assert same[0].all() and same[1].all(2).tolist() == [[True, True, False]] * 2
    assert not torch.allclose(module.rebuilt(token, runs)[0], module.rebuilt(-token, runs)[0])


def test_rlt_is_one_recipe_and_starts_as_its_base(base, demos):
    keys = SMALL | {f"stages.rl.{key}": value for key, value in REPLAY.items()}
    stages = etude.train("rlt", keys | {"policy.model": base, "data.path": demos}).summary["stages"]
    assert stages["rl"]["eval_before"] == etude.evaluate(base, trust=True)
    assert_keeps("run", base)


@pytest.mark.extras
def test_pi0_can_be_steered(demos):
    keys = {"policy.model": str(save_tiny_pi0("pi0")), "policy.chunk": 3, "policy.flow_steps": 2}
    train("sft", keys | {"data.path": demos, "out": "base", "train.iterations": 1})
    keys = SMALL | {"policy.model": "base", "train.iterations": 1, "eval.episodes": 0}
    etude.train("dsrl", keys | REPLAY)
    assert_keeps("run", "base")
    keys |= {f"stages.rl.{key}": value for key, value in REPLAY.items()}
    etude.train("rlt", keys | {"data.path": demos, "out": "refined"})
    assert_keeps("refined", "base")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy.model": None}, "improves a trained policy"),
        ({"algorithm.name": "rlt"}, "has no RL token"),
        ({"policy.lora": 2}, "frozen"),
        ({"backend.name": "fsdp"}, "ddp"),
        ({"env.id": None}, "needs an environment"),
        ({"reward.model": "somewhere"}, "is not asked"),
    ],
)
def test_refusals(changes, message, keys):
    with pytest.raises(etude.InputError, match=message):
        etude.train("dsrl", keys["dsrl"] | changes)
