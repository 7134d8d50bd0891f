import copy

import pytest
import torch
from support.embodied import opened, settings
from support.runs import backend_for, gradient, snapshot

import etude
from etude import ChunkGRPO, ChunkPPO
from etude.algorithms.chunked import at_level
from etude.algorithms.losses import clipped_policy_loss

LEVELS = ["chunk", "action", "dimension"]


@pytest.fixture(scope="module")
def rollouts():
    """A policy and its batch, for each algorithm."""
    found = {}
    for kind, recipe in ((ChunkPPO, "vla-ppo"), (ChunkGRPO, "vla-grpo")):
        with opened(recipe, {"env.num_envs": 16}) as (job, source):
            found[kind] = job.policy, source.collect(0)
    return found


def prepared(kind, batch, rollouts, **keys):
    algorithm = kind(kind.Config(**keys))
    ctx = backend_for(algorithm, copy.deepcopy(rollouts[kind][0]))
    batch = {key: torch.as_tensor(value) for key, value in batch.items()}
    ones = {
        "weight": torch.ones(len(batch["mask"])),
        "logprob": torch.ones(*batch["mask"].shape, 2),
    }
    return algorithm.prepare(batch | ones, ctx), ctx.metrics()


def test_levels_sum_only_what_was_executed():
    values = torch.tensor([[[1.0, 2], [3, 4], [torch.inf, torch.nan]]])
    found = [at_level(values, torch.tensor([[True, True, False]]), x).tolist() for x in LEVELS]
    assert found == [[10], [[3, 7, 0]], [[[1, 2], [3, 4], [0, 0]]]]


# One episode that ends inside its second chunk, and one that is cut off after its first.
EPISODES = {
    "mask": [[True, True], [True, False], [True, True]],
    "rewards": [[1.0, 2], [4, 0], [0, 8]],
    "value": [[1.0, 2], [3, 99], [5, 6]],
    "next_value": [99.0, 99, 16],
    "terminated": [False, True, False],
    "last": [False, True, True],
}


def test_advantages_of_chunks_by_hand(rollouts):
    batch = prepared(ChunkPPO, EPISODES, rollouts, gamma=0.5, gae_lambda=0.5, logprob_level="chunk")
    errors = [1 + 0.5 * 2 + 0.25 * 3 - 1, 4 - 3, 0.5 * 8 + 0.25 * 16 - 5]
    expected = [errors[0] + 0.25 * 0.5 * errors[1], errors[1], errors[2]]
    assert batch[0]["advantage"].tolist() == expected
    assert batch[0]["return"].tolist() == [a + v for a, v in zip(expected, [1, 3, 5], strict=True)]


def test_advantages_of_actions_by_hand(rollouts):
    batch, _ = prepared(
        ChunkPPO, EPISODES, rollouts, gamma=0.5, gae_lambda=0.5, reward_level="action"
    )
    errors = [1 + 0.5 * 2 - 1, 2 + 0.5 * 3 - 2, 4 - 3, 0.5 * 6 - 5, 8 + 0.5 * 16 - 6]
    second = errors[1] + 0.25 * errors[2]
    assert batch["advantage"].tolist() == [
        [errors[0] + 0.25 * second, second],
        [errors[2], 0],
        [errors[3] + 0.25 * errors[4], errors[4]],
    ]
    assert batch["weight"].tolist() == [[1, 1], [1, 0], [1, 1]]


GROUPS = {  # the first episode has two chunks
    "mask": [[True, True], [True, False], *[[True, True]] * 5],
    "reward": [0.0, 1, 0, 1, 1, 0, 0.5],
    "success": [True, True, False, True, True, False, False],
    "group": [4, 4, 4, 7, 7, 9, 9],
    "last": [False, *[True] * 6],
}


def test_groups_by_hand(rollouts):
    batch, _ = prepared(ChunkGRPO, GROUPS, rollouts)
    half = 0.5**0.5
    expected = [half, half, -half, 0, 0, -half, half]
    assert batch["advantage"][:, 0].tolist() == pytest.approx(expected, abs=1e-5)
    assert batch["weight"].sum(1).tolist() == pytest.approx([2 / 3, 1 / 3, 1, 1, 1, 1, 1])


def test_groups_outside_the_band_are_dropped(rollouts):
    batch, metrics = prepared(ChunkGRPO, GROUPS, rollouts, success_band=(0.1, 0.5))
    assert batch["skip"].tolist() == [False] * 3 + [True] * 4 == (~batch["weight"].any(1)).tolist()
    assert metrics["dropped_groups"] == pytest.approx(2 / 3)


def test_a_dropped_group_keeps_its_demonstrations_and_no_advantage(rollouts):
    whole = prepared(ChunkGRPO, GROUPS, dict(rollouts), demo_coef=1)[0]
    batch = prepared(ChunkGRPO, GROUPS, rollouts, success_band=(0.9, 1), demo_coef=1)[0]
    assert not batch["skip"].any() and torch.equal(batch["weight"], whole["weight"])
    assert whole["advantage"][:3].all() and not batch["advantage"][:3].any()


def test_asymmetric_and_dual_clipping_by_hand():
    logprob = torch.tensor([1.25, 1.5, 0.5, 2.0, 5.0]).log().requires_grad_()
    batch = {"logprob": torch.zeros(5), "weight": torch.ones(5)}
    batch["advantage"] = torch.tensor([1.0, 1, -1, -1, -1])
    config = ChunkGRPO.Config(clip=0.2, clip_high=0.3, dual_clip=3)
    loss = clipped_policy_loss({"logprob": logprob}, batch, config)["loss"]
    assert loss.tolist() == pytest.approx([-1.25, -1.3, 0.8, 2, 3])
    assert torch.autograd.grad(loss.sum(), logprob)[0].tolist() == pytest.approx(
        [-1.25, 0, 0, 2, 0]
    )


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("kind", [ChunkPPO, ChunkGRPO])
def test_neither_masked_actions_nor_the_split_of_a_step_reach_the_gradient(rollouts, kind, level):
    policy, batch = rollouts[kind]
    assert not batch["mask"].all() and batch["reward"].any()

    def gradient_of(batch, **backend):
        algorithm = kind(kind.Config(logprob_level=level))
        return gradient(backend_for(algorithm, copy.deepcopy(policy), **backend), dict(batch))[1]

    expected = gradient_of(batch)
    spoilt = batch["logprob"].where(batch["mask"][..., None], torch.nan)
    found = gradient_of(batch | {"logprob": spoilt}, micro_batch_size=4)
    assert expected["network.backbone.layers.0.weight"].any()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_the_demonstration_loss_is_added_to_the_objective(demos):
    with opened("vla-ppo", {"data.path": demos, "algorithm.demo_coef": 1}) as (job, source):
        batch = source.collect(0)
    losses = [
        gradient(
            backend_for(ChunkPPO(ChunkPPO.Config(demo_coef=c, logprob_level="chunk")), job.policy),
            dict(batch),
        )[0]
        for c in (0, 3)
    ]
    demo = batch["demo"]
    each = job.policy.imitate(demo["obs"], demo["action"], demo["key"])
    means = [
        row[mask].sum() / max(1, mask.sum()) for row, mask in zip(each, demo["mask"], strict=True)
    ]
    assert float(losses[1] - losses[0]) == pytest.approx(3 * torch.stack(means).mean().item(), 1e-4)


def test_ppo_without_bootstrapping_and_with_episodes_that_weigh_the_same(rollouts):
    episodes = EPISODES | {"truncated": [False, False, True]}
    keys = {"bootstrap": "never", "average": "sequence", "logprob_level": "chunk"}
    batch, _ = prepared(ChunkPPO, episodes, rollouts, gamma=0.5, **keys)
    assert batch["return"][2] == 0.5 * 8 and batch["weight"].tolist() == [0.5, 0.5, 1]


def test_a_chunks_value_is_clipped_around_that_of_its_first_action(rollouts):
    keys = {"value_clip": 0.5, "gamma": 0.5, "logprob_level": "chunk"}
    batch, _ = prepared(ChunkPPO, EPISODES, rollouts, **keys)
    outputs = {"value": batch["return"][:, None].expand(3, 2), "entropy": torch.zeros(3)}
    terms = ChunkPPO(ChunkPPO.Config(**keys)).loss(outputs | {"logprob": batch["logprob"]}, batch)
    assert terms["value_loss"][1:].tolist() == [(4 - 3.5) ** 2, (8 - 5.5) ** 2]


def test_rewards_are_scaled_and_every_end_is_bootstrapped_if_asked(rollouts):
    keys = {"gamma": 0.5, "reward_scale": 5, "bootstrap": "always", "logprob_level": "chunk"}
    batch, _ = prepared(ChunkPPO, EPISODES, rollouts, **keys)
    assert batch["return"][1:].tolist() == [5 * 4 + 0.5 * 99, 0.5 * 5 * 8 + 0.25 * 16]


def test_the_end_of_an_episode_is_valued_only_where_it_is_bootstrapped(rollouts):
    usual = rollouts[ChunkPPO][1]
    with opened("vla-ppo", {"env.num_envs": 16, "algorithm.bootstrap": "always"}) as (_, source):
        always = source.collect(0)
    assert usual["terminated"].any()
    assert torch.equal(usual["next_value"] != 0, usual["truncated"])
    assert torch.equal(always["next_value"] != 0, always["last"])


@pytest.mark.parametrize("attached", [False, True])
def test_only_the_critic_learns_in_its_warm_up_also_after_a_resume(rollouts, attached):
    policy, batch = copy.deepcopy(rollouts[ChunkPPO][0]), rollouts[ChunkPPO][1]
    policy.config = policy.config.model_copy(update={"value_gradient": attached})
    config = ChunkPPO.Config(critic_warmup=2, epochs=1, minibatch_size=None, entropy_coef=0.1)
    moved, state = [], None
    for _ in range(3):
        backend, before = backend_for(ChunkPPO(config), policy), snapshot(policy)
        if state:
            backend.load_state_dict(state)
        backend.learn(dict(batch), progress=0, lr=1e-2)
        state, after = backend.state_dict(), snapshot(policy)
        moved.append({n.split(".")[0] for n in before if not torch.equal(before[n], after[n])})
    assert moved == [{"critic"}, {"critic"}, {"critic", "network"}]


def test_check_looks_past_the_critics_warm_up():
    found = etude.check("vla-ppo", settings("vla-ppo", {"algorithm.critic_warmup": 9}))
    assert "All" in next(finding for finding in found if finding.name == "gradients").message


@pytest.mark.parametrize(("shared", "starts"), [(True, 2), (False, 8)])
def test_a_group_has_one_start_unless_it_is_told_otherwise(shared, starts):
    keys = {"algorithm.prompts": 2, "algorithm.shared_start": shared}
    with opened("vla-grpo", keys) as (_, source):
        batch = source.collect(0)
    first = batch["last"].roll(1)
    assert len(batch["obs"]["state"][first].unique()) == starts
    assert batch["group"][first].tolist() == [0] * 4 + [1] * 4


def test_the_critic_has_a_rate_of_its_own(rollouts):
    policy, batch = rollouts[ChunkPPO]

    def moves(scale):
        config = ChunkPPO.Config(critic_lr_scale=scale, epochs=1, minibatch_size=None)
        backend = backend_for(ChunkPPO(config), copy.deepcopy(policy))
        backend.learn(dict(batch), progress=0, lr=1e-2)
        before = dict(policy.named_parameters())
        return {name: p - before[name] for name, p in backend.policy.named_parameters()}

    plain = moves(1)
    assert plain["critic.0.weight"].any()
    expected = {name: x * (20 if name.startswith("critic.") else 1) for name, x in plain.items()}
    torch.testing.assert_close(moves(20), expected)
