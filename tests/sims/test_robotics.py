import types

import gymnasium as gym
import numpy as np
import pytest
from support.gym_sims import assert_same, followed, stand_in
from support.sims import assert_conforms, played, python_of, scenes, upstream

from etude import InputError
from etude.sims.graphics import use_opengl


class Fetch(gym.Env):
    """After envs/robot_env.py of gymnasium-robotics 1.4.2. It is at its goal while it pushes."""

    action_space = observation_space = gym.spaces.Box(-1, 1, (4,))
    data, dt = types.SimpleNamespace(geom_xpos=np.zeros((1, 3))), 0.04

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(5, 6, 1)
        return self.seen(), {}

    def seen(self):
        return {"observation": [1, 2], "achieved_goal": [3], "desired_goal": self.goal}

    def step(self, action):
        return self.seen(), -1.0, False, False, self.info(action[0] > 0.9)

    def info(self, there):
        return {"is_success": np.float32(there)}


class Maze(Fetch):
    """After envs/maze/point_maze.py."""

    def __init__(self, continuing_task=True):
        self.point_env = types.SimpleNamespace(data=self.data, dt=0.01)

    def info(self, there):
        return {"success": there}


class Adroit(Fetch):
    """After envs/adroit_hand/adroit_pen.py."""

    info = Maze.info


class Kitchen(Fetch):
    """After envs/franka_kitchen/kitchen_env.py."""

    def __init__(self, tasks_to_complete):
        self.left = list(tasks_to_complete)

    def seen(self):
        goals = {"microwave": [4], "kettle": [3]}
        return {"observation": [1, 2], "achieved_goal": goals, "desired_goal": goals}

    def info(self, there):
        self.left = self.left[int(there) :]
        return {"tasks_to_complete": self.left}


@pytest.fixture
def families(monkeypatch):
    specs = {
        "FetchPush-v1": ("gymnasium_robotics.envs.fetch.push:MujocoPyFetchPushEnv", 50),
        "FetchPush-v4": (Fetch, 3),
        "PointMaze_UMaze-v3": (Maze, 300),
        "AdroitHandPen-v1": (Adroit, 200),
        "FrankaKitchen-v1": (Kitchen, 280),
    }
    stand_in(monkeypatch, "gymnasium_robotics", specs)


def test_the_stand_in_conforms(families):
    assert_conforms("robotics/PointMaze_UMaze-v3", unchecked=["images", "gripper"])


def test_goals_are_flattened_in_the_order_of_their_keys(families):
    with scenes("robotics/FrankaKitchen-v1", subtasks=["microwave", "kettle"]) as opened:
        assert played(opened, 0, [])["state"].tolist() == [[3, 4, 3, 4, 1, 2]]


@pytest.mark.parametrize(
    ("task", "there", "success"),
    [
        ("FetchPush-v4", [1, 1, 0], [0, 0, 0]),
        ("FetchPush-v4", [1, 0, 1], [0, 0, 1]),
        ("PointMaze_UMaze-v3", [0, 1], [0, 1]),
        ("AdroitHandPen-v1", [1] * 20 + [0, 1], [0] * 21 + [1]),
        ("FrankaKitchen-v1", [1, 0, 1], [0, 0, 1]),
    ],
)
def test_each_family_has_its_rule_of_success(families, task, there, success):
    with scenes(f"robotics/{task}", subtasks=["microwave", "kettle"]) as opened:
        assert played(opened, 0, np.outer(there, np.ones(4)))["success"].tolist() == success


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ("FetchPush-v1", "Did you mean 'FetchPush-v4'"),
        ("FetchPush-v4,FrankaKitchen-v1", "state_size 4 and FrankaKitchen-v1 has 6"),
    ],
)
def test_wrong_tasks_are_refused(families, tasks, words):
    with pytest.raises(InputError, match=words):
        scenes(f"robotics/{tasks}")


@pytest.mark.sims
def test_the_package_conforms():
    python = python_of("robotics")
    assert_conforms("robotics/FetchPickAndPlace-v4", python, cameras=["scene"], size=64)


@pytest.mark.sims
@pytest.mark.parametrize(
    "task",
    [
        "FetchPush-v4",
        "HandReach-v3",
        "HandManipulateBlock_BooleanTouchSensors-v1",
        "PointMaze_UMazeDense-v3",
        "AntMaze_UMaze-v5",
        "AdroitHandDoor-v1",
        "FrankaKitchen-v1",
    ],
)
def test_episodes_are_the_packages(task):
    python = python_of("robotics")
    with scenes(f"robotics/{task}", python=python, cameras=["scene"]) as opened:
        actions = np.random.default_rng(0).uniform(-1, 1, (3, opened.embodiment.action_size))
        ours = played(opened, 5, actions)
    use_opengl()
    theirs = upstream(python, "robotics_episode.py", task=task, seed=5, actions=actions, size=128)
    assert_same(ours | {"scene": ours["scene"][[0, -1]]}, theirs)


@pytest.mark.sims
def test_fetch_succeeds_only_at_its_last_step():
    def reach(report):
        state = report["obs"]["state"][0]
        return [*np.clip(10 * (state[3:6] - state[:3]), -1, 1), 0]

    with scenes("robotics/FetchReach-v4", python=python_of("robotics")) as opened:
        reports = followed(opened, 1, reach)
    assert [report["success"] for report in reports] == [0] * 49 + [1]
    assert reports[20]["rewards"] == 0


@pytest.mark.sims
def test_a_maze_that_does_not_continue_ends_with_its_success():
    def roll(report):
        place, goal, _, speed = report["obs"]["state"].reshape(4, 2)
        return np.clip(5 * (goal - place) - speed, -1, 1)

    with scenes("robotics/PointMaze_Open-v3", 1, python_of("robotics"), continuing=False) as opened:
        last = followed(opened, 1, roll)[-1]
    assert last["terminated"] and last["success"] == 1
