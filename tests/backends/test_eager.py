import copy

import pytest
import torch
from support.runs import assert_same_run, metrics, rollouts, stop_after, train, vector

import etude
from etude.backends.config import BackendConfig
from etude.backends.eager import EagerBackend
from etude.core.devices import Runtime
from etude.core.interfaces import EagerAlgorithm


class Reinforce(EagerAlgorithm):
    Config = etude.RolloutConfig

    def optimizers(self, models):
        return {"policy": torch.optim.Adam(models["policy"].parameters())}

    def prepare(self, batch, ctx):
        return batch | {"gain": 1 - 10 * batch["terminated"].float()}

    def update(self, batch, ctx):
        optimiser = ctx.optimizers["policy"]
        optimiser.param_groups[0]["lr"] = float(batch["lr"])
        for _ in range(2):
            logprob = ctx.models["policy"].evaluate(batch["obs"], batch["action"])["logprob"]
            loss = -(logprob * batch["gain"]).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return {"loss": loss, "rate": optimiser.param_groups[0]["lr"]}


class Averaging(Reinforce):
    """Each of its two steps adds 1 to every weight."""

    def models(self, policy):
        average = etude.Model(copy.deepcopy(policy), "averaged", rate=0.5)
        return {"policy": etude.Model(policy), "average": average}

    def optimizers(self, models):
        return {"policy": torch.optim.SGD(models["policy"].parameters(), 1.0)}

    def update(self, batch, ctx):
        for parameter in ctx.models["policy"].parameters():
            parameter.grad = -torch.ones_like(parameter)
        for _ in range(2):
            ctx.optimizers["policy"].step()


def backend_of(algorithm_class):
    source, policy = rollouts(vector(id="CartPole-v1"), length=5)
    algorithm = algorithm_class(algorithm_class.Config())
    return EagerBackend(BackendConfig(), algorithm, policy, Runtime(), 0), source


def test_it_gets_the_scheduled_rate_and_its_metrics_are_logged():
    settings = {"algorithm.lr": 0.01, "algorithm.lr_schedule": "linear", "train.iterations": 2}
    train(settings, algorithm=Reinforce)
    assert [line["rate"] for line in metrics()] == [0.01, 0.005]
    assert all("loss" in line for line in metrics())
    assert etude.load("run").encoder.parts[0].count == 2 * 4 * 16


def test_a_resumed_run_has_the_optimisers_state():
    train({"out": "whole"}, algorithm=Reinforce)
    train(algorithm=Reinforce, callbacks=stop_after(3))
    train(algorithm=Reinforce)
    assert_same_run("whole", "run")


def test_an_average_moves_after_each_of_its_steps():
    backend, source = backend_of(Averaging)
    backend.learn(source.collect(0), progress=0, lr=0)
    bias = {name: model.network.critic[-1].bias.item() for name, model in backend.models.items()}
    assert bias == {"policy": 2, "average": 1.25}  # halfway from 0 to 1, then halfway to 2


def test_an_average_that_would_never_move_is_refused():
    class Undeclared(Averaging):
        def optimizers(self, models):
            return {}

    with pytest.raises(etude.InputError, match="'average' follows 'policy', which no optimiser"):
        backend_of(Undeclared)


def test_weights_that_are_not_finite_stop_the_run():
    class Broken(Reinforce):
        def prepare(self, batch, ctx):
            return batch | {"gain": torch.tensor(torch.nan)}

    with pytest.raises(etude.NonFiniteError, match=r"actor.*after the update of batch 1"):
        train(algorithm=Broken)


def test_a_backend_for_several_ranks_is_refused():
    with pytest.raises(etude.InputError, match=r"own optimiser steps.*backend.name=single"):
        train({"backend.name": "ddp"}, algorithm=Reinforce)
