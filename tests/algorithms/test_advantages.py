from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.algorithms.advantages import gae, group_relative


def estimate(rows, gamma, gae_lambda):
    names = ("reward", "value", "next_value", "terminated", "last")
    batch = {
        name: torch.tensor(column)
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
    return gae(batch, SimpleNamespace(gamma=gamma, gae_lambda=gae_lambda)).tolist()


def test_gae_by_hand():
    # Errors: 1 + 0.5·4 - 2 = 1, then 0 + 0.5·6 - 4 = -1, then 3 - 6 = -3. Each step back: × 0.25.
    rows = [
        (1.0, 2.0, 4.0, False, False),
        (0.0, 4.0, 6.0, False, False),
        (3.0, 6.0, 9.0, True, True),
    ]
    assert estimate(rows, 0.5, 0.5) == [0.5625, -1.75, -3.0]


numbers = st.floats(-5, 5, width=32)
steps = st.tuples(numbers, numbers, numbers, st.sampled_from([0, 0, 0, 0, 0, 1, 2]))


@given(st.lists(steps, min_size=1, max_size=70), st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_the_backward_recursion(steps, gamma, gae_lambda):
    rows = [(r, v, n, end == 2, end > 0) for r, v, n, end in steps]
    expected, trace = [], 0.0
    for reward, value, following, terminated, last in reversed(rows):
        error = reward + (0 if terminated else gamma * following) - value
        trace = error + (0 if last else gamma * gae_lambda * trace)
        expected.insert(0, trace)
    assert estimate(rows, gamma, gae_lambda) == pytest.approx(expected, abs=1e-3)


def relative(reward, group):
    return group_relative(
        {"reward": torch.tensor(reward), "group": torch.tensor(group)}, None
    ).tolist()


def test_group_advantages_by_hand_wherever_the_rows_stand():
    found = relative([1.0, 100.0, 0.0, 0.0, 102.0, 0.0], [70, 3, 70, 70, 3, 70])
    assert found == pytest.approx([1.5, -(0.5**0.5), -0.5, -0.5, 0.5**0.5, -0.5], abs=1e-5)


@given(st.floats(-1e4, 1e4, width=32), st.integers(1, 9))
def test_equal_rewards_give_exactly_zero(reward, size):
    assert relative([reward] * size, [5] * size) == [0] * size
