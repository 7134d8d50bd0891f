import pytest

from etude.core.scores import Scores, mean_interval, share_interval


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (8, 2.365), (30, 2.045), (100, 1.984)])
def test_the_mean_has_students_interval(count, t):
    # Alternating ±1 has a standard error of 1 / sqrt(count - 1); t is from the printed table.
    half = t / (count - 1) ** 0.5
    assert mean_interval([1, -1] * (count // 2)) == pytest.approx([-half, half], rel=1e-3)


def test_a_share_has_wilsons_interval():
    assert share_interval(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)
    assert share_interval(1.0, 10) == pytest.approx([0.7225, 1.0], abs=1e-4)


def test_one_episode_gives_no_interval():
    assert Scores([3.0]).summary() == {"episodes": 1, "reward": 3.0, "reward_ci": None}


def test_repeating_a_problem_does_not_narrow_the_interval():
    once = Scores([0, 1, 1], [0, 1, 1], [0, 1, 2]).summary()
    assert Scores([0, 1, 1] * 4, [0, 1, 1] * 4, [0, 1, 2] * 4).summary() == once | {"episodes": 12}
