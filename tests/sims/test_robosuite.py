"""The adapters of benchmarks on robosuite, against stand-ins.

They follow robosuite 1.4 and 1.5 (environments/base.py, utils/binding_utils.py), LIBERO at 8f1084e
and LIBERO-plus at 4976dc3 (libero/libero/__init__.py and envs/env_wrapper.py), and robocasa at v0.2
and at be22d65 (environments/kitchen/kitchen.py, utils/dataset_registry.py).
"""

import os
import pickle
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace as Names

import numpy as np
import pytest
from support.sims import assert_conforms, played, scenes

from etude import InputError
from etude.sims.base import SimError
from etude.sims.libero import axis_angle, read_states

ROW, UP = np.array([0]), [0, 0, 1, 0, 0, 0, -1]
STOVE = "KITCHEN_SCENE10_turn_on_the_stove"
PLAIN = "_view_0_0_100_0_0_initstate_0"
PLUS = [f"open_it{PLAIN}_noise_12", f"open_it_language_1{PLAIN}", "open_it_add_3", "open_it_tb_2"]


class Robosuite:
    """A hand that succeeds at a height of 1. It is drawn as a bar, with a red left edge."""

    made, current = [], None

    def __init__(self, **options):
        self.options, self.drawn, self.sent, self.filter = options, 0, [], lambda sensed: sensed
        parts = [f"{a}_{b}" for a in ("geom", "site", "cam") for b in ("xpos", "xmat")]
        self.sim = Names(
            model=None,
            data=Names(**{name: np.zeros(3) for name in parts}),
            render=self._render,
            _render_context_offscreen=Names(gl_ctx=Names(make_current=self._make_current)),
        )
        self.made.append(self)

    def _make_current(self):
        Robosuite.current = self

    def _render(self, width=None, height=None, *, camera_name=None):
        assert Robosuite.current is self
        self.drawn += 1
        height_in_rows = height * (0.3 + self.sim.data.geom_xpos[2] / 2)
        bar = 200 * np.exp(-(((np.arange(height) - height_in_rows) / 3) ** 2))
        image = np.tile(bar[:, None, None], (1, width, 3)).astype(np.uint8)
        image[:, 0] = [255, 0, 0]
        return image

    def modify_observable(self, observable_name, attribute, modifier):
        setattr(self, attribute, modifier)

    def begin(self, x):
        self.hand, self.finger, self.timestep = np.array([x, 0.0, 0.0]), 0.02, 0
        return self.sense()

    def move(self, action, grip):
        assert self.options["ignore_done"] and not self.options["use_camera_obs"]
        self.sent.append(list(action))
        self.hand, self.timestep = self.hand + action[:3] / 16, self.timestep + 1
        self.finger = np.clip(self.finger - np.sign(grip) / 100, 0, 0.04)
        return self.sense()

    def sense(self):
        self.sim.data.geom_xpos[:] = self.hand
        hand, turned = self.filter(self.hand), np.array([0.6, 0, 0, -0.8])
        seen = {"eef_pos": hand, "eef_quat": turned, "gripper_qpos": [self.finger, -self.finger]}
        seen |= {"base_to_eef_pos": hand - 1, "base_to_eef_quat": turned}
        seen |= {"base_pos": [1, 1, 1], "base_quat": [0, 0, 0, 1]}
        return {f"robot0_{key}": np.array(value) for key, value in seen.items()}

    def _check_success(self):
        return self.hand[2] >= 1

    def close(self):
        assert Robosuite.current is self


class Domain(Robosuite):
    fixtures_dict, robots = {}, [Names(gripper=Names(dof=1))]

    def reset(self):
        return self.begin(np.random.uniform())

    def step(self, action):
        return self.move(action, action[6]), float(self._check_success()), self._check_success(), {}


class ControlEnv:
    language_instruction = "as its file says"

    def __init__(self, bddl_file_name, **options):
        self.env, self.noise = Domain(**options), int(bddl_file_name.count("_noise_12")) * 12

    def set_init_state(self, init_state):
        return self.env.begin(init_state[1])

    def get_sim_state(self):
        return np.array([self.env.timestep, *self.env.hand[:2]])


class Kitchen(Robosuite):
    parts = {"right": (0, 6), "torso": (6, 7), "base": (7, 10), "right_gripper": (10, 11)}
    robots = [Names(composite_controller=Names(_action_split_indexes=parts))]

    def reset(self):
        return self.begin(self.rng.uniform())

    def get_ep_meta(self):
        return {"lang": "open the left drawer"}

    def step(self, action):
        seen, rewarded = self.move(action, action[10]), sys.modules["robocasa"].__version__ > "1"
        return seen, float(rewarded and self._check_success()), False, {}


def save_states(path, states):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(states, protocol=2))
    return path


@pytest.fixture
def provide(monkeypatch):
    def provide(module, **contents):
        monkeypatch.setitem(sys.modules, module, Names(__spec__=Names(), **contents))

    monkeypatch.setattr(os, "environ", os.environ | {"MUJOCO_GL": "glfw", "HOME": os.getcwd()})
    monkeypatch.setattr(Robosuite, "made", [])
    return provide


@pytest.fixture
def libero(provide, tmp_path):
    def lay_out(names=(STOVE,), folders=("libero_10",), states=(STOVE,)):
        for folder in ("assets/scenes", "benchmark"):
            (tmp_path / folder).mkdir(parents=True)
        suites = {f"libero_{suite}": [] for suite in ("spatial", "object", "goal", "90")}
        listed = suites | {"libero_10": list(names)}
        Path("benchmark/libero_suite_task_map.py").write_text(f"libero_task_map = {listed}\n")
        for folder, name in ((folder, name) for folder in folders for name in states):
            rows = np.arange(150.0).reshape(50, 3) if "newobj" not in folder else np.full(3, 7.0)
            save_states(tmp_path / f"init_files/{folder}/{name}.pruned_init", rows)
            Path("bddl_files", folder).mkdir(parents=True, exist_ok=True)
            Path("bddl_files", folder, f"{name}.bddl").touch()

    def gaussian_blur(x, severity=1):
        return np.array(x) / severity + np.random.uniform(0, 9)

    provide("libero")
    provide("libero.libero", __file__=str(tmp_path / "__init__.py"))
    provide("libero.libero.envs.env_wrapper", ControlEnv=ControlEnv, gaussian_blur=gaussian_blur)
    provide("robosuite.utils.errors", RandomizationError=LookupError)
    return lay_out


@pytest.fixture
def robocasa(provide, tmp_path):
    def lay_out(version):
        provide("robocasa", __version__=version, __file__=str(tmp_path / "__init__.py"))
        (tmp_path / "models/assets/objects").mkdir(parents=True)

    provide("robosuite", make=Kitchen)
    provide("robosuite.controllers", load_composite_controller_config=lambda controller, robot: {})
    provide(
        "robocasa.utils.dataset_registry",
        SINGLE_STAGE_TASK_DATASETS={t: {"horizon": 500} for t in ("OpenDrawer", "NavigateKitchen")},
        MULTI_STAGE_TASK_DATASETS={"PrepareCoffee": {"horizon": 1000}},
        ATOMIC_TASK_DATASETS={"OpenDrawer": {"horizon": 750}},
        COMPOSITE_TASK_DATASETS={"PrepareCoffee": {"horizon": 1800}},
        TASK_SET_REGISTRY={"atomic_seen": ["OpenDrawer"]},
    )
    return lay_out


def instruction(opened):
    return opened.simulator.observe(ROW)["instruction"][0]


def test_libero_conforms(libero):
    libero()
    assert_conforms("libero/10", size=32)


def test_libero_starts_from_an_official_state_and_ends_at_success(libero):
    libero()
    with scenes(f"libero/{STOVE}", size=32) as opened:
        facts = opened.simulator.facts
        assert (facts.tasks, facts.limits, facts.official) == (["10-0"], [520], [50])
        found = played(opened, ~2, [UP] * 16)
        assert instruction(opened) == "turn on the stove"
    np.testing.assert_allclose(found["state"][0], [7, 0, 0, 4.996183, 0, 0, 0.04, -0.04], 1e-6)
    assert Robosuite.made[0].sent[:11] == [[0] * 6 + [-1]] * 10 + [UP]
    for key in ("reward", "success", "terminated"):
        assert found[key].tolist() == [0] * 15 + [1]
    first = found["agentview"][0]
    assert first[0, -1].tolist() == [255, 0, 0] and first[:, 5, 0].argmax() == 31 - 10


def test_libero_can_leave_the_gripper_alone_while_it_settles(libero):
    libero()
    with scenes(f"libero/{STOVE}", size=32, settle=2, open_gripper=False) as opened:
        played(opened, ~2, [UP])
    assert Robosuite.made[0].sent == [[0] * 7] * 2 + [UP]


def test_a_chunk_draws_only_its_last_frame_and_leaves_numpy_alone(libero):
    libero()
    before = np.random.get_state()
    with scenes("libero/10-0", cameras=["agentview"], size=32) as opened:
        opened.start(ROW, ROW + 2**40, ROW)
        opened.run(ROW, np.zeros((1, 8, 7), np.float32))
    assert Robosuite.made[0].drawn == 2
    np.testing.assert_equal(np.random.get_state(), before)


def test_without_cameras_the_state_has_the_joints(libero):
    libero()
    with scenes("libero/10-0", cameras=[]) as opened:
        assert played(opened, ~1, [])["state"][0, 8:].tolist() == [4, 0]


def test_a_hand_that_has_not_turned_has_no_axis():
    assert axis_angle(np.array([0, 0, 0, 1.0000001])).tolist() == [0, 0, 0]


def test_a_file_of_states_runs_no_code(tmp_path):
    class Writes:
        def __reduce__(self):
            return os.mkdir, ("written",)

    with pytest.raises(SimError, match=r"it would run \w+\.mkdir"):
        read_states(save_states(tmp_path / "states", Writes()))
    assert not Path("written").exists()


def test_libero_says_what_is_wrong_or_missing(libero):
    libero()
    with pytest.raises(InputError, match="Did you mean '10-0'"):
        scenes("libero/10-00")
    with pytest.raises(InputError, match="settle=-1"):
        scenes("libero/10", settle=-1)
    with pytest.raises(InputError, match=r"is not LIBERO-Plus.*git clone .*LIBERO-plus"):
        scenes("libero-plus/10")
    with pytest.raises(InputError, match=r"bddl is missing.*hf download zhouxueyang/LIBERO-Pro"):
        scenes("libero-pro/10-swap")
    Path("assets/scenes").rmdir()
    with pytest.raises(InputError, match=r"no assets.*git clone .*Lifelong-Robot-Learning/LIBERO"):
        scenes("libero/10")


def test_libero_pro_rewords_only_where_it_changed_the_words(libero):
    libero(folders=[f"libero_10_{change}" for change in ("lan", "swap", "task")])
    assert_conforms("libero-pro/10-swap-0", size=32)
    with scenes("libero-pro/10-lan,10-swap,10-task", size=32) as opened:
        said = [played(opened, 0, [], task) and instruction(opened) for task in range(3)]
    assert said == ["as its file says", "turn on the stove", "as its file says"]


def test_libero_plus_tries_each_task_once_with_its_noise(libero):
    libero(PLUS, ["libero_10", "libero_newobj/libero_10"], ["open_it", "open_it_add_3"])
    assert_conforms("libero-plus/noise", size=32)
    with scenes("libero-plus/10-noise,language,layout,background", size=32) as opened:
        assert opened.tasks == ["10-0", "10-1", "10-2", "10-3"]
        assert opened.simulator.facts.official == [1] * 4
        found = [(played(opened, ~0, [], task), instruction(opened)) for task in range(4)]
    assert [seen["state"][0, 0] for seen, _ in found] == [1, 1, 7, 1]
    assert [said for _, said in found[1:3]] == ["as its file says", "open it add 3"]
    noisy = found[0][0]
    assert 127 <= noisy["agentview"].max() <= 136 and noisy["robot0_eye_in_hand"].max() == 255


@pytest.mark.parametrize(
    ("env_id", "version", "limits", "objects", "switches", "reward"),
    [
        ("robocasa/atomic,composite", "0.2.0", [500, 1000], "B", [0.25, 0.75], 0),
        ("robocasa365/atomic_seen,PrepareCoffee", "1.0.1", [750, 1800], "pretrain", [-1, 1], 1),
    ],
)
def test_robocasa(robocasa, env_id, version, limits, objects, switches, reward):
    robocasa(version)
    assert_conforms(env_id, size=32)
    with scenes(env_id, size=32) as opened:
        assert opened.tasks == ["OpenDrawer", "PrepareCoffee"]
        assert opened.simulator.facts.limits == limits
        found = played(opened, 5, [[0, 0, 1, 0, 0, 0, 0.25, 1, -1, 0.5, -0.5, 0.75]] * 16)
        assert instruction(opened) == "open the left drawer"
    kitchen, x = Robosuite.made[-1], np.random.default_rng(5).uniform()
    assert kitchen.options["obj_instance_split"] == objects
    assert kitchen.sent[0] == [0, 0, 1, 0, 0, 0, -0.5, 1, -1, 0.5, *switches]
    state = [x - 1, -1, -1, 0.6, 0, 0, -0.8, 1, 1, 1, 0, 0, 0, 1, 0.02, -0.02]
    np.testing.assert_allclose(found["state"][0], state, 1e-6)
    assert found["success"].tolist() == [0] * 15 + [1] and not found["terminated"].any()
    assert found["reward"].tolist() == [0] * 15 + [reward]
    first = found["robot0_agentview_left"][0]
    assert first[0, 0].tolist() == [255, 0, 0] and first[:, 5, 0].argmax() == 31 - 10


def test_robocasa_says_what_is_wrong_or_missing(robocasa):
    robocasa("0.2.0")
    with pytest.raises(InputError, match=r"needs robocasa 1\.0, not 0\.2\.0.*git clone"):
        scenes("robocasa365/OpenDrawer")
    with pytest.raises(InputError, match="Did you mean 'OpenDrawer'"):
        scenes("robocasa/OpenDrawers")
    Path("models/assets/objects").rmdir()
    with pytest.raises(InputError, match=r"python -m robocasa\.scripts\.download_kitchen_assets"):
        scenes("robocasa/OpenDrawer")
