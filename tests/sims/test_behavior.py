"""The stand-in follows StanfordVL/BEHAVIOR-1K, under OmniGibson/omnigibson: learning/eval.py at
44e9263, learning/utils/eval_utils.py at 51f38a2, envs/env_base.py at 043a41f and
termination_conditions/timeout.py at 301706d.
"""

import contextlib
import json
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import isaac
from support.sims import assert_conforms, played, scenes

from etude import InputError
from etude.sims.behavior import Behavior

ID = "behavior/picking_up_trash"
LINKS = {"head": "zed", "left_wrist": "left_realsense", "right_wrist": "right_realsense"}
SENSORS = {camera: f"robot_r1:{link}_link:Camera:0" for camera, link in LINKS.items()}
FORWARD = [1] + [0] * 22


class Sim:
    """What a camera shows is three renders behind the physics."""

    def __init__(self):
        self.envs, self.renders, self.on_step = [], 0, True

    @contextlib.contextmanager
    def render_on_step(self, value):
        self.on_step = value
        yield
        self.on_step = True

    def render(self):
        self.renders += 1
        for env in self.envs:
            env.shown = [*env.shown[1:], float(env.proprio[140])]


class Environment:
    """The robot starts at a thousandth of the instance's number, and must drive past 0.5."""

    def __init__(self, sim, max_steps):
        self.sim, self.max_steps, self.instance, self.shown = sim, max_steps, 0, [0] * 3
        self.robot = SimpleNamespace(name="robot_r1", action_space=gym.spaces.Box(-3, 3, (23,)))
        self.robot.sensors = {
            name: SimpleNamespace(image_height=224, image_width=224) for name in SENSORS.values()
        }
        sim.envs.append(self)
        self.load_observation_space()

    def load_observation_space(self):
        self.shapes = {n: (s.image_height, s.image_width) for n, s in self.robot.sensors.items()}

    def get_obs(self):
        frames = {n: isaac.picture(self.shown[0], shape, 4) for n, shape in self.shapes.items()}
        seen = {name: {"rgb": torch.as_tensor(frame)} for name, frame in frames.items()}
        return {"robot_r1": seen | {"proprio": self.proprio.clone()}}, {}

    def reset(self, get_obs=True):
        self.proprio, self.steps = torch.zeros(256), 0
        self.proprio[140] = self.instance / 1000
        return self.get_obs()

    def step(self, action, n_render_iterations=1):
        self.proprio[140] += 0.1 * action[0]
        self.proprio[193:195] = 0.025 * (1 + action[14])
        late, self.steps = self.steps >= self.max_steps, self.steps + 1
        if self.sim.on_step:
            self.sim.render()
        won = bool(self.proprio[140] > 0.5)
        info = {"done": {"success": won}}
        return self.get_obs()[0], float(won), won, late, info

    def close(self):
        self.sim.envs.remove(self)


@pytest.fixture(autouse=True)
def sim(monkeypatch, tmp_path):
    sim, settings = Sim(), SimpleNamespace(DATA_PATH=str(tmp_path), HEADLESS=False)

    class Evaluator:
        def __init__(self, cfg):
            assert settings.HEADLESS and cfg.robot.type == "R1Pro"
            self.human_stats = {"length": 10.3}
            self.env = Environment(sim, cfg.max_steps or 20)
            self.policy, self.robot = self.load_policy(), self.env.robot
            self.metrics = self.load_metrics()
            self.env.reset()
            self.policy.reset()

        def load_task_instance(self, instance_id, test_hidden=False):
            self.env.instance = instance_id

    folder = tmp_path / "2025-challenge-task-instances/metadata"
    folder.mkdir(parents=True)
    tested = ", ".join(map(str, range(220, 200, -1)))
    rows = ["Task ID,Task,IDs", '0,turning_on_radio,"301"', f'1,picking_up_trash,"{tested}"']
    (folder / "test_instances.csv").write_text("\n".join(rows))
    demos = [json.dumps({"episode_index": index}) for index in (990, 10010, 10020, 11500)]
    (folder / "episodes.jsonl").write_text("\n".join(demos))
    stated = {
        "TASK_NAMES_TO_INDICES": {"turning_on_radio": 0, "picking_up_trash": 1},
        "ROBOT_CAMERA_NAMES": {"R1Pro": {c: f"robot_r1::{name}" for c, name in SENSORS.items()}},
        "PROPRIOCEPTION_INDICES": {
            "R1Pro": {"joint_qpos": np.s_[:28], "base_qvel": np.s_[253:256]}
        },
    }
    isaac.in_this_process(monkeypatch, Behavior)
    monkeypatch.setattr("etude.envs.simulators.is_here", lambda adapter: True)
    isaac.provide(
        monkeypatch,
        {
            "omnigibson": {"sim": sim},
            "omnigibson.macros": {"gm": settings},
            "omnigibson.learning.eval": {"Evaluator": Evaluator},
            "omnigibson.learning.utils.eval_utils": stated,
        },
    )
    return sim


def test_it_conforms():
    assert_conforms(ID, size=32, unchecked=["images"])


def test_ten_test_instances_are_official_and_training_takes_those_of_the_demonstrations():
    with scenes(ID, size=16, cameras=[]) as opened:

        def instance(seed):
            return round(played(opened, seed, [])["state"][0, 140] * 1000)

        facts = opened.simulator.facts
        assert (facts.official, facts.limits) == ([10], [21])
        assert [instance(~0), instance(~9)] == [220, 211]
        assert {instance(seed) for seed in range(0, 200, 4)} == {1, 2, 150}


def test_success_ends_an_episode_whose_last_frame_alone_is_drawn(sim):
    with scenes(ID, size=32) as opened:
        played(opened, ~0, [])
        sim.renders = 0
        report = opened.run(np.array([0]), np.float32([[FORWARD] * 5]))
        assert opened.simulator.observe(np.array([0]))["instruction"] == ["picking up trash"]
    assert report["rewards"].tolist() == [[0, 0, 1, 0, 0]] and sim.renders == 3
    assert report["terminated"][0] and report["success"][0] == 1
    frame = report["obs"]["images"]["head"][0]
    np.testing.assert_allclose(frame, isaac.picture(0.52, (32, 32)), atol=1)


def test_an_episode_is_as_long_as_in_the_evaluator(sim):
    theirs = Environment(sim, int(2 * 10.3))
    theirs.reset()
    while not theirs.step(torch.zeros(23))[3]:
        pass
    with scenes(ID, size=16) as opened:
        played(opened, 0, [])
        report = opened.run(np.array([0]), np.zeros((1, 40, 23), np.float32))
    assert report["mask"].sum() == theirs.steps


def test_a_users_limit_may_pass_the_benchmarks():
    with scenes(ID, size=16, keys={"max_episode_steps": 30}) as opened:
        played(opened, 0, [])
        assert opened.run(np.array([0]), np.zeros((1, 40, 23), np.float32))["mask"].sum() == 30


def test_the_full_sizes_are_those_of_the_demonstrations():
    cameras = Behavior("picking_up_trash", 1, size=None).facts.body["cameras"]
    assert cameras == {"head": [720, 720], "left_wrist": [480, 480], "right_wrist": [480, 480]}


def test_a_wrong_name_and_missing_instances_say_what_to_do(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'turning_on_radio'"):
        scenes("behavior/turn_on_radio")
    next(tmp_path.rglob("episodes.jsonl")).unlink()
    with pytest.raises(InputError, match="download_2025_challenge_task_instances"):
        scenes(ID)
