"""Each algorithm's targets and losses, on networks whose outputs are known."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.runs import backend_for, snapshot
from torch import nn
from torch.testing import assert_close

from etude.algorithms.crossq import CrossQ
from etude.algorithms.ddpg import DDPG
from etude.algorithms.dqn import DQN
from etude.algorithms.dsrl import DSRL
from etude.algorithms.iql import IQL
from etude.algorithms.off_policy import noise
from etude.algorithms.rlpd import RLPD
from etude.algorithms.sac import SAC
from etude.algorithms.sac_flow import SACFlow
from etude.algorithms.td3 import TD3
from etude.core import registry, seeds
from etude.core.rng import Rng
from etude.policies.control import ControlPolicy
from etude.policies.critics import Critics
from etude.policies.renorm import BatchRenorm

OBS, BOX = spaces.Box(-9, 9, (1,)), spaces.Box(1, 5, (1,))
T = torch.tensor


def keys(count, base=0):
    return torch.from_numpy(seeds.keys(base, np.arange(count)))


def built(cls, actions=BOX, network=None, **config):
    torch.manual_seed(0)
    algorithm, wanted = cls(cls.Config(**config)), cls.policy_keys | (network or {})
    kind = registry.find("model", wanted["name"], "")
    module = kind(OBS, actions, kind.Config(**{"hidden": [8]} | wanted))
    policy = ControlPolicy(module, OBS, actions, normalize=False)
    policy.actor = None
    return algorithm, backend_for(algorithm, policy)


def transitions(action=(2.0, 4.0), minibatch_key=0):
    """The first goes on with a discount of 0.9, and the second terminates."""
    return {
        "obs": T([[1.0], [2.0]]),
        "next_obs": T([[3.0], [4.0]]),
        "action": T(action) if isinstance(action[0], int) else T(action)[:, None],
        "reward": T([10.0, 20.0]),
        "discount": T([0.9, 0.0]),
        "key": keys(2),
        "minibatch_key": T([minibatch_key] * 2),
        "group": torch.arange(2),
        "weight": torch.ones(2),
    }


def linear(critics, *members):
    """Make critics of one layer give a·obs + b·action + c, with the action from -1 to 1."""
    (layer,) = critics.layers
    with torch.no_grad():
        layer.weight.copy_(T(members)[:, :-1, None])
        layer.bias.copy_(T(members)[:, -1:, None])


def constant(layer, *outputs):
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(T(outputs))


def squashed(distance, mean, deviation):
    normal = torch.distributions.Normal(mean, deviation)
    unit = (mean + deviation * distance[:, 0]).tanh()
    tanh = torch.distributions.TanhTransform()
    return unit, torch.distributions.TransformedDistribution(normal, [tanh]).log_prob(unit)


@pytest.mark.parametrize("backup", [True, False])
def test_sac_target(backup):
    sac, backend = built(SAC, critic_hidden=[], temperature=0.2, backup_entropy=backup)
    models, batch = backend.models, transitions()
    constant(models["policy"].network.actor[-1], 0.3, math.log(0.5))
    linear(models["critics"], [1.0, 2.0, 0.0], [0.0, 0.0, 7.0])
    linear(models["targets"], [1.0, 1.0, 50.0], [2.0, 1.0, 0.0])
    unit, logprob = squashed(noise(batch, 1).normal(1), 0.3, 0.5)
    outputs = sac.estimate(models, batch)
    assert_close(outputs["q"], T([[0.0, 3.0], [7.0, 7.0]]))
    following = 2 * 3 + unit[0] - backup * 0.2 * logprob[0]
    assert_close(outputs["target"], T([10 + 0.9 * following, 20]))
    assert not outputs["target"].requires_grad


def test_sac_actor_and_temperature():
    _, backend = built(SAC, critic_hidden=[], temperature=0.2)
    models, batch = backend.models, transitions()
    constant(last := models["policy"].network.actor[-1], 0.3, math.log(0.5))
    linear(models["critics"], [1.0, 2.0, 0.0], [0.0, 0.0, 7.0])
    terms = backend.steps["actor"].backward(batch)

    mean = T(0.3, requires_grad=True)
    unit, logprob = squashed(noise(batch, 2).normal(1), mean, 0.5)
    (loss := (0.2 * logprob - (T([1.0, 2.0]) + 2 * unit)).mean()).backward()
    assert_close((terms["loss"], last.bias.grad[0]), (loss, mean.grad), rtol=1e-4, atol=1e-5)
    # Descent lowers the temperature while the entropy is above its target of -1.
    assert_close(models["temperature"].log.grad, (-logprob.mean() + 1).detach())
    assert all(p.grad is None for p in models["critics"].parameters())


def test_a_squashed_density_integrates_to_one():
    policy = built(SAC)[1].policy
    constant(policy.network.actor[-1], 0.8, -0.3)
    unit = torch.linspace(-1, 1, 20_001)[1:-1]
    density = policy.evaluate(torch.zeros(len(unit), 1), 3 + 2 * unit[:, None])["logprob"].exp()
    assert torch.trapezoid(density, unit).item() == pytest.approx(1, abs=1e-3)
    drawn = policy.act(torch.zeros(50, 1), None, Rng(keys(50)))[0]
    scored = policy.evaluate(torch.zeros(50, 1), drawn["action"])
    assert_close(scored["logprob"], drawn["logprob"], atol=1e-3, rtol=0)


def test_ddpg_target_uses_the_target_actor():
    ddpg, backend = built(DDPG, critic_hidden=[])
    constant(backend.models["target_policy"].network.actor[-1], math.atanh(0.5))
    linear(backend.models["targets"], [2.0, 4.0, 1.0])
    assert_close(ddpg.estimate(backend.models, transitions())["target"], T([10 + 0.9 * 9, 20]))


@pytest.mark.parametrize(("centre", "deviation"), [(0.5, 0.0), (0.5, 0.2), (0.5, 99), (0.9, 99)])
def test_td3_target_is_smoothed_within_both_bounds(centre, deviation):
    td3, backend = built(TD3, critic_hidden=[], target_noise=deviation, target_noise_clip=0.3)
    constant(backend.models["target_policy"].network.actor[-1], math.atanh(centre))
    linear(backend.models["targets"], [2.0, 4.0, 5.0], [2.0, 4.0, 1.0])
    for base in range(6):
        batch = transitions() | {"key": keys(2, base)}
        added = np.clip(deviation * noise(batch, 1).normal(1)[0, 0].item(), -0.3, 0.3)
        wanted = 10 + 0.9 * (7 + 4 * min(1, centre + float(added)))
        assert_close(td3.estimate(backend.models, batch)["target"], T([wanted, 20]))


def test_td3_moves_its_actor_and_targets_every_second_update():
    _, backend = built(TD3, critic_hidden=[4], minibatch_size=2, tau=0.25)
    moved = []
    for _ in range(4):
        before = {name: snapshot(model) for name, model in backend.models.items()}
        backend.learn(transitions(), progress=0.0, lr=0.1)
        after = {name: snapshot(model) for name, model in backend.models.items()}
        same = {n: all(map(torch.equal, before[n].values(), after[n].values())) for n in after}
        moved.append({name for name in after if not same[name]})
    assert moved == [{"critics", "policy", "target_policy"}, {"critics", "targets"}] * 2
    for name, tensor in after["targets"].items():
        assert_close(tensor, 0.75 * before["targets"][name] + 0.25 * after["critics"][name])


def test_rlpd_takes_the_least_of_two_critics_that_it_draws_anew():
    rlpd, backend = built(RLPD, critic_hidden=[], critics=4, backup_entropy=False)
    linear(backend.models["targets"], *([0.0, 0.0, float(value)] for value in range(4)))
    targets = [
        rlpd.estimate(backend.models, transitions(minibatch_key=n << 32))["target"][0].item()
        for n in range(300)
    ]
    least = np.bincount(np.round((np.array(targets) - 10) / 0.9).astype(int), minlength=4)
    assert least / 300 == pytest.approx([3 / 6, 2 / 6, 1 / 6, 0], abs=0.07) and least[3] == 0
    assert_close(rlpd.consensus(T([[1.0], [2.0], [6.0]])), T([3.0]))


def test_dsrl_averages_its_critics_and_backs_up_no_entropy():
    dsrl, policy = DSRL(DSRL.Config(critic_hidden=[])), nn.Module()
    policy.actor = built(SAC)[1].policy
    models = {name: model.module for name, model in dsrl.models(policy).items()}
    linear(models["targets"], [1.0, 0.0, 0.0], [3.0, 0.0, 0.0])
    assert_close(dsrl.estimate(models, transitions())["target"], T([10 + 0.9 * 6, 20]))


def test_an_ensemble_is_its_members_apart():
    torch.manual_seed(0)
    critics, obs, action = Critics(OBS, BOX, 3, [5], "layer"), torch.randn(4, 1), torch.rand(4, 1)
    for member in range(3):
        first, second = ((x.weight[member], x.bias[member]) for x in critics.layers)
        hidden = torch.cat([obs, (action - 3) / 2], 1) @ first[0] + first[1]
        wanted = nn.LayerNorm(5)(hidden).relu() @ second[0] + second[1]
        assert_close(critics(obs, action)[member], wanted[:, 0])
        assert_close(critics(obs, action, T([member]))[0], wanted[:, 0])


def test_crossq_normalises_both_actions_together_and_only_in_the_critics_update():
    crossq, backend = built(CrossQ, critic_hidden=[], backup_entropy=False)
    models, batch = backend.models, transitions()
    assert "targets" not in models
    linear(critics := models["critics"], [1.0, 0.0, 0.0], [1.0, 0.0, 1.0])
    outputs, (norm,) = crossq.estimate(models, batch), critics.before
    standard = (T([1.0, 2, 3, 4]) - 2.5) / math.sqrt(1.25 + 1e-3)
    assert_close(outputs["q"][0], standard[:2])
    assert_close(outputs["target"], T([10 + 0.9 * standard[2], 20]))
    assert norm.steps == 1 and norm.mean[0, 0, 0].item() == pytest.approx(0.025)
    actors = models["policy"].network.actor[0]
    assert actors.steps == 0
    crossq.propose(models, batch)
    assert (norm.steps, actors.steps) == (1, 1) and not actors.training and not norm.training


def test_batch_renormalisation():
    torch.manual_seed(0)
    norm, x = BatchRenorm(1, 3, warm_up=1).train(), torch.randn(64, 3) * 1.5 + 1
    assert_close(norm(x), nn.BatchNorm1d(3, eps=1e-3)(x))
    # Once warm, it gives what the running statistics would, with the gradient of the batch's.
    running = norm.eval()(x)
    assert_close(warm := norm.train()(x.requires_grad_()), running)
    assert_close(torch.autograd.grad(warm.sum(), x)[0], torch.zeros(64, 3), atol=1e-5, rtol=0)
    far = norm(100 * x + 1000)
    assert_close((far.mean(0), far.std(0, correction=0)), (T([5.0] * 3), T([3.0] * 3)))


def test_sac_flow_scores_its_whole_path():
    flow, backend = built(SACFlow, network={"flow_steps": 2}, critic_hidden=[], temperature=0.5)
    network, batch = backend.policy.network, transitions()
    constant(network.gate, 0.0)
    constant(network.candidate, 2.0)
    constant(network.noise, 1 + math.log(0.3))
    linear(backend.models["targets"], [0.0, 1.0, 0.0], [0.0, 1.0, 0.0])
    rng, normal = noise(batch, 1), torch.distributions.Normal
    logprob = normal(0, 1).log_prob(x := rng.normal(1)[0, 0])
    for _ in range(2):
        mean = x + 0.5 * (2 - x) / 2
        logprob += normal(mean, 0.3).log_prob(x := mean + 0.3 * rng.normal(1)[0, 0])
    logprob -= (1 - x.tanh() ** 2).log()
    wanted = T([10 + 0.9 * (x.tanh() - 0.5 * logprob), 20])
    assert_close(flow.estimate(backend.models, batch)["target"], wanted)
    assert backend.policy.predict([0.0]) == pytest.approx(3 + 2 * math.tanh(0.875))


@pytest.mark.parametrize(("double", "following"), [(True, 1.0), (False, 8.0)])
def test_dqn_target(double, following):
    dqn, backend = built(DQN, spaces.Discrete(3), {"duelling": False}, double=double)
    constant(backend.policy.network.values[-1], 0.0, 5.0, 2.0)
    constant(backend.models["target"].network.values[-1], 8.0, 1.0, 3.0)
    outputs = dqn.forward(backend.models, transitions(action=(2, 1)))
    assert_close(outputs, {"q": T([2.0, 5.0]), "target": T([10 + 0.9 * following, 20])})


def test_dqn_duels_and_explores_less_and_less():
    _, backend = built(DQN, spaces.Discrete(3), epsilon=0.1, epsilon_start=0.8, exploration=0.5)
    assert backend.policy.network.epsilon == 0.8
    constant(backend.policy.network.values[-1], 10.0, 1.0, 5.0, 0.0)
    assert_close(backend.policy.evaluate(torch.zeros(1, 1), T([0]))["q"], T([[9.0, 13.0, 8.0]]))
    for progress, epsilon in ((0.0, 0.8), (0.25, 0.45), (0.9, 0.1)):
        backend.prepare(transitions((0, 1)), progress)
        action = backend.policy.act(torch.zeros(6000, 1), None, Rng(keys(6000)))[0]["action"]
        wanted = [epsilon / 3, 1 - 2 * epsilon / 3, epsilon / 3]
        assert (action.bincount() / 6000).tolist() == pytest.approx(wanted, abs=0.02)


def test_iql_targets():
    iql, backend = built(IQL, critic_hidden=[], expectile=0.7, beta=2.0, max_weight=20.0)
    models, batch = backend.models, transitions()
    linear(models["value"], [1.0, 0.5])
    linear(models["targets"], [1.0, 4.0, 0.5], [0.0, 0.0, 99.0])
    assert_close(iql.estimate(models, batch)["target"], T([10 + 0.9 * 3.5, 20]))
    assert_close(compared := iql.compare(models, batch), {"advantage": T([-2.0, 2.0])})
    assert_close(iql.value_loss(compared, batch)["loss"], T([0.3 * 4, 0.7 * 4]))
    logprob = backend.policy.evaluate(batch["obs"], batch["action"])["logprob"]
    loss = iql.actor_loss(iql.propose(models, batch), batch)["loss"]
    assert_close(loss, -T([math.exp(-4), 20]) * logprob)


def test_the_expectile_of_0_and_1_is_its_level():
    iql, value = IQL(IQL.Config(expectile=0.8)), T(0.8, requires_grad=True)
    iql.value_loss({"advantage": T([0.0, 1.0]) - value}, {})["loss"].sum().backward()
    assert value.grad.item() == pytest.approx(0, abs=1e-6)
