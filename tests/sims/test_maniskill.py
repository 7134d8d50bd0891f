import os
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.sims import assert_conforms, played, python_of, scenes, tinted, upstream

import etude
from etude import InputError
from etude.sims import graphics
from etude.sims.base import SimError

BOTH, MODE = np.arange(2), {"control_mode": "pd_ee_delta_pos"}


class Physics:
    """sapien 3.0.3's Scene"""

    def __init__(self, systems):
        self.systems, self.entities = systems, []
        self.add_entity, self.remove_entity = self.entities.append, self.entities.remove


class Task:
    """mani_skill 3.0.1, envs/sapien_env.py: a reset takes one seed, and a step draws."""

    SUPPORTED_OBS_MODES = ("state", "state_dict", "none", "sensor_data", "any_textures")
    SUPPORTED_REWARD_MODES = ("normalized_dense", "dense", "sparse", "none")
    robot_uids, control_freq, device, frames = "panda", 20, "cpu", 0
    single_action_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self, obs_mode, control_mode, sim_backend, render_backend, num_envs=1, **more):
        assert num_envs == 1 or sim_backend == "gpu"
        assert control_mode in (None, "pd_ee_delta_pos"), f"{control_mode} not in supported modes"
        sys.modules["sapien.render"].RenderMaterial(base_color=[1, 0, 0, 1])
        self.num_envs, self.obs_mode, self.control_mode = num_envs, obs_mode, "pd_ee_delta_pos"
        config = SimpleNamespace(**more.get("sensor_configs", {"width": 128, "height": 128}))
        self._sensors = {"base_camera": SimpleNamespace(config=config)}
        self.scene = SimpleNamespace(px=SimpleNamespace(timestep=0.01), sub_scenes=[Physics([])])
        self.scene.sub_scenes[0].entities += ["table", "cube"]
        self._batched_episode_rng = SimpleNamespace(rngs={})
        self.qpos, self.cube = torch.zeros(num_envs, 9), torch.zeros(num_envs, 3)
        self.agent = SimpleNamespace(robot=SimpleNamespace(get_qpos=lambda: self.qpos))
        self.reset(seed=2022)

    def _set_scene_config(self):
        pass

    def reset(self, seed=None, options=None):
        rows = (options or {}).get("env_idx", torch.arange(self.num_envs))
        self.scene._reset_mask = torch.isin(torch.arange(self.num_envs), rows)
        with torch.random.fork_rng(enabled=seed is not None):
            if seed is not None:
                self._episode_rng = np.random.RandomState(seed)
                torch.manual_seed(seed)
            self._initialize_episode(rows, options)
        return self.get_obs(), {}

    def _initialize_episode(self, env_idx, options):
        noise = self._episode_rng.normal(0, 0.02, (len(env_idx), 9))
        self.qpos[self.scene._reset_mask] = torch.tensor(noise).float()
        self.cube[self.scene._reset_mask] = torch.rand(len(env_idx), 3)

    def step(self, action):
        self.qpos[:, [0, 1, 2, 7]] += 0.1 * torch.as_tensor(action)
        won, near = self.qpos[:, 0] > 0.5, self.qpos[:, 0] > 0.22
        reward, truncated = torch.as_tensor(action)[:, 0] / 2, torch.zeros_like(won)
        return self.get_obs(), reward, won.clone(), truncated, {"success": won, "near": near}

    def get_obs(self):
        if self.obs_mode == "state":
            return torch.hstack([self.qpos, self.cube])
        seen = {"sensor_data": self._get_obs_sensor_data(True)}
        return {"agent": {"qpos": self.qpos.clone()}, "extra": {}} | seen

    def _get_obs_sensor_data(self, apply_texture_transforms=True):
        Task.frames += 1
        size = self._sensors["base_camera"].config.height
        glow = (torch.linspace(0.5, -0.5, size) - self.qpos[:, 2:3]).mul(5).square().neg().exp()
        grey = (255 * glow)[..., None, None].repeat(1, 1, size, 3)
        return {"base_camera": {"rgb": torch.as_tensor(tinted(grey.numpy()))}}

    def close(self):
        self.scene = None


def material(**_):
    if not os.environ.get("VK_ICD_FILENAMES"):
        raise RuntimeError("failed to find a rendering device")


def flatten_state_dict(tree, use_torch):
    return torch.hstack([value for part in tree.values() for value in part.values()])


@pytest.fixture
def stand_in(monkeypatch):
    """The specs follow utils/registration.py, and the material sapien 3.0.3."""
    downloads = SimpleNamespace(prompt_yes_no=input)

    def ask(**_):
        downloads.prompt_yes_no("Environment PickSingleYCB-v1 requires asset(s) ycb")

    makers = {"PushCube-v1": (Task, 50), "RollBall-v1": (Task, 80), "PickSingleYCB-v1": (ask, 50)}
    specs = {
        uid: SimpleNamespace(uid=uid, cls=Task, make=make, max_episode_steps=limit)
        for uid, (make, limit) in makers.items()
    }
    modules = {
        "mani_skill.envs": SimpleNamespace(),
        "mani_skill.utils.registration": SimpleNamespace(REGISTERED_ENVS=specs),
        "mani_skill.utils.common": SimpleNamespace(flatten_state_dict=flatten_state_dict),
        "mani_skill.utils.download_asset": downloads,
        "sapien": SimpleNamespace(
            Scene=Physics, physx=SimpleNamespace(PhysxCpuSystem=SimpleNamespace)
        ),
        "sapien.render": SimpleNamespace(RenderMaterial=material, RenderTexture2D=material),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("etude.envs.simulators.is_here", lambda _: True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setenv("VK_ICD_FILENAMES", "driver.json")


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_the_stand_in_conforms(stand_in, backend):
    assert_conforms("maniskill/PushCube-v1", cameras=["base_camera"], size=32, backend=backend)


def test_a_seed_gives_one_start_on_both_backends_in_any_slot(stand_in):
    starts = []
    for backend, seeds in (("cpu", [7, 2**40 + 9]), ("gpu", [9, 7])):
        with scenes("maniskill/PushCube-v1", 2, backend=backend) as opened:
            starts.append(opened.start(BOTH, np.array(seeds), BOTH * 0)["obs"]["state"])
    np.testing.assert_array_equal(starts[0], starts[1][::-1])
    assert (starts[0][0] != starts[0][1]).all()


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(("ignore", "steps"), [(False, 6), (True, 50)])
def test_success_ends_an_episode_unless_that_is_ignored(stand_in, backend, ignore, steps):
    settings = {"cameras": ["base_camera"], "backend": backend, "ignore_terminations": ignore}
    with scenes("maniskill/PushCube-v1", **settings) as opened:
        opened.start(BOTH[:1], BOTH[1:], BOTH[:1])
        before = Task.frames
        report = opened.run(BOTH[:1], np.tile(np.float32([0.9, 0, 0, 0]), (1, 60, 1)))
    assert Task.frames == before + 1
    left, right = report["obs"]["images"]["base_camera"][0].max(0)[[0, -1]]
    assert left[0] > left[1] > left[2] and left[0] > right[0]
    assert report["rewards"].sum() == pytest.approx(0.45 * steps)
    assert (report["success"][0], report["terminated"][0]) == (1, not ignore)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("change", "rewards"),
    [(False, [0, 0, 0.25, 0.25, 0.25, 2.25]), (True, [0, 0, 0.25, 0, 0, 2])],
)
def test_a_reward_for_stages_by_hand(stand_in, backend, change, rewards):
    pay = {"pay": {"near": 0.25, "success_and_near": 2}, "pay_change": change}
    with scenes("maniskill/PushCube-v1", backend=backend, **pay) as opened:
        for _ in range(2):  # the second episode owes nothing to the first
            opened.start(BOTH[:1], BOTH[1:], BOTH[:1])
            report = opened.run(BOTH[:1], np.tile(np.float32([0.9, 0, 0, 0]), (1, 6, 1)))
            assert report["rewards"][0].tolist() == rewards


def test_a_rounded_gripper_and_a_state_of_joints(stand_in):
    with scenes("maniskill/PushCube-v1", joints_only=True, opens_above=0.5) as opened:
        states = played(opened, 0, np.float32([[0, 0, 0, 0.4], [0, 0, 0, 0.6]]))["state"]
    assert states.shape == (3, 9)
    np.testing.assert_allclose(np.diff(states[:, 7]), [-0.1, 0.1], atol=1e-6)


def test_a_module_in_the_working_directory_registers_a_task_that_takes_options(stand_in):
    Path("own_tasks.py").write_text(
        "import copy, sys\n"
        "specs = sys.modules['mani_skill.utils.registration'].REGISTERED_ENVS\n"
        "spec = specs['Mine-v0'] = copy.copy(specs['PushCube-v1'])\n"
        "spec.uid, spec.make = 'Mine-v0', lambda objects, **more: spec.cls(**more)\n"
    )
    with scenes("maniskill/own_tasks:Mine-v0", options={"objects": "train"}) as opened:
        assert opened.tasks == ["Mine-v0"]
    keys = {"env.id": "maniskill/own_tasks:Mine-v0", "env.kwargs.options": {"objects": "train"}}
    keys |= {"env.num_envs": 1, "algorithm.rollout_steps": 4, "algorithm.epochs": 1}
    run = etude.train("ppo", keys | {"train.iterations": 1, "eval.episodes": 0}).out
    with pytest.raises(InputError, match="add --trust"):
        etude.evaluate(run)
    del sys.modules["own_tasks"]


def test_each_episode_from_state_has_physics_of_its_own(stand_in):
    with scenes("maniskill/PushCube-v1") as opened:
        played(opened, 0, [])
        scene = opened.simulator._slots.busy[0][1].world.env.scene
        (used,) = scene.sub_scenes
        played(opened, 0, [])
    (fresh,) = scene.sub_scenes
    assert (used.entities, fresh.entities) == ([], ["table", "cube"])
    assert fresh.systems[0] is scene.px and scene.px.timestep == 0.01


def test_only_cameras_need_vulkan(stand_in, monkeypatch):
    monkeypatch.delenv("VK_ICD_FILENAMES")
    monkeypatch.setattr("etude.sims.maniskill.use_vulkan", lambda: None)
    with scenes("maniskill/PushCube-v1,RollBall-v1", 2) as opened:
        assert opened.simulator.facts.limits == [50, 80]
        opened.start(BOTH, BOTH, BOTH)
        assert opened.simulator.observe(BOTH)["instruction"] == ["push cube", "roll ball"]
    with pytest.raises(InputError, match=r"can't draw.*mesa-lavapipe"):
        scenes("maniskill/PushCube-v1", cameras=["base_camera"])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("PushCub-v1", {}, "Did you mean 'PushCube-v1'"),
        ("PickSingleYCB-v1", {}, "-m mani_skill.utils.download_asset PickSingleYCB-v1`"),
        ("PushCube-v1", {"cameras": ["base"]}, "'base_camera'"),
        ("PushCube-v1", {"reward": "dens"}, "Did you mean 'dense'"),
        ("PushCube-v1", {"control_mode": "ee"}, "env.kwargs.control_mode: ee not in"),
        ("nowhere:PushCube-v1", {}, "lacks 'nowhere'"),
        ("PushCube-v1", {"pay": {"success": "much"}}, "names no amounts"),
        ("PushCube-v1", {"opens_above": "half"}, "is no number"),
        ("PushCube-v1", {"options": [1]}, "names no arguments"),
        ("PushCube-v1,RollBall-v1", {"backend": "gpu"}, "takes one task"),
    ],
)
def test_a_mistake_gets_its_fix(stand_in, task, options, message):
    with pytest.raises(InputError, match=message):
        scenes(f"maniskill/{task}", **options)


def test_the_software_driver_is_found_where_the_hint_puts_it(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    monkeypatch.setattr(graphics, "sys", SimpleNamespace(platform="linux", prefix=str(tmp_path)))
    monkeypatch.setattr(graphics, "_GPUS", ())
    monkeypatch.setattr(graphics, "_VULKAN_DRIVERS", ())
    with pytest.raises(SimError, match=f"-p {tmp_path}/etude/lavapipe -c conda-forge"):
        graphics.use_vulkan()
    driver = tmp_path / "etude/lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json"
    driver.parent.mkdir(parents=True)
    driver.touch()
    graphics.use_vulkan()
    assert os.environ["VK_ICD_FILENAMES"] == str(driver)


def advised(opened, seed):
    """Return the expert's actions in the second slot, and whether they succeeded."""
    row, actions = BOTH[1:], []
    opened.start(row, np.array([seed]), BOTH[:1])
    while True:
        actions.append(opened.advise(row)[0])
        report = opened.run(row, actions[-1][None, None])
        if report["terminated"][0] or report["truncated"][0]:
            return np.array(actions), report["success"][0]


@pytest.mark.sims
def test_a_users_own_task_with_a_reward_for_stages():
    Path("own_tasks.py").write_text(
        "from mani_skill.envs.tasks import PickCubeEnv\n"
        "from mani_skill.utils.registration import register_env\n"
        "register_env('Mine-v0', max_episode_steps=9)(type('Mine', (PickCubeEnv,), {}))\n"
    )
    keys = {"pay": {"is_robot_static": 0.5}, "pay_change": True, "joints_only": True}
    keys["options"] = {"sim_config": {"control_freq": 10}}
    with scenes("maniskill/own_tasks:Mine-v0", python=python_of("maniskill"), **keys) as opened:
        assert (opened.embodiment.fps, opened.embodiment.state_size) == (10, 9)
        rewards = played(opened, 0, np.tile(np.float32([0] * 7 + [1]), (5, 1)))["reward"]
    assert sorted(rewards) == [0, 0, 0, 0, 0.5]
    with pytest.raises(InputError, match="options do not fit PickCube-v1"):
        scenes("maniskill/PickCube-v1", python=python_of("maniskill"), options={"objets": 1})


@pytest.mark.sims
def test_it_conforms():
    assert_conforms("maniskill/PushCube-v1", python_of("maniskill"), cameras=["base_camera"])


@pytest.mark.sims
@pytest.mark.parametrize("task", ["PushCube-v1", "PickCube-v1"])
def test_an_episode_from_state_is_the_same_after_any_other(task):
    with scenes(f"maniskill/{task}", 2, python_of("maniskill"), **MODE) as opened:
        actions = advised(opened, 3)[0]
        first = played(opened, 3, actions)
        for seed in range(4, 10):
            played(opened, seed, advised(opened, seed)[0][: 4 * seed - 10])
            np.testing.assert_equal(played(opened, 3, actions), first)


@pytest.mark.sims
def test_the_experts_succeed_without_vulkan_and_play_as_in_the_package_alone(monkeypatch):
    python, ours, asked = python_of("maniskill"), {}, {}
    with monkeypatch.context() as without:
        without.setenv("VK_ICD_FILENAMES", os.devnull)
        for task in ("PushCube-v1", "PickCube-v1"):
            with scenes(f"maniskill/{task}", 2, python, **MODE) as opened:
                episodes = [advised(opened, seed) for seed in range(10)]
                assert sum(won for _, won in episodes) >= 9
                ours[task] = played(opened, 3, episodes[3][0])
            assert ours[task]["success"][-1] == 1
            asked[task] = {"task": task, "seed": 3, "actions": episodes[3][0], "settings": MODE}
    actions, cameras = (
        np.random.default_rng(0).uniform(-1, 1, (5, 8)),
        ["base_camera", "hand_camera"],
    )
    with scenes("maniskill/StackCube-v1", python=python, cameras=cameras) as opened:
        ours["pixels"] = played(opened, 5, actions)
    settings = {"obs_mode": "rgb"}
    asked["pixels"] = {"task": "StackCube-v1", "seed": 5, "actions": actions, "settings": settings}
    monkeypatch.setenv("VK_ICD_FILENAMES", os.environ.get("VK_ICD_FILENAMES", ""))  # to undo it
    graphics.use_vulkan()
    theirs = upstream(python, "maniskill_episode.py", **asked)
    for name, episode in ours.items():
        for key, values in episode.items():
            np.testing.assert_allclose(values, theirs[f"{name} {key}"], atol=1e-5, err_msg=key)
