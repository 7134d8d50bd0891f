import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.envs import ODD_OBSERVATIONS, Spaces
from support.networks import Plain
from support.runs import assert_same_run, backend_for, rollouts, snapshot, stop_after, train, vector

from etude.algorithms.ppo import PPO
from etude.core.store import weights

pytestmark = pytest.mark.extras  # the C++ compiler takes minutes over them


def learn_both_ways(make_algorithm, source, policy, between=lambda algorithm: None, **config):
    """Learn from the same batches, eagerly and compiled, and require the same results."""
    eager = backend_for(make_algorithm(), policy, **config)
    compiled = backend_for(make_algorithm(), copy.deepcopy(policy), compiled=True, **config)
    start = snapshot(policy)
    for version, lr in enumerate((3e-3, 1e-3, 2e-3)):
        batch = source.collect(version)
        for backend in (eager, compiled):
            backend.learn(copy.deepcopy(batch), progress=version / 3, lr=lr)
            between(backend.algorithm)
        assert compiled.metrics() == pytest.approx(eager.metrics(), rel=2e-3, abs=1e-5)
    states = [backend.state_dict() | {"fell_back": []} for backend in (compiled, eager)]
    torch.testing.assert_close(*states, rtol=2e-3, atol=5e-5)
    assert not all(map(torch.equal, weights(policy.network).values(), start.values()))
    return not compiled.steps["policy"].fell_back


def test_the_update_with_a_smaller_last_minibatch():
    config = PPO.Config(epochs=2, minibatch_size=32, entropy_coef=0.01, weight_decay=0.1)
    assert learn_both_ways(lambda: PPO(config), *rollouts(vector(id="Pendulum-v1"), length=20))


class WithBatchNorm(Plain):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.body.insert(0, torch.nn.BatchNorm1d(4))


class Changing(PPO):
    """Reads everything that may change in a run, and trains in training mode."""

    def __init__(self, config):
        super().__init__(config)
        self.state |= {"coef": torch.tensor(0.1), "calls": torch.tensor(0.0)}

    def updates(self):
        return {"policy": dataclasses.replace(super().updates()["policy"], train_mode=True)}

    def prepare(self, batch, ctx):
        self.state["coef"] = self.state["coef"] * 3
        return super().prepare(batch, ctx)

    def loss(self, outputs, minibatch):
        self.state["calls"] = self.state["calls"] + 1
        terms = super().loss(outputs, minibatch)
        bonus = (self.state["coef"] + minibatch["progress"]) * outputs["entropy"]
        return terms | {"loss": terms["loss"] - bonus, "calls": self.state["calls"] + 0}


def test_a_users_policy_and_loss_with_changing_values_and_batch_norm():
    source, policy = rollouts(vector(id="CartPole-v1"), length=16, network=WithBatchNorm)
    assert learn_both_ways(
        lambda: Changing(PPO.Config(epochs=2, minibatch_size=16)), source, policy
    )
    assert policy.network.body[0].num_batches_tracked == 24  # 12 steps, two passes in each


class Branching(PPO):
    def loss(self, outputs, minibatch):
        terms = super().loss(outputs, minibatch)
        return terms if terms["loss"].mean() > 0 else terms | {"loss": 2 * terms["loss"]}


class Annealed(PPO):
    coef = 1.0  # the instance gets one of its own only after the first batch

    def loss(self, outputs, minibatch):
        return super().loss(outputs, minibatch)["loss"] * self.coef


class InState(PPO):
    def prepare(self, batch, ctx):
        self.state["coef"] = 1 - float(batch["progress"])
        return super().prepare(batch, ctx)

    def loss(self, outputs, minibatch):
        return super().loss(outputs, minibatch)["loss"] * self.state["coef"]


class NumpyNoise(PPO):
    def loss(self, outputs, minibatch):
        return super().loss(outputs, minibatch)["loss"] + 0 * np.random.rand()


@pytest.mark.parametrize(
    ("algorithm", "reason"),
    [
        (Branching, "does not trace"),
        (Annealed, "Annealed.coef changes"),
        (InState, "InState.state changes"),
        (NumpyNoise, "NumPy"),
    ],
)
def test_what_a_graph_would_get_wrong_runs_eagerly_with_one_notice(algorithm, reason, capsys):
    def anneal(algorithm):
        if isinstance(algorithm, Annealed):
            algorithm.coef /= 10

    source, policy = rollouts(vector(id="CartPole-v1"), length=8, hidden=[])
    assert not learn_both_ways(lambda: algorithm(PPO.Config(epochs=2)), source, policy, anneal)
    (notice,) = capsys.readouterr().err.splitlines()
    assert "runs uncompiled" in notice and reason in notice


@pytest.mark.parametrize("action_space", [spaces.Box(-2, 2, (2,)), spaces.MultiDiscrete([2, 3])])
def test_compiled_acting_takes_the_same_actions_and_follows_new_weights(action_space):
    batches = []
    for compiled in (False, True):
        envs = vector(lambda: Spaces(copy.deepcopy(ODD_OBSERVATIONS), action_space))
        source, policy = rollouts(envs, length=10, compiled=compiled)
        source.collect(0)
        with torch.no_grad():
            policy.network.actor[-1].weight *= 100
        batches.append(source.collect(1))
        assert not source.acting.fell_back
    torch.testing.assert_close(*batches, rtol=1e-4, atol=1e-4)


def test_a_compiled_run_that_draws_from_the_global_generator_resumes_exactly(capsys):
    train({"train.compile": True, "out": "whole"}, policy=Plain)
    train({"train.compile": True}, policy=Plain, callbacks=stop_after(2))
    train({"train.compile": True}, policy=Plain)
    assert_same_run("run", "whole")
    assert "uncompiled" not in capsys.readouterr().err


def test_a_parameter_that_is_not_contiguous_still_learns():
    source, policy = rollouts(vector(id="CartPole-v1"), length=8, hidden=[])
    layer = policy.network.actor[0]
    layer.weight = torch.nn.Parameter(layer.weight.detach().T.contiguous().T)
    learn_both_ways(lambda: PPO(PPO.Config(epochs=2)), source, policy)


def test_without_a_compiler_it_says_so_and_trains(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert train({"train.compile": True}).summary["iterations"] == 6
    assert capsys.readouterr().err.count("no C++ compiler") == 1
