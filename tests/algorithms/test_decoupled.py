import copy
import math

import pytest
import torch
from support.runs import backend_for, gradient, rollouts, vector

import etude
from etude.algorithms.losses import clipped_policy_loss, corrected, decoupled
from etude.core.recipe import read_recipe
from etude.run.job import Job


def test_the_objective_by_hand():
    """Behaviour 0.2 throughout. The clip is around the proximal probability, not around that."""
    proximal = torch.tensor([0.3, 0.3, 0.1, 0.5, 0.3])
    now = torch.tensor([0.33, 0.6, 0.05, 0.5, 0.33]).log().requires_grad_()
    batch = {
        "logprob": torch.full((5,), math.log(0.2)),
        "advantage": torch.tensor([2.0, 2, -1, 2, 2]),
        "weight": torch.ones(5),
        "staleness": torch.tensor([1, 2, 1, 1, 0]),
    }
    ctx = backend_for(etude.PPO(etude.PPO.Config()), rollouts(vector(id="CartPole-v1"), 1)[1])
    batch = decoupled(batch, proximal.log(), 2.0, ctx)
    terms = clipped_policy_loss({"logprob": now}, batch, etude.PPO.Config())
    loss = corrected(terms, batch)["loss"]
    # Inside the clip; above it; below it; over the cap; and not stale, so any gap is rounding.
    assert loss.tolist() == pytest.approx([-1.5 * 1.1 * 2, -1.5 * 1.2 * 2, 0.5 * 0.8, 0, -1.1 * 2])
    assert torch.autograd.grad(loss.sum(), now)[0].tolist() == pytest.approx([-3.3, 0, 0, 0, -2.2])
    assert ctx.metrics()["over_cap"] == pytest.approx(0.2)
    assert batch["behaviour_logprob"].exp().tolist() == pytest.approx([0.2] * 5)


@pytest.fixture(params=["ppo", "grpo"])
def case(request, grpo):
    settings = grpo if request.param == "grpo" else {"env.id": "CartPole-v1"}
    job = Job(read_recipe(request.param, settings | {"train.compile": False}))
    with job.running():
        batch = job.task.build_source(job.recipe.algorithm).collect(0)

        def gradient_of(changes):
            algorithm = job.algorithm_class(job.recipe.algorithm)
            return gradient(backend_for(algorithm, copy.deepcopy(job.policy)), batch | changes)[1]

        yield batch, gradient_of


def test_it_is_the_plain_objective_if_the_weights_have_not_moved(case):
    batch, gradient_of = case
    stale = gradient_of({"staleness": batch["version"] + 1})
    torch.testing.assert_close(stale, gradient_of({}), rtol=1e-3, atol=1e-6)


def test_a_sample_counts_by_how_much_likelier_it_has_become(case):
    batch, gradient_of = case
    older = {"staleness": batch["version"] + 1, "logprob": batch["logprob"] - math.log(1.5)}
    plain = gradient_of({})
    scaled = {name: x * (1 if "critic" in name else 1.5) for name, x in plain.items()}
    torch.testing.assert_close(gradient_of(older), scaled, rtol=1e-3, atol=1e-6)
