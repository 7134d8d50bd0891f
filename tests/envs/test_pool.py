import os
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from support.runs import rollouts, train, vector

from etude.envs import pool


@pytest.mark.parametrize("env_id", pool.PREFERRED)
def test_envpool_has_gymnasiums_dynamics_wherever_auto_takes_it(env_id):
    envs, env = vector(id=env_id, count=1), gym.make(env_id).unwrapped
    assert isinstance(envs, pool.PoolEnvs)
    assert envs.single_action_space == env.action_space
    first = envs.reset()[0][0]
    env.reset(seed=0)
    env.set_state(np.r_[0, first[: env.model.nq - 1]], first[env.model.nq - 1 :])
    for action in np.random.default_rng(0).uniform(-0.3, 0.3, (12, *env.action_space.shape)):
        action = action.astype(np.float32)
        (obs, reward, *_), expected = envs.step(action[None]), env.step(action)
        np.testing.assert_allclose(obs[0], expected[0], atol=1e-3)
        assert reward[0] == pytest.approx(expected[1], abs=1e-3)


def test_mujoco_trains_through_gymnasium_too():
    result = train({"env.id": "Hopper-v5", "env.engine": "gymnasium", "eval.episodes": 2})
    assert "engine: gymnasium" in Path("run/config.yaml").read_text()
    assert result.summary["steps"] == 6 * 64 and result.summary["eval"]["reward"] > 0


def test_a_time_limit_keeps_the_final_observation_and_resets_in_the_same_step():
    short, long = (vector(id="HalfCheetah-v5", max_episode_steps=n) for n in (3, 9))
    short.reset(), long.reset()
    for step in range(1, 7):
        obs, _, terminated, truncated, info = short.step(np.ones((2, 6), np.float32))
        assert truncated.tolist() == [step % 3 == 0] * 2 and not terminated.any()
        if step <= 3:
            unbroken = long.step(np.ones((2, 6), np.float32))[0]
        if step == 3:
            assert np.array_equal(np.stack(info["final_obs"]), unbroken)
            assert np.abs(obs).max() < 1 < np.abs(unbroken).max()


@pytest.mark.parametrize("env_id", ["Hopper-v5", "metaworld/reach-v3"])
def test_episodes_are_rebuilt_exactly_across_pools(env_id, capsys):
    sources = []
    for _ in range(2):
        envs = vector(id=env_id, count=3, max_episode_steps=25)
        envs.span = 2
        sources.append(rollouts(envs, length=43)[0])
    first, second = sources
    first.collect(0), first.collect(0), first.collect(0)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.collect(0), first.collect(0), rtol=0, atol=0)
    assert first.episodes.number.min() > 4 and 0 not in first.envs._pools
    assert "afresh" not in capsys.readouterr().err


def test_metaworld_shows_its_goal_reports_success_and_draws():
    goals = vector(id="metaworld/window-open-v3").reset()[0][:, -3:]
    assert goals.all(1).all() and not np.array_equal(*goals)
    settings = {"env.max_episode_steps": 4, "eval.episodes": 2, "eval.video": True}
    result = train({"env.id": "metaworld/window-open-v3", "train.iterations": 1} | settings)
    assert result.summary["eval"]["success"] == 0
    if "CI" in os.environ or Path("run/episode.gif").exists():  # it needs OpenGL
        assert imageio.imread("run/episode.gif")[0].std() > 10


def test_where_nothing_can_render_it_says_what_to_install_and_succeeds(monkeypatch, capsys):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", "none.json")
    monkeypatch.delenv("DISPLAY", raising=False)
    result = train({"env.id": "Hopper-v5", "eval.episodes": 1, "eval.video": True})
    drawn = Path("run/episode.gif").exists()  # macOS draws without EGL
    assert result.finished and drawn != ("apt install libegl1" in capsys.readouterr().err)
    assert not drawn or os.uname().sysname == "Darwin"


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "Hopper-v5", "metaworld/reach-v3", "MiniGrid-Empty-5x5-v0"]
)
def test_stepping_directly_gives_what_envpools_own_step_does(env_id):
    own, other = (pool.make_pool(env_id, [1, 2], 1, max_episode_steps=30) for _ in range(2))
    step, ends = pool.stepping(other), 0
    own.reset(), other.reset(), own.action_space.seed(0)
    for _ in range(40):
        actions = np.array([own.action_space.sample() for _ in range(2)])
        *expected, info = own.step(actions)
        np.testing.assert_equal(list(step(actions)), [*expected, pool.success_of(info)])
        ends += np.sum(expected[2] | expected[3])
    assert ends > 1
