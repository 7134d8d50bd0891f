import json
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support.gym_sims import assert_same, stand_in
from support.sims import assert_conforms, played, python_of, scenes, upstream

import etude
from etude import InputError

ACTIONS = np.random.default_rng(0).uniform(50, 450, (30, 2))


class Disc(gym.Env):
    """After gym_pusht/envs/pusht.py of gym-pusht 0.1.8. It succeeds at the right edge."""

    action_space = gym.spaces.Box(0, 512, (2,))
    observation_space = gym.spaces.Box(0, 512, (5,), np.float64)

    def __init__(self, obs_type="state", observation_width=96, observation_height=96):
        self.shape = observation_height, observation_width

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        drawn = self.np_random.uniform(200, 300, 5)
        self.state = np.array((options or {}).get("reset_to_state", drawn))
        return self.state.copy(), {"is_success": False}

    def step(self, action):
        self.state[:2] += (action - self.state[:2]) / 10
        won = self.state[0] > 500
        return self.state.copy(), self.state[0] / 512, won, False, {"is_success": won}

    def _render(self, visualize=False):
        rows = np.linspace(0, 512, self.shape[0])[:, None, None]
        return np.uint8(255 * np.exp(-(((rows - self.state[1]) / 60) ** 2)) * np.ones((96, 3)))


@pytest.fixture
def disc(monkeypatch):
    stand_in(monkeypatch, "gym_pusht", {"gym_pusht/PushT-v0": (Disc, 300)})


def test_the_stand_in_conforms(disc):
    assert_conforms("pusht", unchecked=["gripper"])


def test_lerobots_seeds_are_kept_for_the_official_states(disc):
    with scenes("pusht/PushT-v0", cameras=[]) as opened:
        assert (opened.simulator.facts.official, opened.simulator.facts.limits) == ([500], [300])
        official, other = (played(opened, seed, [])["state"][0] for seed in (~7, 1007))
    np.testing.assert_array_equal(official, np.float32(Disc().reset(seed=1007)[0]))
    assert (official != other).all()


def test_diffusion_policys_states_are_drawn_as_in_its_pusht_env(disc):
    rng = np.random.RandomState(100_049)
    places = [rng.randint(*span) for span in ((50, 450), (50, 450), (100, 400), (100, 400))]
    with scenes("pusht", cameras=[], protocol="diffusion-policy") as opened:
        assert opened.simulator.facts.official == [50]
        state = played(opened, ~49, [])["state"][0]
    np.testing.assert_allclose(state, [*places, (2 * rng.randn() - 1) * np.pi], rtol=1e-6)


@pytest.mark.parametrize(
    ("env_id", "options", "words"),
    [
        ("pusht/PushT-v1", {}, "Did you mean 'PushT-v0'"),
        ("pusht", {"keypoints": True}, r"cameras=\[\]"),
        ("pusht", {"keypoints": "no"}, "neither true nor false"),
    ],
)
def test_wrong_settings_are_refused(disc, env_id, options, words):
    with pytest.raises(InputError, match=words):
        scenes(env_id, **options)


@pytest.mark.sims
def test_the_package_conforms():
    assert_conforms("pusht", python_of("pusht"), unchecked=["gripper"])


@pytest.mark.sims
@pytest.mark.parametrize(
    ("obs_type", "options", "ours", "theirs"),
    [
        ("pixels_agent_pos", {}, ~499, 1499),
        ("state", {"cameras": []}, 3, 3),
        ("environment_state_agent_pos", {"cameras": [], "keypoints": True}, ~0, 1000),
    ],
)
def test_episodes_are_the_packages(obs_type, options, ours, theirs):
    python, given = python_of("pusht"), {"obs_type": obs_type, "reset": {"seed": theirs}}
    with scenes("pusht", python=python, **options) as opened:
        found = played(opened, ours, ACTIONS)
    assert_same(found, upstream(python, "pusht_episode.py", actions=ACTIONS, **given))


PUSH_HOME = """
import sys
import numpy as np
sys.path.append(sys.argv[1])
from sims.pusht import PushT

world, row, stem = PushT("", 1), np.zeros(1, int), np.array([-1, 1]) / 2**0.5
world.reset(row, row, row)
env = world.scenes(row)[0].core
env.block.angle = np.pi / 4
env.block.position, env.agent.position = list(256 - 30 * stem), list(256 - 50 * stem)
steps = [world.step(row, 256 + stem[None] * place) for place in range(-50, -13)]
print(np.float64(steps)[:, :, 0].tolist())
"""


@pytest.mark.sims
def test_pushing_the_t_home_succeeds():
    command = [python_of("pusht"), "-I", "-c", PUSH_HOME, Path(etude.__file__).parent]
    reward, terminated, _, success = np.transpose(json.loads(subprocess.check_output(command)))
    assert reward[0] < 0.6 and not success[0] and success.any()
    np.testing.assert_array_equal(success, reward == 1)
    np.testing.assert_array_equal(success, terminated)
