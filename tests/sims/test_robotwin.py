"""Against a stand-in for RoboTwin 2.0.

The task follows envs/_base_task.py and envs/open_laptop.py as rlinf-robotwin-runtime 0.1.3 ships
them, and the folders are those that script/eval_policy.py reads.
"""

import sys
from types import SimpleNamespace as Bag

import numpy as np
import pytest
from support.fake_packages import provide, spot
from support.sims import assert_conforms, played, scenes, tinted

from etude import InputError
from etude.sims.robotwin import RoboTwin

ROW = np.zeros(1, np.int64)
FILES = {
    "task_config/_eval_step_limit.yml": "{open_laptop: 700, click_bell: 400}",
    "task_config/_camera_config.yml": "{D435: {w: 320, h: 240}, L515: {w: 320, h: 180}}",
    "task_config/demo_clean.yml": "{embodiment: [aloha-agilex], clear_cache_freq: 5, "
    "camera: {head_camera_type: D435, wrist_camera_type: L515}}",
    "assets/embodiments/aloha-agilex/config.yml": "{urdf_path: arx5.urdf}",
}


class Task:
    """Of four seeds in a row, one is unstable and the expert fails one."""

    def setup_demo(self, is_test=False, **kwags):
        assert kwags["left_embodiment_config"] == {"urdf_path": "arx5.urdf"}
        assert kwags["dual_arm_embodied"] and kwags["render_freq"] == 0
        self.seed, self.joints = kwags["seed"], np.array(([0.0] * 6 + [1.0]) * 2)
        self.step_lim, self.take_action_cnt = 700 if kwags["eval_mode"] else None, 0
        self.plan_success, self.eval_success = True, False
        self.robot = Bag(
            get_left_arm_jointState=lambda: list(self.joints[:7]),
            get_right_arm_jointState=lambda: list(self.joints[7:]),
        )
        if self.seed % 4 == 0:
            raise RuntimeError("Objects is unstable")

    def play_once(self):
        self.log.tried.append(self.seed)
        self.arm_tag, self.plan_success = "left" if self.seed % 2 else "right", self.seed % 4 != 1
        self.joints[:] = 1
        return {"info": {"{A}": f"laptop {self.seed}"}}

    def check_success(self):
        return self.joints[{"left": 0, "right": 7}[self.arm_tag]] > 0.9

    def take_action(self, action, action_type="qpos"):
        if self.take_action_cnt != self.step_lim and not self.eval_success:
            self.take_action_cnt, self.joints = self.take_action_cnt + 1, np.array(action)
            self.eval_success = self.check_success()

    def get_obs(self):
        self.log.frames += 1
        heights = {"head_camera": 240, "left_camera": 180, "right_camera": 180}
        up = self.seed % 7 / 7
        frames = {c: {"rgb": tinted(spot(h, 320, up))} for c, h in heights.items()}
        return {"observation": frames}

    def close_env(self, clear_cache=False):
        self.robot = None


def generate_episode_descriptions(task_name, episodes, max_descriptions=1000000):
    """description/utils/generate_episode_instructions.py"""
    return [{kind: [f"{kind} {e['{A}']}"] for kind in ("seen", "unseen")} for e in episodes]


@pytest.fixture
def log(monkeypatch, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(RoboTwin, "alone", False)
    monkeypatch.setattr(Task, "log", Bag(tried=[], frames=0), raising=False)
    describe = {"generate_episode_descriptions": generate_episode_descriptions}
    modules = {"envs.open_laptop": {"open_laptop": Task}, "generate_episode_instructions": describe}
    provide(monkeypatch, modules | {"sapien": {}})
    return Task.log


def test_it_conforms(log):
    assert_conforms("robotwin/open_laptop", unchecked=["images"], root=".")


def test_official_starts_are_the_seeds_that_the_expert_solves(log):
    with scenes("robotwin/all", 3, root=".") as opened:
        facts = opened.simulator.facts
        assert (facts.limits, facts.official) == ([700, 400], [100, 100])
        rows = np.arange(3)
        opened.start(rows, ~np.array([2, 0, 1]), 0 * rows)
        assert log.frames == 3
        texts = opened.simulator.observe(rows)["instruction"]
        # Slots 1 and 2 never ran the expert, and need the arm that it chose.
        right_arm = np.float32([[[0] * 7 + [1] * 7]] * 3)
        report = opened.run(rows, right_arm)
    assert texts == [f"unseen laptop {seed}" for seed in (100006, 100002, 100003)]
    assert log.tried == [100001, 100002, 100003, 100005, 100006]
    assert report["rewards"][:, 0].tolist() == report["success"].tolist() == [1, 1, 0]
    assert report["terminated"].tolist() == [True, True, False]


def test_other_seeds_have_the_wording_of_training_and_one_search_for_a_group(log):
    with scenes("robotwin/open_laptop", root=".") as opened:
        played(opened, 100002, [])
        tried = list(log.tried)
        played(opened, 100002, [])
        assert opened.simulator.observe(ROW)["instruction"] == [f"seen laptop {tried[-1]}"]
    assert log.tried == tried and min(tried) >= 10**7


def test_each_camera_is_as_upstream_draws_it(log):
    with scenes("robotwin/open_laptop", root=".") as opened:
        found = played(opened, ~1, [])
    for camera, height in (("head_camera", 240), ("left_camera", 180), ("right_camera", 180)):
        np.testing.assert_array_equal(found[camera][0], tinted(spot(height, 320, 100003 % 7 / 7)))


def test_a_longer_limit_is_not_cut_short(log):
    with scenes("robotwin/open_laptop", root=".", cameras=[], keys={"max_episode_steps": 800}) as s:
        played(s, ~0, [])
        report = s.run(ROW, np.float32([[[0] * 14] * 700 + [[1] * 14]]))
    assert report["success"].tolist() == [1]


def test_a_broken_expert_is_reported(log, monkeypatch):
    monkeypatch.setattr(Task, "setup_demo", lambda *_, **__: 1 / 0)
    with (
        scenes("robotwin/open_laptop", root=".") as opened,
        pytest.raises(InputError, match=r"100 times in a row.*ZeroDivisionError"),
    ):
        played(opened, ~0, [])


def test_what_is_missing_comes_with_its_command(log, tmp_path):
    with pytest.raises(InputError, match="git clone"):
        scenes("robotwin/open_laptop")
    (tmp_path / "assets/embodiments/aloha-agilex/config.yml").unlink()
    with pytest.raises(InputError, match=r"no assets.*_download_assets\.sh"):
        scenes("robotwin/open_laptop", root=".")
