"""Against a stand-in for mees/calvin at fa03f01, with its submodule calvin_env at 1431a46."""

import contextlib
import sys
from types import SimpleNamespace as Bag

import numpy as np
import pytest
from support.fake_packages import provide, spot
from support.sims import assert_conforms, played, scenes, tinted

from etude import InputError
from etude.sims.calvin import Calvin

UP, DOWN, STILL = [0, 0, 1, 0, 0, 0, 0.2], [0, 0, -1, 0, 0, 0, 0.2], [0] * 7
CHAIN = ("rise", "sink", "rise", "sink", "rise")
START = {"red_block": "table", "blue_block": "slider_left", "pink_block": "slider_right"}
# calvin_env/conf/scene/calvin_scene_*.yaml: the order of the blocks, and the surfaces' x
TABLES = {
    "C": (("blue", "red", "pink"), ((0.0, 0.35), (-0.12, 0.06), (0.15, 0.3))),
    "D": (("red", "blue", "pink"), ((0.0, 0.35), (-0.32, -0.16), (-0.05, 0.13))),
}


class Robot:
    """calvin_env/robot/robot.py"""

    def __init__(self, cid):
        self.cid, self.gripper_action = cid, 1
        self.add_base_cylinder()

    def add_base_cylinder(self):
        bullet = sys.modules["calvin_env.robot.robot"].p
        bullet.createMultiBody(baseVisualShapeIndex=bullet.createVisualShape())


class Env:
    """calvin_env/envs/play_table_env.py"""

    def __init__(self, settings, log, use_egl):
        self.robot, self.log = Robot(len(log.pedestals)), log
        self.robot.reset = lambda state: setattr(self, "robot_obs", state.copy())
        self.egl = use_egl and self.robot.cid == 0  # the plugin is loaded without naming a client
        blocks, spans = TABLES[settings["scene"][-1]]
        places = zip(("table", "slider_left", "slider_right"), spans, strict=True)
        self.scene = Bag(
            surfaces={place: [[x, 0, 0.46] for x in span] for place, span in places},
            movable_objects=[Bag(name=f"block_{colour}") for colour in blocks],
            reset=lambda state: setattr(self, "scene_obs", state.copy()),
            buttons=[Bag(prev_is_pressed=False)],
        )
        self.cameras = [self.camera(name, settings) for name in ("static", "gripper")]

    def camera(self, name, settings):
        def render():
            self.log.frames += 1
            size = [int(settings[f"cameras.{name}.{side}"]) for side in ("height", "width")]
            return tinted(spot(*size, self.robot_obs[2])) // (1 + self.egl), np.zeros(size)

        return Bag(name=name, render=render)

    def get_obs(self):
        return {
            "rgb_obs": {f"rgb_{camera.name}": camera.render()[0] for camera in self.cameras},
            "robot_obs": np.append(self.robot_obs[:14], self.robot.gripper_action),
            "scene_obs": self.scene_obs.copy(),
        }

    def get_info(self):
        return {"robot_info": {"tcp_pos": tuple(self.robot_obs[:3])}, "scene_info": {}}

    def reset(self, robot_obs=None, scene_obs=None):
        self.scene.reset(scene_obs)
        self.robot.reset(robot_obs)
        return self.get_obs()

    def step(self, action):
        assert action[6] in (-1, 1)
        action[:3] *= 0.02
        self.robot_obs[:3] += action[:3]
        self.robot.gripper_action, self.robot_obs[6] = action[6], 0.08 * (action[6] == 1)
        return self.get_obs(), 0, False, self.get_info()

    def close(self):
        self.log.closed += 1


def get_task_info_for_set(start_info, end_info, task_filter):
    """calvin_env/envs/tasks.py: a task is a change between two moments."""
    gain = end_info["robot_info"]["tcp_pos"][2] - start_info["robot_info"]["tcp_pos"][2]
    return {task for task, done in (("rise", gain > 0.03), ("sink", gain < -0.03)) if done} & (
        task_filter
    )


def get_env_state_for_initial_condition(initial_condition):
    """calvin_agent/evaluation/utils.py"""
    robot, scene = np.zeros(15), np.zeros(24)
    robot[[2, 6, 14]], scene[11::6] = (0.5, 0.08, 1), np.pi / 2
    places = {"table": 0.05, "slider_left": -0.24, "slider_right": 0.07}
    scene[6::6] = [places[initial_condition[block]] for block in START]
    return robot, scene


@pytest.fixture
def log(monkeypatch, tmp_path):
    log = Bag(pedestals=[], frames=0, closed=0)
    monkeypatch.setattr(Calvin, "alone", False)
    (tmp_path / "conf").mkdir()

    def instantiate(config, **given):
        if config == "rules":
            return Bag(get_task_info_for_set=get_task_info_for_set)
        assert given["use_scene_info"]
        return Env(config, log, given["use_egl"])

    def load(path):
        texts = {"rise": ["go up"], "sink": ["go down"]}
        return {"new_playtable_validation.yaml": texts, "new_playtable_tasks.yaml": "rules"}[
            path.name
        ]

    bullet = Bag(
        createVisualShape=lambda physicsClientId=0: 0,
        createMultiBody=lambda physicsClientId=0, **_: log.pedestals.append(physicsClientId),
    )
    modules = {
        "calvin_env": {"__file__": tmp_path / "calvin_env/__init__.py"},
        "calvin_env.robot.robot": {"p": bullet, "Robot": Robot},
        "calvin_env.camera.gripper_camera": {"p": bullet},
        "calvin_agent": {"__file__": tmp_path / "calvin_agent/__init__.py"},
        "calvin_agent.evaluation.utils": {
            "temp_seed": contextlib.nullcontext,
            "get_env_state_for_initial_condition": get_env_state_for_initial_condition,
        },
        "calvin_agent.evaluation.multistep_sequences": {
            "get_sequences": lambda count: (
                [(START, CHAIN[1:] + CHAIN[:1])] + [(START, CHAIN)] * 999
            ),
            "get_sequences_for_state2": lambda args: [np.array(CHAIN)] * args[1],
        },
        "hydra": {
            "initialize_config_dir": lambda config_dir: contextlib.nullcontext(),
            "compose": lambda name, overrides: Bag(env=dict(o.split("=") for o in overrides)),
            "utils": Bag(instantiate=instantiate),
        },
        "omegaconf": {"OmegaConf": Bag(load=load)},
    }
    provide(monkeypatch, modules)
    return log


@pytest.mark.parametrize(("renderer", "count"), [("tiny", 2), ("egl", 3)])
def test_it_conforms_and_each_scene_has_its_pedestal(log, renderer, count):
    assert_conforms("calvin/D", size=32, renderer=renderer)
    assert (log.pedestals, log.closed) == ([*range(count)], count)


def test_egl_refuses_several_tables(log):
    with pytest.raises(InputError, match="renderer=tiny"):
        scenes("calvin/ABC")


def test_each_subtask_counts_from_the_end_of_the_last(log):
    with scenes("calvin/D") as opened:
        facts = opened.simulator.facts
        assert (facts.limits, facts.official) == ([1800], [1000])
        assert opened.embodiment.cameras == {"gripper": [84, 84], "static": [200, 200]}
        found = played(opened, ~999, [UP, UP, DOWN, DOWN] * 2 + [UP, UP])
    assert found["reward"].tolist() == [0, 1] * 5
    assert found["success"].tolist() == found["terminated"].tolist() == [0] * 9 + [1]


def test_a_subtask_brings_its_own_instruction_and_steps(log):
    row = np.zeros(1, np.int64)
    with scenes("calvin/D", subtask_steps=3, cameras=["static"]) as opened:
        for seed, actions, text in (
            (~0, [], "go down"),
            (~1, [], "go up"),
            (~1, [UP] * 2, "go down"),
        ):
            played(opened, seed, actions)
            assert opened.simulator.observe(row)["instruction"] == [text]
        log.frames = 0
        report = opened.run(row, np.float32([[STILL] * 4]))
    assert report["mask"].tolist() == [[True, True, True, False]]
    assert (report["truncated"][0], report["success"][0], log.frames) == (True, 0, 1)
    assert report["obs"]["state"][0, 14] == -1
    frame, height = report["obs"]["images"]["static"][0], report["obs"]["state"][0, 2]
    np.testing.assert_allclose(frame, tinted(spot(*frame.shape[:2], height)) // 2, atol=1)


def test_blocks_are_placed_for_each_table_and_turned_by_other_seeds(log):
    with scenes("calvin/D,C", cameras=[]) as opened:
        on_d, on_c, drawn = (
            played(opened, *case)["state"][0] for case in [(~0, [], 0), (~0, [], 1), (4, [], 0)]
        )
    np.testing.assert_allclose(on_d[21::6], [0.05, -0.24, 0.07], atol=1e-6)
    np.testing.assert_allclose(on_c[21::6], [-0.03, 0.05, 0.255], atol=1e-6)
    turned = abs(drawn[26::6] - on_d[26::6])
    assert turned.min() > 0 and turned.max() < np.pi / 8


def test_a_missing_package_gives_the_commands(log, monkeypatch):
    monkeypatch.delitem(sys.modules, "calvin_agent")
    with pytest.raises(InputError, match="git clone --recurse-submodules"):
        scenes("calvin/D")
