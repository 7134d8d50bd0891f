"""Against a stand-in for RoboVerseOrg/RoboVerse. Each part names its file and commit."""

from types import SimpleNamespace as Bag

import numpy as np
import pytest
from support.fake_packages import provide, spot
from support.sims import assert_conforms, played, scenes, tinted

from etude import InputError
from etude.sims import roboverse

# roboverse_pack/robots/franka_cfg.py at 0247445, with round figures for the arm
REST = {f"panda_joint{n}": n / 10 for n in range(1, 8)}
LIMITS = dict.fromkeys(REST, (-2.0, 2.0)) | {f"panda_finger_joint{n}": (0.0, 0.04) for n in (1, 2)}
REST |= {f"panda_finger_joint{n}": 0.04 for n in (1, 2)}
STILL = [0.04, 0.04, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]


class Scenario:
    """metasim/scenario/scenario.py at 09f1820"""

    def update(self, **kwargs):
        vars(self).update(kwargs)
        self.robots = [Bag(name=self.robots[0], joint_limits=LIMITS, default_joint_positions=REST)]
        return self


class Handler:
    """metasim/sim/mujoco/mujoco.py at 002433c: reading the state draws every camera."""

    def __init__(self, scenario, log):
        self.cameras, self.log = scenario.cameras, log
        self.state = {"robots": {"franka": {"dof_pos": dict.fromkeys(REST, 0.0)}}}

    def _get_states(self, env_ids=None):
        self.log.frames += [camera.pos for camera in self.cameras]
        frames = {c.name: tinted(spot(c.height, c.width, 0.8)) for c in self.cameras}
        joints = self.state["robots"]["franka"]["dof_pos"]
        objects = {
            name: Bag(
                root_state=np.array([[*thing["pos"], 1, 0, 0, 0] + [0] * 6]),
                joint_pos=np.array([[*thing["dof_pos"].values()]]) if "dof_pos" in thing else None,
            )
            for name, thing in self.state["objects"].items()
        }
        return Bag(
            objects=objects,
            robots={"franka": Bag(joint_pos=np.array([[joints[n] for n in sorted(joints)]]))},
            cameras={name: Bag(rgb=frame[None]) for name, frame in frames.items()},
        )


class Task:
    """metasim/task/base.py at 0f8d98a, and roboverse_pack/tasks/libero/libero_base.py at 014261a"""

    scenario, checker, traj_filepath, max_episode_steps = Scenario(), Bag(), "3 box", 250

    def __init__(self, scenario=None, device=None):
        assert (scenario.simulator, scenario.num_envs) == ("mujoco", 1)
        self.handler = Handler(scenario, self.log)

    def reset(self, states=None, env_ids=None):
        """The checker comes first, so it sees where the last episode has ended."""
        self.checker.first = self.handler.state["robots"]["franka"]["dof_pos"]["panda_joint1"]
        (self.handler.state,) = states
        return self.handler._get_states(), {}

    def step(self, actions):
        joints = self.handler.state["robots"]["franka"]["dof_pos"]
        joints.update(actions[0]["franka"]["dof_pos_target"])
        success = np.array([joints["panda_joint1"] > self.checker.first + 1])
        return self.handler._get_states(), np.array([0.25]), success, np.array([False]), {}

    def close(self):
        self.handler = None


class Bowl(Task):
    traj_filepath, max_episode_steps, task_desc = "1002 bowl", 300, "Put the bowl away"


class Walk(Task):
    """metasim/task/rl_task.py at 12ebb09"""


def get_traj(traj_filepath, robot, handler=None):
    """As roboverse_learn/il/runners/default_runner.py at 2f7abc0 uses it"""
    count, name = traj_filepath.split()
    hinge = {"dof_pos": {"lid": 2.0}} if name == "box" else {}
    starts = [
        {"objects": {name: {"pos": [k, 0, 0]} | hinge}, "robots": {"franka": {"dof_pos": {**REST}}}}
        for k in range(int(count))
    ]
    return starts, None, None


@pytest.fixture
def log(monkeypatch):
    monkeypatch.setattr(Task, "log", Bag(frames=[]), raising=False)
    monkeypatch.setattr(roboverse, "use_opengl", lambda needed: "")
    tasks = {"close_box": Task, "libero_90.bowl": Bowl, "walk": Walk}
    modules = {
        "metasim.task.registry": {"list_tasks": tasks.keys, "get_task_class": tasks.get},
        "metasim.task.rl_task": {"RLTaskEnv": Walk},
        "metasim.scenario.cameras": {"PinholeCameraCfg": Bag},
        "metasim.utils.demo_util": {"get_traj": get_traj},
    }
    provide(monkeypatch, modules)
    return Task.log


def test_it_conforms(log):
    assert_conforms("roboverse/close_box", unchecked=["images"], size=32)
    assert vars(Task.scenario) == vars(Task.checker) == {}


def test_starts_come_from_the_demonstrations(log):
    with scenes("roboverse/close_box,libero_90", cameras=[]) as opened:
        facts = opened.simulator.facts
        assert (facts.limits, facts.official) == ([250, 300], [3, 1000])
        played(opened, ~2, [[0] * 9])
        box, bowl, other = (
            played(opened, s, [], t)["state"][0] for s, t in [(~2, 0), (~7, 1), (7, 1)]
        )
    np.testing.assert_allclose(box, [*STILL, 2, 0, 0, 1, 0, 0, 0, 2])
    np.testing.assert_allclose(bowl, [*STILL, 7, 0, 0, 1, 0, 0, 0, 0])
    assert other[9] >= 1000 and 0 < abs(other[2:9] - STILL[2:]).max() <= 0.02


@pytest.mark.parametrize(("reward", "given"), [("success", [0, 1]), ("dense", [0.25, 0.25])])
def test_success_ends_the_episode(log, reward, given):
    with scenes("roboverse/close_box", reward=reward) as opened:
        found = played(opened, ~0, [STILL, [0, 0, 1.5, *STILL[3:]]])
    assert found["reward"].tolist() == given
    assert found["success"].tolist() == found["terminated"].tolist() == [0, 1]


def test_success_is_measured_from_the_start_of_its_own_episode(log):
    with scenes("roboverse/close_box", cameras=[]) as opened:
        played(opened, ~0, [[0, 0, -1.5, *STILL[3:]]])
        assert played(opened, ~0, [STILL])["success"].tolist() == [0]


def test_only_observations_are_drawn_and_each_task_has_its_view_and_words(log):
    rows = np.arange(2)
    with scenes("roboverse/close_box,libero_90", 2) as opened:
        opened.reset(rows, rows, rows)
        opened.step(rows, np.float32([STILL] * 2))
        seen = opened.simulator.observe(rows)
    assert seen["instruction"] == ["close box", "Put the bowl away"]
    np.testing.assert_array_equal(seen["images"]["camera0"][1], tinted(spot(256, 256, 0.8)))
    assert log.frames == [(1.5, 0, 1.5), (2, 0, 2)]


def test_a_task_that_resets_by_itself_is_refused(log):
    with pytest.raises(InputError, match="'walk' has no demonstrations"):
        scenes("roboverse/walk")
