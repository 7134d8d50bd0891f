import gymnasium as gym
import numpy as np
import pytest
import torch
from support.runs import QUICK, assert_same_run, backend_for, stop_after, train, vector

import etude
from etude.algorithms.recurrent_ppo import RecurrentPPO
from etude.core.devices import Runtime
from etude.envs.recall import Recall
from etude.policies.recurrent import Lstm, RecurrentPolicy
from etude.sources.rollout import RolloutSource

RECURRENT = {"env.id": "recall", "algorithm.name": "recurrent-ppo", "algorithm.sequence_length": 8}


def collected(env=Recall):
    torch.manual_seed(0)
    spaces = Recall.observation_space, Recall.action_space
    policy = RecurrentPolicy(Lstm(*spaces, Lstm.Config(memory=8)), *spaces, normalize=False)
    torch.nn.init.normal_(policy.network.actor[-1].weight)
    source = RolloutSource(vector(env, 3), policy, Runtime(), 32, seed=0)
    source.collect(0)
    config = RecurrentPPO.Config(rollout_steps=32, normalize_reward=False)
    return source.collect(0), policy, backend_for(RecurrentPPO(config), policy)


def test_sequences_reproduce_the_rollout_across_resets_from_their_first_state_alone():
    batch, policy, backend = collected()
    prepared = backend.prepare(batch, 0.0)
    obs, began = (
        prepared["obs"],
        batch["terminated"].roll(1) & (batch["env"].diff(prepend=batch["env"][:1] - 1) == 0),
    )
    assert began.sum() > 5 and not batch["state"][began].any() and batch["state"][::32].any()
    obs["state"] = obs["state"].clone()
    obs["state"][:, 1:][~obs["restart"][:, 1:]] = torch.nan
    outputs = policy.evaluate(obs, prepared["action"])
    torch.testing.assert_close(outputs["logprob"], batch["logprob"].view(6, 16))
    torch.testing.assert_close(outputs["value"], prepared["value"])


def test_a_gradient_reaches_back_to_the_start_of_its_episode_and_no_further():
    batch, policy, backend = collected()
    obs = backend.prepare(batch, 0.0)["obs"]
    seen = obs["seen"].requires_grad_()
    policy.evaluate(obs, batch["action"].view(6, 16))["value"][:, -1].sum().backward()
    episode = batch["episode"].view(6, 16)
    assert torch.equal(seen.grad.any(2), episode == episode[:, -1:])


def test_a_time_limit_is_valued_with_the_memory_that_reached_it():
    batch, policy, backend = collected(lambda: gym.wrappers.TimeLimit(Recall(), 4))
    prepared = backend.prepare(batch, 0.0)
    state = policy.initial_states(1)
    for obs in [*batch["obs"][:4], batch["final"]["obs"][0]]:
        outputs, state = policy.network.evaluate(obs[None], batch["action"][:1], state)
    wanted = batch["reward"][3] + 0.99 * outputs["value"][0]
    assert batch["truncated"][3] and prepared["return"][0, 3].item() == pytest.approx(
        wanted.item(), abs=1e-6
    )


@pytest.mark.parametrize(
    "more", [{}, {"rollout.pipeline_stages": 2, "backend.name": "fsdp"}], ids=str
)
def test_a_run_resumes_with_its_memories(more):
    train(RECURRENT | more | {"out": "whole", "train.iterations": 3})
    train(RECURRENT | more | {"train.iterations": 3}, callbacks=stop_after(1))
    train(RECURRENT | more | {"train.iterations": 3})
    assert_same_run("run", "whole")


def test_it_learns_to_recall_and_predict_remembers():
    assert all(f.status != "problem" for f in etude.check("ppo-recall"))
    keys = {"env.kwargs": {"shortest": 2, "longest": 3}, "train.steps": 8000, "out": "run"}
    assert etude.train("ppo-recall", keys | {"eval.video": False}).summary["eval"]["success"] > 0.95
    policy, env = etude.load("run"), Recall(2, 3)
    for seed in range(10):
        (obs, _), done = env.reset(seed=seed), False
        policy.reset()
        while not done:
            obs, reward, done, _, _ = env.step(policy.predict(obs))
        assert reward == 1
    with pytest.raises(etude.InputError, match="reset"):
        policy.predict(np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy.name": "lstm"}, "algorithm.name=recurrent-ppo"),
        (RECURRENT | {"policy.name": "mlp"}, "has no memory"),
        (RECURRENT | {"algorithm.sequence_length": 5}, "whole number of sequences"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(etude.InputError, match=message):
        etude.train("ppo", QUICK | changes)
