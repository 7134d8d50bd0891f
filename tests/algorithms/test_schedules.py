import pytest
import torch
from support.runs import backend_for
from torch import nn

from etude.algorithms.token_ppo import TokenPPO
from etude.core.interfaces import AlgorithmConfig, Model, Policy
from etude.run.loop import learning_rate


class Level(Policy):
    """One number is its log-probability and its value."""

    predict = blocks = None

    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.zeros(1))

    def evaluate(self, obs, action):
        return dict.fromkeys(("logprob", "value", "entropy"), self.level.expand(action.shape))


@pytest.mark.parametrize(
    ("name", "rates"),
    [("constant", [2, 2, 2]), ("linear", [2, 1.4, 0.2]), ("cosine", [2, 1.55, 0.2])],
)
def test_a_schedule_falls_to_its_floor(name, rates):
    config = AlgorithmConfig(lr=2, lr_schedule=name, lr_floor=0.1)
    assert [learning_rate(config, spent, 9) for spent in (0, 1 / 3, 1)] == pytest.approx(rates)


def test_the_critics_rate_falls_by_its_own_steps():
    """Without momentum, Adam moves a parameter by its rate."""
    keys = {"lr": 0.1, "critic_lr": 0.4, "adam_beta1": 0, "adam_beta2": 0}
    algorithm, critic = TokenPPO(TokenPPO.Config(critic_decay_steps=4, **keys)), Level()
    algorithm.models = lambda policy: {"policy": Model(policy), "critic": Model(critic)}
    backend, levels = backend_for(algorithm, Level()), []
    batch = {key: torch.ones(1, 1) for key in ("action", "logprob", "weight")}
    batch |= {"obs": {"length": torch.tensor([1])}, "group": torch.tensor([0])}
    for _ in range(6):
        backend.learn(batch | {"reward": torch.tensor([9.0])}, progress=0, lr=0.1)
        levels.append(critic.level.item())
    assert levels == pytest.approx([0.4, 0.7, 0.9, 1, 1, 1])
