"""Each variant's loss on six completions whose probabilities are given, worked by hand."""

import math

import pytest
import torch
from support.runs import backend_for
from torch import nn

from etude.algorithms.advantages import centred, group_relative, leave_one_out
from etude.algorithms.losses import kl_estimate
from etude.algorithms.token_ppo import TokenPPO
from etude.core import registry
from etude.core.interfaces import Model, Policy

LENGTHS = [2, 1, 1, 2, 2, 2]
REWARDS = [1.0, 0.0, 0.0, 0.0, 2.0, 1.0]
THIRD = 3**-0.5


class Table(Policy):
    """Its parameters are the log-probabilities themselves, so gradients can be read off."""

    def __init__(self, values=-1.0):
        super().__init__()
        self.values = nn.Parameter(torch.as_tensor(values).expand(6, 2).clone())

    def evaluate(self, obs, action):
        values = self.values[obs["row"]] * (torch.arange(2) < obs["length"][:, None])
        return {"logprob": values, "value": values, "entropy": 0 * values}

    def predict(self, obs):
        raise NotImplementedError

    def blocks(self):
        return []


def run(name, *, moved=0.0, others=None, changes=None, micro=None, **config):
    """Prepare a batch, move the log-probabilities, and return it with the loss and the gradient."""
    cls = TokenPPO if name == "ppo" else registry.find("algorithm", name, "")
    algorithm, policy = cls(cls.Config(**{"epochs": 2} | config)), Table()
    tables = {
        k: Model(Table(v), "trained" if k == "critic" else "frozen")
        for k, v in (others or {}).items()
    }
    algorithm.models = lambda policy: {"policy": Model(policy)} | tables
    backend, length = backend_for(algorithm, policy, micro_batch_size=micro), torch.tensor(LENGTHS)
    weight = (torch.arange(2) < length[:, None]).float()
    batch = {
        "obs": {"row": torch.arange(6), "length": length},
        "action": torch.zeros(6, 2),
        "logprob": -weight,
        "weight": weight,
        "reward": torch.tensor(REWARDS),
        "group": torch.tensor([0, 0, 0, 1, 1, 1]),
        "limit": torch.full((6,), 4),
    }
    prepared = backend.prepare(batch | (changes or {}), 0.0)
    policy.values.data += torch.as_tensor(moved)
    losses = [float(step.backward(prepared)["loss"]) for step in backend.steps.values()]
    return prepared, losses[0] if len(losses) == 1 else losses, policy.values.grad


def per_token(values):
    return torch.tensor([[v, v * (n == 2)] for v, n in zip(values, LENGTHS, strict=True)])


def close(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected).float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("micro", [None, 1])
def test_dr_grpo_divides_by_neither_deviation_nor_length(micro):
    _, loss, grad = run("dr-grpo", micro=micro)
    close(grad, -per_token([2 / 3, -1 / 3, -1 / 3, -1, 1, 0]) / (6 * 4))
    assert loss == pytest.approx(-(4 / 3 - 2 / 3) / 24)


def test_rloo_takes_the_others_mean_and_sums_a_sequences_tokens():
    _, _, grad = run("rloo")
    close(grad, -per_token([1, -0.5, -0.5, -1.5, 1.5, 0]) / 6)
    # Each token is e^0.5 times as likely as under the reference, so it costs 0.1 * 0.5.
    batch, _, _ = run("rloo", kl_coef=0.1, others={"reference": -1.5})
    close(batch["advantage"][:3], [0.9 + 0.05, -0.05 - 0.425, -0.05 - 0.425])


def test_gspo_clips_the_geometric_mean_of_a_sequences_ratios():
    moved = torch.zeros(6, 2)
    moved[0], moved[4] = torch.tensor([1.5, 0.7]).log(), torch.tensor([1.3, 1.3]).log()
    _, loss, grad = run("gspo", moved=moved, clip=0.2, clip_high=0.2)
    first = math.sqrt(1.5 * 0.7)  # inside the clip, though neither token is
    assert loss == pytest.approx(-(2 * THIRD * first - 2 * THIRD - 1 + 1.2) / 6, abs=1e-5)
    close(grad, -per_token([THIRD * first, -THIRD, -THIRD, -1 / 2, 0, 0]) / 6)


def test_dapo_clips_higher_and_weighs_tokens_alike():
    advantages = per_token([2 * THIRD, -THIRD, -THIRD, -1, 1, 0])
    _, _, grad = run("dapo", moved=math.log(1.25))
    close(grad, -1.25 * advantages / 10)
    _, _, grad = run("dapo", moved=math.log(1.25), clip_high=0.2)
    close(grad, -1.25 * advantages.clamp(max=0) / 10)


def test_dapos_overlong_penalty_is_the_papers():
    obs = {"row": torch.arange(6), "length": torch.tensor([1, 16384, 17408, 18432, 20480, 2])}
    batch, _, _ = run("dapo", changes={"obs": obs, "limit": torch.full((6,), 20480)})
    close(torch.tensor(REWARDS) - batch["reward"], [0, 0, 0.25, 0.5, 1, 0])


def whitened(values):
    real = per_token([1] * 6) > 0
    return (values - values[real].mean()) / values[real].std(correction=0) * real


def test_reinforce_plus_whitens_returns_that_pay_the_kl_to_come():
    batch, _, grad = run("reinforce++", kl_coef=0.2, others={"reference": -1.5})
    returns = torch.tensor([[0.8, 0.9], [-0.1, 0], [-0.1, 0], [-0.2, -0.1], [1.8, 1.9], [0.8, 0.9]])
    close(batch["advantage"], whitened(returns))
    close(grad, -whitened(returns) / 10)


def test_its_baseline_ignores_a_prompts_offset_and_has_the_kl_as_a_loss():
    expected = whitened(per_token([2 / 3, -1 / 3, -1 / 3, -1, 1, 0]))
    for offset in (0, 50):
        reward = torch.tensor(REWARDS) + offset * torch.tensor([0, 0, 0, 1, 1, 1])
        keys = {"kl_coef": 0.2, "others": {"reference": -1.5}, "changes": {"reward": reward}}
        _, loss, grad = run("reinforce++-baseline", **keys)
        assert loss == pytest.approx(0.2 * 0.5**2 / 2, abs=1e-6)
        close(grad, (0.2 * 0.5 * per_token([1] * 6) - expected) / 10)


def test_ppo_by_hand():
    keys = {"gamma": 0.9, "gae_lambda": 0.5, "normalize_advantage": False, "kl_coef": 0.2}
    others = {"critic": [0.2, 0.6], "reference": -1.5}
    batch, (_, value_loss), grad = run("ppo", others=others, **keys)
    # Row 0 has the rewards -0.1 and 0.9, so its errors are -0.1 + 0.54 - 0.2 and 0.9 - 0.6.
    close(batch["advantage"][:2], [[0.24 + 0.45 * 0.3, 0.3], [-0.1 - 0.2, 0]])
    close(batch["return"][0], [0.575, 0.9])
    close(grad, -batch["advantage"] / 10)
    assert value_loss == pytest.approx(float(batch["advantage"].square().sum()) / 20)
    batch, _, _ = run("ppo", others={"critic": [0.2, 0.6]})
    close(batch["return"], per_token(REWARDS))
    close(batch["advantage"], whitened(per_token(REWARDS) - torch.tensor([0.2, 0.6])))


def test_a_value_gains_nothing_beyond_its_clip():
    minibatch = {"value": torch.zeros(2), "return": torch.tensor([2.0, -2.0])}
    found = TokenPPO(TokenPPO.Config()).value_loss({"value": torch.ones(2)}, minibatch)["loss"]
    close(found, [1.5**2 / 2, 3**2 / 2])


def test_distillation_follows_the_teachers_surprise_whatever_the_reward():
    _, _, grad = run("opd", others={"teacher": [-0.5, -3.0]}, epochs=1)
    close(grad, -per_token([1] * 6) * torch.tensor([0.5, -2.0]) / 10)


def test_the_expected_gradient_of_distillation_is_that_of_the_reverse_kl():
    logits = torch.randn(6, requires_grad=True)
    student, teacher = logits.log_softmax(0), torch.randn(6).log_softmax(0)
    (expected,) = torch.autograd.grad(
        (student.exp() * (student - teacher)).sum(), logits, None, True
    )
    weight = torch.stack(
        [student.detach().exp(), torch.zeros(6)], 1
    )  # each token as often as drawn
    keys = {"others": {"teacher": (teacher - student.detach() - 1)[:, None]}}
    _, _, grad = run("opd", changes={"weight": weight}, **keys)
    close(torch.autograd.grad(student, logits, grad[:, 0])[0], expected)


def test_the_three_kl_estimates():
    logprob, reference = torch.tensor([0.5]).log(), torch.tensor([0.25]).log()
    found = [float(kl_estimate(logprob, reference, torch.ones(1), k)) for k in ("k1", "k2", "k3")]
    assert found == pytest.approx([math.log(2), math.log(2) ** 2 / 2, math.log(2) - 0.5])


@pytest.mark.parametrize("epochs", [1, 2])
def test_truncated_importance_weights_are_capped_from_above_only(epochs):
    engine = -1 - torch.tensor([3.0, 0.25]).log().expand(6, 2)
    _, _, plain = run("grpo", changes={"logprob": engine}, epochs=epochs)
    _, _, grad = run("grpo", changes={"logprob": engine}, epochs=epochs, engine_cap=2)
    close(plain, -per_token([THIRD, -THIRD, -THIRD, -1 / 2, 1 / 2, 0]) / 6)
    close(grad, plain * torch.tensor([2, 0.25]))


def test_a_failed_reward_is_in_no_statistic():
    failed = torch.tensor([False, False, True, False, True, True])
    batch = {"reward": torch.tensor([1.0, 0, 99, 5, 7, 9]), "failed": failed}
    batch["group"] = torch.tensor([0, 0, 0, 1, 1, 1])
    for estimator, size in ((centred, 0.5), (group_relative, 0.5**0.5), (leave_one_out, 1)):
        close(estimator(batch, None), [size, -size, 0, 0, 0, 0])
