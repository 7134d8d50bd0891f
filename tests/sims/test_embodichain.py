"""The stand-in follows EmbodiChain 0.2.4: embodichain/lab/gym/envs/base_env.py and
embodied_env.py, and push_cube.py and stack_cups.py in embodichain_tasks with their configurations.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import isaac
from support.sims import assert_conforms, played, scenes

from etude import InputError
from etude.sims.embodichain import EmbodiChain

PUSH, CUPS, ROW = "embodichain/PushCubeRL", "embodichain/StackCups-v1", np.array([0])
FILES = {
    "embodichain_tasks/configs/agents/rl/push_cube/gym_config.json": {
        "id": "PushCubeRL",
        "max_episode_steps": 10,
        "env": {"actions": {"delta_qpos": {"func": "DeltaQposTerm"}}},
    },
    "embodichain_tasks/configs/gym/stack_cups/cobot_magic_3cam.json": {
        "id": "StackCups-v1",
        "max_episode_steps": 6,
        "env": {
            "events": {"record_camera": {"func": "record_camera_data"}},
            "dataset": {"lerobot": {"params": {"instruction": {"lang": "Stack the cups"}}}},
        },
        "sensor": [{"sensor_type": "StereoCamera", "uid": "cam_high", "width": 32, "height": 18}],
    },
}


class Simulation:
    def __init__(self, env):
        self.env, self.renders, self.shown = env, 0, torch.zeros(env.num_envs)

    def render_camera_group(self, group_ids):
        self.renders, self.shown = self.renders + 1, self.env.qpos[:, 0].clone()

    def destroy(self, exit_process=None):
        assert exit_process is False, "upstream would end the process"


class EmbodiedEnv:
    device, control_freq = "cpu", 25
    single_action_space = gym.spaces.Box(0, 1, (2,))

    def __init__(self, cfg):
        assert cfg.sim_cfg.headless and cfg.filter_dataset_saving and not cfg.env.get("events")
        self.cfg, self.num_envs, self.max_episode_steps = cfg, cfg.num_envs, cfg.max_episode_steps
        self.qpos, self.goal = torch.zeros(2, cfg.num_envs, 2)
        self.elapsed_steps, self.sim = torch.zeros(cfg.num_envs), Simulation(self)
        self.action_manager = SimpleNamespace(total_action_dim=2) if "actions" in cfg.env else None

    def compute_task_state(self):
        return torch.zeros(self.num_envs, dtype=torch.bool), None, {}

    def is_task_success(self):
        return torch.ones(self.num_envs, dtype=torch.bool)

    def check_truncated(self, obs, info):
        return self.qpos[:, 0] < 0

    def get_obs(self):
        self.sim.render_camera_group([])
        obs = {"robot": {"qpos": self.qpos.clone(), "qf": -self.qpos}}
        for camera in vars(self.cfg).get("sensor", ()):
            shape = camera["height"], camera["width"]
            color = torch.as_tensor(np.array([isaac.picture(z, shape, 4) for z in self.sim.shown]))
            obs["sensor"] = {camera["uid"]: {"color": color}}
        return obs | {"object": {"goal_pos": self.goal[:, None].clone()}}

    def reset(self, seed=None, options=None):
        ids = options["reset_ids"]
        self.qpos[ids], self.elapsed_steps[ids] = 0.25, 0
        self.goal[ids] = torch.rand(len(ids), 2)
        return self.get_obs(), {}

    def step(self, action):
        self.qpos = self.qpos + 0.1 * action if self.action_manager else action.clone()
        obs, reward, won = self.get_obs(), self.qpos[:, 0].clone(), self.compute_task_state()[0]
        self.elapsed_steps += 1
        truncated = self.check_truncated(obs, {}) | (self.elapsed_steps >= self.max_episode_steps)
        ended = (won | truncated).nonzero().squeeze(-1)
        if len(ended) and not getattr(self, "_replay_no_auto_reset", False):
            obs, _ = self.reset(options={"reset_ids": ended})
        return obs, reward, won, truncated, {"success": won}


class PushCube(EmbodiedEnv):
    def compute_task_state(self):
        return self.qpos[:, 0] > 0.7, None, {}


class StackCups(EmbodiedEnv):
    def is_task_success(self):
        return self.qpos[:, 0] > 0.7


@pytest.fixture(autouse=True)
def package(monkeypatch):
    def load_config(path):
        return json.loads(json.dumps(FILES[path]) if path in FILES else Path(path).read_text())

    def config_to_cfg(config, manager_modules):
        return SimpleNamespace(**config, sim_cfg=SimpleNamespace(headless=False))

    registered, tasks = {"Own-v1": EmbodiedEnv}, {"PushCubeRL": PushCube, "StackCups-v1": StackCups}
    isaac.in_this_process(monkeypatch, EmbodiChain)
    isaac.provide(
        monkeypatch,
        {
            "embodichain.utils.utility": {"load_config": load_config},
            "embodichain.lab.gym.envs": {"EmbodiedEnv": EmbodiedEnv},
            "embodichain.lab.gym.utils.gym_utils": {
                "config_to_cfg": config_to_cfg,
                "get_manager_modules": list,
            },
            "embodichain.lab.gym.utils.registration": {
                "discover_task_packages": lambda: registered.update(tasks),
                "execute_init_hooks": lambda: None,
                "build_env": lambda env_id, base_env_cfg: registered[env_id](base_env_cfg),
            },
        },
    )


@pytest.mark.parametrize("env_id", [PUSH, CUPS])
def test_it_conforms(env_id):
    assert_conforms(env_id, unchecked=["images", "gripper"])


def test_a_task_for_rl_ends_at_success_on_its_real_last_state():
    with scenes(PUSH) as opened:
        found, body = played(opened, 3, [[2, 0], [3, -1]]), opened.embodiment
    goal = torch.rand(2, generator=torch.Generator().manual_seed(3))
    np.testing.assert_allclose(found["state"][-1], [*goal, -0.75, -0.15, 0.75, 0.15], atol=1e-6)
    np.testing.assert_allclose(found["reward"], [0.45, 0.75], atol=1e-6)
    assert found["success"].tolist() == found["terminated"].tolist() == [0, 1]
    assert (body.action_mode, body.action_low) == ("relative", None)


@pytest.mark.parametrize(
    ("limit", "push", "steps"), [(None, 0, 10), (15, 0, 15), (None, -1, 3), (15, -0.2, 13)]
)
def test_it_is_truncated_by_the_limit_or_by_the_task(limit, push, steps):
    with scenes(PUSH, keys={"max_episode_steps": limit}) as opened:
        played(opened, 0, [])
        report = opened.run(ROW, np.full((1, 20, 2), push, np.float32))
    assert report["mask"].sum() == steps and report["truncated"][0]


@pytest.mark.parametrize(("first", "last", "success"), [(0.9, 0.5, 0), (0.5, 0.9, 1)])
def test_a_tabletop_task_is_judged_and_drawn_only_at_the_end(first, last, success):
    with scenes(CUPS) as opened:
        played(opened, 0, [])
        sim, body = opened.simulator.env.sim, opened.embodiment
        sim.renders = 0
        report = opened.run(ROW, np.float32([[[first, 0]] * 5 + [[last, 0]]]))
        assert opened.simulator.observe(ROW)["instruction"] == ["Stack the cups"]
    assert report["success"][0] == success and sim.renders == 1
    frame = report["obs"]["images"]["cam_high"][0]
    np.testing.assert_array_equal(frame, isaac.picture(np.float32(last), (18, 32)))
    assert (body.state_size, body.action_mode, body.action_high) == (2, "absolute", [1, 1])


def test_a_users_own_task_without_a_rule_reports_no_success(tmp_path):
    (path := tmp_path / "own.json").write_text('{"id":"Own-v1","max_episode_steps":5,"env":{}}')
    with scenes("embodichain/Own-v1", config=str(path)) as opened:
        assert np.isnan(played(opened, 0, [[0, 0]])["success"]).all()
    with pytest.raises(InputError, match="'Own-v1'"):
        scenes(PUSH, config=str(path))


def test_wrong_names_are_refused():
    with pytest.raises(InputError, match="Did you mean 'PushCubeRL'"):
        scenes("embodichain/PushCube")
    with pytest.raises(InputError, match="Did you mean 'cam_high'"):
        scenes(CUPS, cameras=["high"])
    with pytest.raises(InputError, match="is no file"):
        scenes(PUSH, config="absent.json")
