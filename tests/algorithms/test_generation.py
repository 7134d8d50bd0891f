"""The maths of RL for images, on a policy whose velocity is known."""

import math

import pytest
import torch
from support.runs import backend_for, gradient
from torch import nn
from torch.distributions import Normal, kl_divergence

from etude.algorithms.flow_grpo import FlowGRPO
from etude.algorithms.nft import NFT
from etude.core.batch import Shared
from etude.core.interfaces import Policy
from etude.core.rng import Rng
from etude.policies.denoising import Steps, sde_deviation
from etude.policies.diffusion.trail import Trail

TIMES = torch.tensor([1.0, 0.9, 0.7, 0.4, 0.0])


def keys(count):
    return Rng(torch.arange(count) * 0x9E3779B97F4A7)


def steps_of(times, rows, level=0.7):
    t, rate = times[:-1].expand(rows, -1), (1 / -times.diff()).expand(rows, -1)
    return Steps(t, rate, sde_deviation(t, rate, level, 1 - float(times[1]))[..., None])


def test_steps_on_an_uneven_grid_are_those_of_the_papers_equation():
    def field(x, t):
        return x.sin() + t[..., None]

    steps = steps_of(TIMES, 5)
    chain, logprobs = steps.sample(field, torch.randn(5, 1, 3), keys(5))
    for k, (t, following) in enumerate(zip(TIMES.tolist(), TIMES[1:].tolist(), strict=False)):
        x, dt = chain[:, k], following - t
        sigma = 0.7 * math.sqrt(t / (1 - (0.9 if t == 1 else t)))
        mean = x * (1 + sigma**2 / (2 * t) * dt)
        mean += (x.sin() + t) * (1 + sigma**2 * (1 - t) / (2 * t)) * dt
        expected = Normal(mean, sigma * math.sqrt(-dt)).log_prob(chain[:, k + 1])
        torch.testing.assert_close(logprobs[k][:, 0], expected, atol=1e-4, rtol=1e-4)
    again = steps.score(chain[:, 1:], steps.mean(chain[:, :-1], field(chain[:, :-1], steps.times)))
    torch.testing.assert_close(again[0], torch.cat(logprobs, 1))


def test_the_sde_on_a_shifted_grid_keeps_the_distribution_of_the_data():
    """For data that is N(2, 0.5²), the best velocity is known."""

    def field(x, t):
        t = t[..., None]
        return (t - (1 - t) * 0.25) / ((1 - t) ** 2 * 0.25 + t**2) * (x - (1 - t) * 2) - 2

    even, rng = torch.linspace(1, 0, 151), keys(4000)
    steps = steps_of(3 * even / (1 + 2 * even), 4000)
    found = steps.sample(field, rng.normal(1, 1), rng)[0][:, -1]
    assert [found.mean().item(), found.std().item()] == pytest.approx([2, 0.5], abs=0.03)


class Constant(Policy):
    """Its velocity is its one parameter, everywhere."""

    def __init__(self):
        super().__init__()
        self.velocity = nn.Parameter(torch.tensor([0.3, -0.2]))

    def evaluate(self, obs, action):
        velocity = self.velocity.expand_as(obs["latents"])
        if "deviation" not in obs:
            return {"velocity": velocity}
        steps = Steps(obs["time"], obs["rate"], obs["deviation"][..., None])
        mean = steps.mean(obs["latents"], velocity)
        return {"mean": mean, "logprob": steps.score(action, mean)[0].mean(2)}

    predict = blocks = None


def batch_of(rewards, steps, obs, **entries):
    rows = len(rewards)
    return entries | {
        "obs": obs | {"prompts": Shared(), "prompt": torch.arange(rows) // 2},
        "reward": torch.tensor(rewards),
        "group": torch.arange(rows) // 2,
        "failed": torch.zeros(rows, dtype=torch.bool),
        "weight": torch.ones(rows, steps),
    }


def chains(policy):
    steps = steps_of(TIMES, 4)
    with torch.no_grad():
        chain, logprobs = steps.sample(
            lambda x, t: policy.velocity.expand_as(x), keys(4).normal(1, 2).flip(0), keys(4)
        )
    obs = {"time": steps.times, "rate": steps.rates, "deviation": steps.deviations[..., 0]}
    entries = {"action": chain[:, 1:], "logprob": torch.cat(logprobs, 1).mean(2)}
    return batch_of([1.0, 0.0, 5.0, 8.0], 4, obs | {"latents": chain[:, :-1]}, **entries)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"spread": "group"}, [0.7071, -0.7071, -0.7071, 0.7071]),
        ({}, [x / 10.25**0.5 for x in (0.5, -0.5, -1.5, 1.5)]),
        ({"advantage_clip": 0.2}, [0.1562, -0.1562, -0.2, 0.2]),
    ],
)
def test_flow_grpo_starts_as_the_policy_gradient_of_every_step(config, expected):
    policy = Constant()
    batch, algorithm = chains(policy), FlowGRPO(FlowGRPO.Config(**config))
    found = gradient(backend_for(algorithm, policy, micro_batch_size=3), batch)[1]["velocity"]
    logprob = policy.evaluate(batch["obs"], batch["action"])["logprob"]
    wanted = torch.autograd.grad(
        -(torch.tensor(expected)[:, None] * logprob).mean(), policy.velocity
    )
    torch.testing.assert_close(found, wanted[0], atol=1e-5, rtol=1e-3)


def test_flow_grpo_pays_the_kl_between_normals_and_gains_nothing_beyond_the_clip():
    policy = Constant()
    batch, start = chains(policy), Constant()
    backend = backend_for(FlowGRPO(FlowGRPO.Config(kl_coef=2.0, spread="group")), policy)
    policy.velocity.data += 0.5
    now, then = (each.evaluate(batch["obs"], batch["action"]) for each in (policy, start))
    deviation = batch["obs"]["deviation"][..., None]
    kl = kl_divergence(Normal(now["mean"], deviation), Normal(then["mean"], deviation)).mean()
    ratio = (now["logprob"] - batch["logprob"]).exp()
    advantage = torch.tensor([1, -1, -1, 1])[:, None] / math.sqrt(2)
    gain = advantage * torch.where(advantage > 0, ratio.clamp(max=1.0001), ratio.clamp(min=0.9999))
    torch.testing.assert_close(gradient(backend, batch)[0], (2 * kl - gain.mean()).detach())


def test_a_minibatch_counts_samples_and_takes_all_their_steps():
    policy = Constant()
    backend = backend_for(FlowGRPO(FlowGRPO.Config(minibatch_size=2)), policy)
    backend.learn(chains(policy), progress=0.0, lr=1e-3)
    assert backend.steps["policy"].optimiser.steps == 2


@pytest.mark.parametrize("beta", [1.0, 0.1])
def test_nft_on_a_case_worked_by_hand(beta):
    """At t = 0.5 the sampler misses the clean points by ±(1, 3), and the policy adds (-1, 1)."""
    policy = Constant()
    policy.velocity.data = torch.tensor([2.0, -2.0])
    obs = {"latents": torch.tensor([[[1.0, 3.0]], [[-1.0, -3.0]]]), "time": torch.full((2, 1), 0.5)}
    zeros = torch.zeros(2, 1, 2)
    batch = batch_of([1.0, 0.0], 1, obs, action=zeros, velocity=zeros)
    backend = backend_for(NFT(NFT.Config(beta=beta, advantage_clip=2.0)), policy)
    near = ((1 - beta) ** 2 + (3 + beta) ** 2) / 4  # over the sum of the two misses, which is 4
    far = ((1 + beta) ** 2 + (3 - beta) ** 2) / 4
    # Advantages of ±1 make the samples 0.75 and 0.25 good.
    expected = (0.75 * near + 0.25 * far) * 2 / beta
    assert gradient(backend, batch)[0].item() == pytest.approx(expected, 1e-3)

    policy.velocity.data.zero_()  # the gradient is then 2 clip (2r - 1) (-t miss) / (n mean|miss|)
    found = gradient(backend, batch)[1]["velocity"]
    torch.testing.assert_close(found, torch.tensor([-0.25, -0.75]), atol=1e-3, rtol=0)


def test_the_sampling_weights_trail_by_the_papers_schedule():
    policy = nn.Linear(1, 1, bias=False)
    policy.weight.data.zero_()
    trail, seen = Trail(policy, most=0.5, ramp=0.2), []
    for value in (1.0, 2.0, 3.0):
        policy.weight.data.fill_(value)
        trail.follow(policy)
        with trail.in_place_of(policy):
            seen.append(policy.weight.item())
    assert seen == pytest.approx([0.8, 1.52, 2.26]) and policy.weight.item() == 3
