import pytest
import torch
from support.envs import Counter
from support.runs import backend_for, rollouts, vector

import etude
from etude.algorithms.reinforce import Reinforce


@pytest.mark.parametrize(
    ("ends_by", "returns"),
    [("terminated", [1.75, 1.5, 1, 3.5, 5]), ("truncated", [2.75, 3.5, 5, 3.5, 5])],
)
@pytest.mark.parametrize("baseline", [True, False])
def test_returns_are_whole_and_only_a_cut_is_filled_in_by_the_critic(ends_by, returns, baseline):
    source, policy = rollouts(vector(lambda: Counter(3, ends_by), 1), 5)
    torch.nn.init.zeros_(policy.network.critic[-1].weight)
    torch.nn.init.constant_(policy.network.critic[-1].bias, 8)
    algorithm = Reinforce(Reinforce.Config(gamma=0.5, baseline=baseline))
    batch = backend_for(algorithm, policy).prepare(source.collect(0), 0.0)
    assert batch["return"].tolist() == returns
    assert batch["advantage"].tolist() == [value - 8 * baseline for value in returns]
    outputs = {"logprob": torch.ones(5), "value": batch["target"]}
    assert torch.equal(algorithm.loss(outputs, batch)["loss"], -batch["advantage"])


def test_it_learns():
    keys = {"train.steps": 25_000, "eval.episodes": 20, "eval.video": False}
    assert etude.train("reinforce-cartpole", keys).summary["eval"]["reward"] > 80
