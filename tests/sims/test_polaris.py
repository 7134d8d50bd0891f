"""The stand-in follows arhanjain/polaris at 2af4937, under src/polaris: utils.py, and in
environments/, manager_based_rl_splat_environment.py, droid_cfg.py and rubrics/base.py.
"""

import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import isaac
from support.sims import assert_conforms, played, scenes

from etude import InputError
from etude.sims.polaris import Polaris

ID = "polaris/DROID-FoodBussing"
STARTS = [
    {"bowl": [x, 0, 0.1, 1, 0, 0, 0], "grapes": [x, 0.2, 0.1, 1, 0, 0, 0]} for x in (0.3, 0.6)
]
OPEN, CLOSE, LIFT = [0] * 8, [0] * 7 + [0.6], [1] + [0] * 6 + [1]


class SplatEnv(gym.Env):
    """Its rubric wants the gripper closed, and then the first joint raised."""

    step_dt, shape = 1 / 15, (18, 32)

    def __init__(self, cfg, usd_file, **kwargs):
        self.cfg, self.usd_file, self.splats = cfg, usd_file, 0

    @property
    def max_episode_length(self):
        return math.ceil(self.cfg.episode_length_s / self.step_dt)

    def custom_render(self, expensive, transform_static=False):
        self.splats += expensive
        frame = isaac.picture(self.poses["bowl"][0], self.shape) * expensive
        return {"external_cam": frame, "wrist_cam": frame // 2}

    def _report(self, expensive):
        policy = {"arm_joint_pos": self.joints[:, :7], "gripper_pos": self.joints[:, 7:]}
        rubric = {"success": self.reached == 2, "progress": self.reached / 2, "metrics": {}}
        return {"policy": policy, "splat": self.custom_render(expensive)}, {"rubric": rubric}

    def reset(self, object_positions, expensive=True):
        self.poses, self.joints, self.reached, self.steps = (
            object_positions,
            torch.zeros(1, 8),
            0,
            0,
        )
        return self._report(expensive)

    def step(self, action, expensive=True):
        self.joints, self.steps = torch.cat([action[:, :7], action[:, 7:] > 0.5], 1), self.steps + 1
        if late := self.steps >= self.max_episode_length:
            self.joints, self.steps = torch.zeros(1, 8), 0
        self.reached = max(self.reached, int(self.joints[0, 7] * (1 + (self.joints[0, 0] > 0.5))))
        obs, info = self._report(expensive)
        return obs, torch.zeros(1), torch.tensor([False]), torch.tensor([late]), info


def resize_with_pad(images, height, width):
    assert images.shape[1] == width
    margin = (height - len(images)) // 2
    return np.pad(images, [(margin, margin), (0, 0), (0, 0)])


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    isaac.in_this_process(monkeypatch, Polaris)
    isaac.install(monkeypatch)
    (tmp_path / "food_bussing").mkdir()
    monkeypatch.setenv("POLARIS_DATA_PATH", str(tmp_path))
    isaac.register(
        monkeypatch,
        "DROID-FoodBussing",
        SplatEnv,
        lambda count: SimpleNamespace(episode_length_s=30),
        usd_file="scene.usda",
    )
    isaac.provide(
        monkeypatch,
        {
            "polaris.environments": {},
            "polaris.utils": {"load_eval_initial_conditions": lambda usd: ("Bus it", STARTS)},
            "openpi_client.image_tools": {"resize_with_pad": resize_with_pad},
        },
    )


def env_of(opened):
    return opened.simulator.busy[0][1].env


def test_it_conforms():
    assert_conforms(ID, size=32, unchecked=["images", "gripper"])


def test_the_return_is_the_rubrics_progress():
    with scenes(ID, size=32) as opened:
        found = played(opened, ~0, [OPEN, CLOSE, LIFT, OPEN])
    assert found["reward"].tolist() == [0, 0.5, 0.5, 0] and not found["terminated"].any()
    assert found["success"].tolist() == [0, 0, 1, 1]
    assert found["state"][:, 7].tolist() == [0, 0, 1, 1, 0]


def test_official_starts_are_upstreams_and_others_are_shifted_as_one():
    with scenes(ID, size=32) as opened:
        played(opened, ~1, [])
        assert opened.simulator.facts.official == [2] and env_of(opened).poses == STARTS[1]
        played(opened, 4, [])
        poses = np.array(list(env_of(opened).poses.values()))
    shift = min((poses - list(start.values()) for start in STARTS), key=np.linalg.norm)
    assert 0 < np.abs(shift[0, :2]).max() <= 0.02 and not shift[:, 2:].any()
    np.testing.assert_allclose(shift[0], shift[1])


def test_an_episode_draws_splats_only_when_it_is_seen_and_ends_where_it_was():
    with scenes(ID, size=32) as opened:
        played(opened, ~0, [])
        report = opened.run(np.array([0]), np.float32([[LIFT] * 460]))
        assert env_of(opened).splats == 2
    assert report["mask"].sum() == 450 and report["obs"]["state"][0].tolist() == LIFT
    frame = report["obs"]["images"]["external_cam"][0]
    np.testing.assert_array_equal(frame[7:25], isaac.picture(0.3, (18, 32)))


def test_frames_may_keep_their_size(monkeypatch):
    monkeypatch.setattr(SplatEnv, "shape", (720, 1280))
    with scenes(ID, size=None, cameras=["wrist_cam"]) as opened:
        assert opened.embodiment.cameras == {"wrist_cam": [720, 1280]}
        frames = played(opened, ~0, [])["wrist_cam"]
    np.testing.assert_array_equal(frames, [isaac.picture(0.3, (720, 1280)) // 2])


def test_a_missing_scene_and_a_wrong_name_say_what_to_do():
    with pytest.raises(InputError, match="hf download owhan/PolaRiS-Hub"):
        scenes("polaris/DROID-PanClean")
    with pytest.raises(InputError, match="Did you mean 'DROID-PanClean'"):
        scenes("polaris/PanClean")
