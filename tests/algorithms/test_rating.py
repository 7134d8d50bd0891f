"""The targets of RECAP, STEAM and conditioned cloning, against cases worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from etude.algorithms.cfg import Cfg
from etude.algorithms.recap import Recap, two_hot
from etude.algorithms.steam import Steam, offset_bins, progress
from etude.core.rng import Rng

RECAP = Recap(Recap.Config(longest=5, failure_penalty=6, lookahead=2))  # the worst return is -10


def episode(won, steps_left=(4, 3, 2, 1)):
    return {"steps_left": torch.tensor(steps_left), "won": torch.tensor([won] * len(steps_left))}


def test_a_return_counts_the_steps_that_are_left_and_the_penalty():
    assert_close(RECAP.returns(episode(True)), torch.tensor([-0.3, -0.2, -0.1, 0.0]))
    assert_close(RECAP.returns(episode(False)), torch.tensor([-0.9, -0.8, -0.7, -0.6]))
    usual = Recap(Recap.Config(longest=4))
    assert_close(usual.returns(episode(False)), torch.tensor([-7.0, -6, -5, -4]) / 7)


def test_a_return_is_shared_between_its_two_bins():
    found = two_hot(torch.tensor([-1.0, -0.3, 0.0, -1.5]), 5)
    expected = [[1, 0, 0, 0, 0], [0, 0, 0.2, 0.8, 0], [0, 0, 0, 0, 1], [1, 0, 0, 0, 0]]
    assert_close(found, torch.tensor(expected))
    outputs = {"logits": torch.tensor([[0.1, 0.1, 0.2, 0.5, 0.1]]).log(), "value": torch.zeros(1)}
    loss = RECAP.loss(outputs, episode(True, [4]))["loss"]
    assert loss.item() == pytest.approx(-0.2 * math.log(0.2) - 0.8 * math.log(0.5))


@pytest.mark.parametrize("closing", [(), (0,)])
def test_recaps_advantage_is_the_rewards_ahead_plus_the_change_in_value(closing):
    failed = episode(False, (4, 3, 2, 1, *closing))
    values = torch.tensor([-0.5, -0.4, -0.7, -0.2, -0.9])[: len(failed["won"])]
    # The rewards are -0.1, -0.1, -0.1 and -0.6, and nothing has a value after the last.
    expected = [-0.2 - 0.7 + 0.5, -0.2 - 0.2 + 0.4, -0.7 + 0.7, -0.6 + 0.2, *closing]
    assert_close(RECAP.advantages({"value": values}, failed), torch.tensor(expected))
    assert not RECAP.advantages({"value": RECAP.returns(failed)}, failed).any()
    weight = RECAP.prepare(failed | {"weight": torch.ones(len(values))}, None)["weight"]
    assert weight.tolist() == [1, 1, 1, 1, *closing]


def test_offsets_fill_bins_of_one_width_and_one_direction():
    offsets = torch.tensor([-4, -3, -2, -1, 1, 2, 3, 4])
    assert offset_bins(offsets, 4, 8).tolist() == list(range(8))
    assert offset_bins(offsets, 4, 4).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert offset_bins(offsets, 4, 2).tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("rescale", "chances"), [(False, (0.3, 0.25, 0.2, 0.6)), (True, (0.4, 0.25, 0.1, 0.2))]
)
def test_each_member_learns_a_pair_in_both_orders(rescale, chances):
    steam = Steam(Steam.Config(stride=2, longest=10, rescale=rescale))
    outputs = {
        "logits": torch.tensor([[[0.1, 0.2, 0.3, 0.4], [0.25] * 4]]).log(),
        "reversed": torch.tensor([[[0.1, 0.2, 0.3, 0.4], [0.2, 0.6, 0.1, 0.1]]]).log(),
    }
    loss = steam.loss(outputs, {"offset": torch.tensor([1]), "steps": torch.tensor([5])})["loss"]
    assert loss.item() == pytest.approx(-sum(map(math.log, chances)) / 4)


def test_steams_advantage_is_the_least_progress_that_a_member_sees():
    members = torch.tensor([[0.1, 0.2, 0.3, 0.4], [0, 0, 0, 1]])  # over -1, -1/2, 1/2 and 1
    assert progress(members[None].log()).item() == pytest.approx(0.35)
    steam, logits = Steam(Steam.Config(stride=2)), torch.eye(4)[[0, 3, 2, 1], None].log()
    found = steam.advantages({"logits": logits}, {"offset": torch.tensor([2, 2, 1, 0])})
    assert found.tolist() == [-1, 1, 1, 1]  # the last frames share the last whole stride
    short = steam.advantages({"logits": logits[2:]}, {"offset": torch.tensor([1, 0])})
    assert short.tolist() == [1, 1]


def test_only_positive_frames_get_the_condition_and_some_of_them_lose_it():
    keys, ctx = torch.arange(20_000), SimpleNamespace(sum=torch.sum, log=lambda *_: None)
    batch = {"key": keys, "positive": keys % 2 == 0, "obs": {}, "weight": torch.ones(len(keys))}
    batch["mask"] = torch.ones(len(keys), 1, dtype=torch.bool)
    prepared = Cfg(Cfg.Config(condition_dropout=0.25)).prepare(batch, ctx)
    told = prepared["obs"]["positive"]
    assert not told[1::2].any() and prepared["weight"].all()
    assert told[::2].float().mean() == pytest.approx(0.75, abs=0.015)
    assert Rng(keys[told]).uniform().mean() == pytest.approx(0.5, abs=0.015)  # the flow's time
    assert torch.equal(
        Cfg(Cfg.Config(condition_dropout=0)).prepare(batch, ctx)["obs"]["positive"],
        batch["positive"],
    )
