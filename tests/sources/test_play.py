import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support.envs import Counter, Target
from support.runs import rollouts, vector

from etude.sources.play import play


def scores(env, episodes, count=2, max_steps=100):
    envs = vector(env, count)
    return play(envs, rollouts(envs, 1)[0].acting, episodes, max_steps=max_steps)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_short_episodes_are_not_favoured(mode):
    def uneven():
        return SyncVectorEnv([lambda: Counter(1), lambda: Counter(9)], autoreset_mode=mode)

    assert sorted(scores(uneven, 10).rewards) == [1] * 5 + [9] * 5


@pytest.mark.parametrize("episodes", [1, 4, 7])
def test_exactly_the_episodes_asked_for_are_run(episodes):
    assert scores(Counter, episodes, count=3).rewards == [3] * episodes


def test_success_at_any_step_counts():
    assert 0 < scores(Target, 40).summary()["success"] < 1  # it is reported only at step 3 of 7
    assert "success" not in scores(Counter, 2).summary()


def test_an_endless_episode_is_cut_with_a_warning(capsys):
    assert scores(lambda: Counter(-1), 5, max_steps=8).rewards == [8] * 5
    assert "5 evaluation episodes had not ended" in capsys.readouterr().err
