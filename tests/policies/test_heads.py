import itertools
import math

import numpy as np
import pytest
import torch
from support.embodied import HEADS
from torch.distributions import Normal

from etude.core import store
from etude.core.embodiment import Embodiment, Normalization, pack_texts
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies.embodied.building import build, plain_weights
from etude.policies.embodied.flow import Flow
from etude.policies.embodied.network import Origin, Percept
from etude.policies.embodied.tokens import ParallelTokens, Tokens
from etude.policies.embodied.vla import Vla, VlaConfig

BODY = Embodiment({"front": [8, 8]}, 1, 2, action_low=[-9.0] * 2, action_high=[9.0] * 2)
SCALES = Normalization("mean_std", [1.0], [2.0], [3.0, -1.0], [0.5, 2.0])


def policy_for(head="flow-sde", start=None, **keys):
    torch.manual_seed(0)
    keys |= {key.removeprefix("policy."): value for key, value in HEADS[head].items()}
    config = VlaConfig(channels=[4], keypoints=2, hidden=[32], chunk=3, **keys)
    return build(Vla, config, BODY, SCALES, Origin(), start)


def observations(count=5):
    images = torch.randint(256, (count, 8, 8, 3), dtype=torch.uint8)
    texts = torch.from_numpy(
        pack_texts(["go left", "geh nach Süden", ""][i % 3] for i in range(count))
    )
    return {"images": {"front": images}, "state": torch.randn(count, 1), "instruction": texts}


def keys(count):
    return Rng(torch.arange(count) * 0x9E3779B97F4A7)


@pytest.mark.parametrize("head", HEADS)
def test_the_ratio_is_one_before_any_update(head):
    policy, obs = policy_for(head, value_head=True), observations()
    with torch.no_grad():
        acted = policy.eval().act(obs, None, keys(5))[0]
    scored = policy.train().evaluate(obs, acted["action"])
    assert acted["logprob"].shape == acted["chunk"].shape == (5, 3, 2)
    torch.testing.assert_close(scored["logprob"], acted["logprob"], atol=1e-5, rtol=0)
    scored["value"].sum().backward()
    assert all(p.grad is None for p in policy.network.parameters())


@pytest.mark.parametrize("head", HEADS)
def test_imitation_reaches_the_demonstrated_actions_in_the_robots_units(head):
    policy, obs = policy_for(head), observations(2)
    target = torch.tensor([[[3.5, -1.0]] * 3, [[2.5, 0.0]] * 3])
    many = {"images": {"front": obs["images"]["front"].repeat(8, 1, 1, 1)}}
    many |= {key: obs[key].repeat(8, 1) for key in ("state", "instruction")}
    optimiser = torch.optim.Adam(policy.parameters(), 0.01)
    for step in range(150):
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / 150)
        optimiser.zero_grad()
        policy.imitate(many, target.repeat(8, 1, 1), torch.randint(2**62, (16,))).mean().backward()
        optimiser.step()
    torch.testing.assert_close(policy.act(obs, None, None)[0]["chunk"], target, atol=0.25, rtol=0)


@pytest.mark.parametrize("kind", [Tokens, ParallelTokens])
def test_tokens_are_drawn_as_often_as_they_are_scored(kind):
    torch.manual_seed(0)
    head, summary = kind(4, (1, 3), 2, temperature=2.0), torch.randn(1, 4)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    every = torch.tensor(list(itertools.product(range(2), repeat=3)))
    chances = head.score(Percept(summary.expand(8, -1)), every)[0].sum((1, 2)).exp()
    tokens, chunk, _ = head.sample(Percept(summary.expand(20_000, -1)), keys(20_000))
    found = (tokens @ torch.tensor([4, 2, 1])).bincount(minlength=8) / 20_000
    assert chances.sum().item() == pytest.approx(1)
    torch.testing.assert_close(found, chances, atol=0.012, rtol=0)
    assert torch.equal(chunk[:, 0], tokens * 2.0 - 1)
    joint = chances.view(2, 4)
    independent = torch.allclose(joint, joint.sum(1, keepdim=True) * joint.sum(0), atol=1e-4)
    assert independent == (kind is ParallelTokens)


def test_a_gaussian_is_torchs():
    policy, obs = policy_for("gaussian", log_std=-0.5), observations()
    acted, mean = (policy.act(obs, None, rng)[0]["action"] for rng in (keys(5), None))
    scored, normal = policy.evaluate(obs, acted), Normal(mean, math.exp(-0.5))
    torch.testing.assert_close(scored["logprob"], normal.log_prob(acted))
    torch.testing.assert_close(scored["entropy"], normal.entropy())


@pytest.mark.parametrize("noise", ["sde", "learned"])
def test_a_flows_likelihood_is_that_of_the_papers_steps(noise):
    """Written from the two estimates, of the clean chunk and of the noise, as πRL has it."""
    config = VlaConfig(flow_steps=4, noise_level=0.7, flow_noise=noise, noise_range=(0.1, 0.1))
    head = Flow(3, (2, 1), (3, 2), config)
    percept = Percept(torch.randn(6, 3), lambda x, t: x.sin() + t[..., None, None])
    chain, chunk, logprob = head.sample(percept, keys(6))
    expected, d = 0, 0.25
    for k, t in enumerate([1, 0.75, 0.5, 0.25]):
        x = chain[:, k]
        clean, epsilon = x - t * (x.sin() + t), x + (1 - t) * (x.sin() + t)
        sigma = 0.7 * math.sqrt(t / (1 - min(t, 0.75)))
        weight, std = (
            (t - d - sigma**2 * d / (2 * t), sigma * d**0.5) if noise == "sde" else (t - d, 0.1)
        )
        expected += Normal((1 - t + d) * clean + weight * epsilon, std).log_prob(chain[:, k + 1])
    torch.testing.assert_close(logprob, expected[:, :2, :1], atol=1e-4, rtol=1e-4)
    assert torch.equal(chunk, chain[:, -1, :2, :1])


@pytest.mark.parametrize("level", [0.0, 0.8])
def test_flow_sde_keeps_the_distribution_of_the_ode(level):
    """For demonstrations that are N(2, 0.5²), the best velocity is known."""

    def velocity(x, t):
        t = t[..., None, None]
        variance = (1 - t) ** 2 * 0.25 + t**2
        return (t - (1 - t) * 0.25) / variance * (x - (1 - t) * 2) - 2

    head = Flow(1, (1, 1), (1, 1), VlaConfig(flow_steps=100, noise_level=level))
    chunks = head.sample(Percept(torch.zeros(5000, 1), velocity), keys(5000))[1]
    assert [chunks.mean().item(), chunks.std().item()] == pytest.approx([2, 0.5], abs=0.03)


def test_adapters_start_as_no_change_and_merge_to_the_same_function():
    obs, plain = observations(), policy_for()
    policy = policy_for(start=store.weights(plain), lora=2, lora_alpha=6)

    def chunk(of):
        return of.act(obs, None, None)[0]["chunk"]

    torch.testing.assert_close(chunk(policy), chunk(plain))
    trained = [n for n, p in policy.network.backbone.named_parameters() if p.requires_grad]
    assert trained and all("lora_" in name for name in trained)
    chunk(policy).sum().backward()
    torch.optim.Adam(policy.parameters(), 0.05).step()
    merged = policy_for(start=plain_weights(store.weights(policy), dict(policy.config)))
    torch.testing.assert_close(chunk(merged), chunk(policy))
    assert not torch.equal(*(p.network.backbone.layers[0].weight for p in (merged, plain)))


def test_predict_takes_one_observation_or_many_and_says_what_is_wrong():
    policy, image = policy_for(), np.full((8, 8, 3), 9, np.uint8)
    one = {"images": {"front": image}, "state": [0.5], "instruction": "go"}
    two = {"images": {"front": [image] * 2}, "state": [[0.5], [0]], "instruction": ["go", "stay"]}
    np.testing.assert_allclose(policy.predict(two)[0], policy.predict(one), rtol=1e-5)
    for change, words in [
        ({"images": {"top": image}}, r"\['front'\] is missing"),
        ({"images": {"front": image / 255}}, "Pass uint8"),
        ({"state": [1, 2]}, r"has shape \(2,\).* \(1,\)"),
        ({"instruction": ["a", "b"]}, "one text for each"),
    ]:
        with pytest.raises(InputError, match=words):
            policy.predict(one | change)


@pytest.mark.parametrize("noise", ["sde", "learned"])
def test_with_one_noisy_step_the_others_follow_the_ode(noise):
    keyed = {"flow_noise": noise, "noise_range": (0.1, 0.1), "noisy_steps": "one"}
    head = Flow(3, (2, 1), (3, 2), VlaConfig(flow_steps=4, noise_level=0.7, **keyed))
    percept = Percept(torch.randn(40, 3), lambda x, t: x.sin() + t[..., None, None])
    drawn, chunk, logprob = head.sample(percept, keys(40))
    assert set(drawn[:, 2].flatten().tolist()) == {0, 1, 2, 3}
    for row, x in enumerate(keys(40).normal(3, 2)):
        for k, t in enumerate([1, 0.75, 0.5, 0.25]):
            mean = x - (x.sin() + t) / 4
            if k == drawn[row, 2, 0, 0]:
                torch.testing.assert_close(drawn[row, 0], x)
                std = 0.7 * math.sqrt(t / (1 - min(t, 0.75)) / 4) if noise == "sde" else 0.1
                mean -= (noise == "sde") * std**2 / (2 * t) * (x + (1 - t) * (x.sin() + t))
                expected = Normal(mean, std).log_prob(x := drawn[row, 1])[:2, :1]
                torch.testing.assert_close(logprob[row], expected, atol=1e-4, rtol=1e-4)
            else:
                x = mean
        torch.testing.assert_close(chunk[row], x[:2, :1])
    torch.testing.assert_close(head.score(percept, drawn)[0], logprob)


def test_averaged_steps_count_the_first_point_of_the_chain():
    keyed = {"flow_noise": "learned", "noise_range": (0.1, 0.1), "noisy_steps": "averaged"}
    head = Flow(3, (2, 1), (2, 1), VlaConfig(flow_steps=3, **keyed))
    percept = Percept(torch.randn(4, 3), lambda x, t: x.sin())
    chain, _, logprob = head.sample(percept, keys(4))
    steps = Normal(chain[:, :-1] - chain[:, :-1].sin() / 3, 0.1)
    expected = steps.log_prob(chain[:, 1:]).sum(1) / 4, steps.entropy().sum(1) / 4
    torch.testing.assert_close((logprob, *head.score(percept, chain)), (expected[0], *expected))


def test_top_k_draws_and_scores_among_the_likeliest_and_imitation_among_all():
    head = policy_for("parallel_tokens", top_k=2).network.head
    with torch.no_grad():
        head.out.weight.zero_()
        head.out.bias.copy_(torch.tensor([1.0, 6, 1, 2, 0.5]).log().repeat(6))
    percept = Percept(torch.zeros(200, head.out.in_features))
    tokens, _, logprob = head.sample(percept, keys(200))
    assert set(tokens.unique().tolist()) == {1, 3}
    torch.testing.assert_close(logprob.exp().flatten(1), torch.where(tokens == 1, 0.75, 0.25))
    outside, entropy = head.score(percept, tokens * 0)
    assert outside.min() > -50 and outside.max() < -30
    assert entropy[0, 0, 0].item() == pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
    loss = head.imitate(percept, -torch.ones(200, 3, 2), keys(200))
    torch.testing.assert_close(loss, torch.full((200, 3), math.log(10.5)))


def test_relative_actions_are_changes_from_the_raw_state():
    plain, relative = (policy_for("regression", relative_actions=count) for count in (0, 1))
    obs = observations()
    chunk, moved = (policy.act(obs, None, None)[0]["chunk"] for policy in (plain, relative))
    torch.testing.assert_close(moved, chunk + obs["state"][:, None] * torch.tensor([1, 0]))
    assert relative.imitate(obs, moved, torch.arange(5)).max() < 1e-5


def test_the_critics_loss_can_train_the_features():
    policy, obs = policy_for("gaussian", value_head=True, value_gradient=True), observations()
    scored = policy.evaluate(obs, torch.zeros(5, 3, 2))
    assert torch.equal(scored["value"], scored["detached_value"])
    scored["value"].sum().backward()
    assert all(p.grad.any() for p in policy.network.backbone.parameters())


def test_adapters_start_as_those_that_peft_saved():
    peft, obs = pytest.importorskip("peft"), observations()
    theirs = policy_for("gaussian")
    layers = theirs.network.adaptable().named_modules()
    names = [name for name, layer in layers if isinstance(layer, torch.nn.Conv2d)]
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=names, init_lora_weights=False)
    before = theirs.act(obs, None, None)[0]["chunk"]
    peft.get_peft_model(theirs.network.adaptable(), config).save_pretrained("adapter")
    ours = policy_for("gaussian", lora=2, lora_from="adapter")
    chunk, expected = (policy.act(obs, None, None)[0]["chunk"] for policy in (ours, theirs))
    torch.testing.assert_close(chunk, expected)
    assert not torch.allclose(chunk, before)
    with pytest.raises(InputError, match="has the rank 2"):
        policy_for("gaussian", lora=3, lora_from="adapter")
    with pytest.raises(InputError, match="no adapter_config"):
        policy_for("gaussian", lora=2, lora_from="nowhere")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("top_k", 2, "head of tokens"), ("relative_actions", 2, "only 1"), ("lora_from", "a", "rank")],
)
def test_a_key_that_does_not_fit_the_policy_is_refused(key, value, message):
    with pytest.raises(InputError, match=message):
        policy_for(**{key: value})
