import sys
import types

import gymnasium as gym
import numpy as np
import pytest
from support.gym_sims import assert_same, followed, stand_in
from support.sims import assert_conforms, played, python_of, scenes, upstream

from etude import InputError
from etude.sims.graphics import use_opengl

PICK, GRIP = "franka-sim/PandaPickCube", 14


class Arm(gym.Env):
    """After envs/panda_pick_gym_env.py and wrappers/hil_wrappers.py of gym-hil 0.1.14."""

    action_space = gym.spaces.Box(np.float32([-1, -1, -1, 0]), np.float32([1, 1, 1, 2]))
    observation_space = gym.spaces.Dict(agent_pos=gym.spaces.Box(-np.inf, np.inf, (18,)))

    def __init__(self, reset_delay_seconds=1.0, reward_type="sparse", random_block_position=False):
        sys.modules["mujoco"].Renderer().render()
        self.random = random_block_position

    def reset(self, seed=None, options=None):
        place = np.random.uniform([0.3, -0.15], [0.5, 0.15]) if self.random else [0.5, 0]
        self.hand, self.cube, self.grip = np.array([0.5, 0, 0.1]), np.array([*place, 0.02]), 0
        return self.seen(), {}

    def seen(self):
        robot = np.float32([*[0] * 14, 255 * self.grip, *self.hand])
        return {"environment_state": np.float32(self.cube), "agent_pos": robot}

    def step(self, action):
        held = self.grip == 1 and np.linalg.norm(self.hand - self.cube) < 0.02
        self.hand += 0.025 * action[:3]
        self.cube += 0.025 * action[:3] * held
        self.grip, won = np.clip(self.grip + action[3] - 1, 0, 1), self.cube[2] > 0.12
        return self.seen(), float(won), won, False, {"succeed": won}


@pytest.fixture
def arm(monkeypatch):
    stand_in(monkeypatch, "gym_hil", {"gym_hil/PandaPickCube-v0": (Arm, 100)})
    monkeypatch.setitem(sys.modules, "mujoco", types.SimpleNamespace(Renderer=None))


def demonstrated(opened, seed):
    opened.advises = True
    return followed(opened, seed, lambda report: report["advice"][0])


def test_the_stand_in_conforms(arm):
    assert_conforms(PICK, unchecked=["images"])


def test_the_state_is_the_robot_and_then_the_cube(arm):
    with scenes(f"{PICK}-v0", random_cube=False) as opened:
        state = played(opened, 0, [[1, 0, -1, 2]])["state"][1]
    np.testing.assert_allclose(state[GRIP:], [255, 0.525, 0, 0.075, 0.5, 0, 0.02], rtol=1e-6)


def test_seeds_place_the_cube_and_leave_numpys_generator_alone(arm):
    before = np.random.get_state()
    with scenes(PICK) as opened:
        one, other = (played(opened, seed, [])["state"][0, -3] for seed in (1, 2))
    assert one != other
    np.testing.assert_equal(np.random.get_state(), before)


def test_the_expert_lifts_the_stand_ins_cube(arm):
    with scenes(PICK) as opened:
        assert demonstrated(opened, 0)[-1]["success"] == 1


def test_an_unknown_task_lists_the_near_ones(arm):
    with pytest.raises(InputError, match="Did you mean 'PandaPickCube'"):
        scenes("franka-sim/PickCube")


@pytest.mark.sims
def test_the_package_conforms():
    assert_conforms(PICK, python_of("franka-sim"), cameras=["front"], effects=False)


@pytest.mark.sims
def test_the_expert_lifts_the_cube_as_it_does_in_the_package():
    python = python_of("franka-sim")
    with scenes(PICK, python=python, reward="dense") as opened:
        assert [demonstrated(opened, seed)[-1]["success"] for seed in range(10)] == [1] * 10
        row = np.zeros(1, np.int64)
        actions = [opened.start(row, row, row)["advice"][0]]
        actions += [report["advice"][0] for report in demonstrated(opened, 0)[:-1]]
        ours = played(opened, 0, actions)
    assert ours["state"][[0, -1], GRIP].tolist() == [0, 255] and ours["success"][-1] == 1
    use_opengl()
    options = {"reward_type": "dense", "random_block_position": True}
    given = {"task": "PandaPickCube", "seed": 0, "actions": np.array(actions), "options": options}
    assert_same(ours, upstream(python, "franka_sim_episode.py", **given))


@pytest.mark.sims
@pytest.mark.parametrize("task", ["PandaPickCube", "PandaArrangeBoxes"])
def test_episodes_from_pixels_are_the_packages(task):
    python, actions = python_of("franka-sim"), np.random.default_rng(0).uniform(0, 1, (2, 4))
    actions[:, 3] = 2
    options = {"cameras": ["front", "wrist"], "random_cube": False}
    with scenes(f"franka-sim/{task}", python=python, **options) as opened:
        ours = played(opened, 5, actions)
    use_opengl()
    given = {"task": task, "seed": 5, "actions": actions, "options": {"image_obs": True}}
    assert_same(ours, upstream(python, "franka_sim_episode.py", **given))
