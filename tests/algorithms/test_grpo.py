import math

import pytest
import torch
from support.language import naive_logprobs, tiny_policy
from support.runs import backend_for, gradient, metrics, snapshot

import etude
from etude.algorithms.grpo import GRPO
from etude.algorithms.losses import clipped_policy_loss, kl_estimate
from etude.core.batch import Shared

PROMPTS = [[5, 6, 7, 8], [5, 6, 9]]
COMPLETIONS = [[3, 4, 0], [3], [9, 9, 9], [4, 0], [3, 4, 0], [8, 2]]


def batch(rewards=(1, 0, 0, 0, 2, 1)):
    def table(rows):
        return torch.tensor([row + [0] * (4 - len(row)) for row in rows]), torch.tensor(
            [*map(len, rows)]
        )

    (tokens, length), (prompts, prompt_length) = table(COMPLETIONS), table(PROMPTS)
    group = torch.tensor([0, 0, 0, 1, 1, 1])
    shared = Shared(tokens=prompts, length=prompt_length)
    return {
        "obs": {"prompts": shared, "prompt": group, "length": length},
        "action": tokens,
        "logprob": torch.zeros(6, 4),
        "weight": (torch.arange(4) < length[:, None]).float(),
        "reward": torch.tensor(rewards).float(),
        "group": group,
    }


def grpo_backend(policy=None, backend=None, **config):
    return backend_for(GRPO(GRPO.Config(**config)), policy or tiny_policy(), **backend or {})


@pytest.mark.parametrize("average", ["sequence", "token"])
@pytest.mark.parametrize("micro_batch_size", [None, 1, 4])
def test_the_gradient_is_the_papers_at_any_micro_batch_size(average, micro_batch_size):
    backend = grpo_backend(backend={"micro_batch_size": micro_batch_size}, average=average)
    _, found = gradient(backend, batch())

    policy = tiny_policy()
    third = 3**-0.5
    advantages = [2 * third, -third, -third, -1, 1, 0]
    loss = 0
    for row, (completion, advantage) in enumerate(zip(COMPLETIONS, advantages, strict=True)):
        logprobs = naive_logprobs(policy.model, PROMPTS[row // 3], completion)
        loss -= advantage * (logprobs.mean() / 6 if average == "sequence" else logprobs.sum() / 14)
    loss.backward()
    expected = {name: p.grad for name, p in policy.named_parameters()}
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-4)


def test_the_kl_estimate_by_hand():
    found = kl_estimate(
        torch.tensor([0.5, 0.2]).log(), torch.tensor([0.25, 0.2]).log(), torch.ones(2)
    )
    assert found.tolist() == pytest.approx([0.5 - 1 + math.log(2), 0])


def test_padding_that_holds_inf_poisons_nothing():
    logprob = torch.tensor([[-1.0, math.inf]], requires_grad=True)
    minibatch = {
        "logprob": -torch.ones(1, 2),
        "advantage": torch.ones(1),
        "weight": torch.eye(1, 2),
    }
    clipped_policy_loss({"logprob": logprob}, minibatch, GRPO.Config())["loss"].sum().backward()
    assert logprob.grad.tolist() == [[-1, 0]]


@pytest.mark.parametrize("rewards", [(1, 1, 1, 0, 2, 1), (1, 1, 1, 0, 0, 0)])
def test_skipping_equal_groups_changes_no_weight(rewards):
    results = []
    for skip in (True, False):
        backend = grpo_backend(skip_equal_groups=skip, adam_eps=1e-3)
        for each in (batch(), batch(rewards)):
            backend.metrics()
            backend.learn(each, progress=0, lr=1e-3)
        results.append(snapshot(backend.policy))
        assert backend.metrics()["equal_groups"] == (0.5 if 2 in rewards else 1)
    torch.testing.assert_close(*results)


def test_dropout_is_off_so_the_ratio_starts_at_one_and_the_kl_at_zero():
    policy = tiny_policy("gpt2", resid_pdrop=0.5).train()
    backend = grpo_backend(policy, kl_coef=0.1, epochs=2)
    reference = snapshot(backend.models["reference"])
    terms = backend.steps["policy"].backward(backend.prepare(batch(), 0.0))
    assert terms["kl"] == terms["approx_kl"] == 0
    backend.learn(batch(), progress=0, lr=1e-2)
    logged = backend.metrics()
    assert logged["kl"] > 0 and logged["approx_kl"] > 0
    torch.testing.assert_close(snapshot(backend.models["reference"]), reference, rtol=0, atol=0)


def test_the_kl_term_pulls_back_even_where_rewards_are_equal():
    backend = grpo_backend(kl_coef=1.0)
    backend.learn(batch(), progress=0, lr=1e-2)
    loss, grads = gradient(backend, batch((1,) * 6))
    assert loss > 0 and all(grad.any() for grad in grads.values())


@pytest.mark.parametrize("backend", [{"activation_checkpointing": True}, {"precision": "bf16"}])
def test_memory_savers_keep_the_gradient(backend):
    found, expected = (gradient(grpo_backend(backend=b), batch())[1] for b in (backend, {}))
    found, expected = (
        torch.cat([g.flatten() for g in grads.values()]) for grads in (found, expected)
    )
    error = (found - expected).norm() / expected.norm()
    assert (1e-4 < error < 0.05) if "precision" in backend else error < 1e-6


def test_it_learns(grpo):
    result = etude.train(
        "grpo", grpo | {"train.iterations": 40, "algorithm.lr": 1e-2, "eval.temperature": 1}
    )
    assert result.summary["eval"]["reward"] > 5 > 1 > result.summary["eval_before"]["reward"]
    assert [line["steps"] for line in metrics()[:2]] == [12, 24]


def test_advantages_are_whitened_over_the_batchs_tokens():
    prepared = grpo_backend(normalize_advantage=True).prepare(batch((1, 1, 1, 0, 2, 1)), 0.0)
    tokens = torch.tensor([0.0] * 7 + [-1] * 2 + [1] * 3 + [0] * 2)
    expected = (tokens - tokens.mean()) / tokens.std(correction=0)
    torch.testing.assert_close(prepared["advantage"][prepared["weight"] > 0], expected)
    assert not prepared["skip"].any()  # the equal group is now below the mean


def test_a_sequence_whose_mean_ratio_is_too_high_gives_no_gradient():
    logprob = torch.tensor([[7.0, 2, 99], [7, 4, 1]]).log().requires_grad_()
    weight = torch.tensor([[1.0, 1, 0], [1, 1, 0]])
    minibatch = {"logprob": torch.zeros(2, 3), "advantage": -torch.ones(2), "weight": weight}
    outputs = {"logprob": logprob, "entropy": weight}
    terms = GRPO(GRPO.Config(max_ratio=5)).loss(
        outputs, minibatch | {"single_step": torch.tensor(False)}
    )
    (found,) = torch.autograd.grad((terms["loss"] * weight).sum(), logprob)
    torch.testing.assert_close(found, torch.tensor([[7.0, 2, 0], [0, 0, 0]]))
