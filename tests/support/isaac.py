"""A stand-in for Isaac Lab 2.3.0: a hand that must rise to a goal, in each of a batch of scenes.

The order of calls follows these files under source/isaaclab/isaaclab: envs/manager_based_env.py,
envs/manager_based_rl_env.py, envs/direct_rl_env.py, managers/observation_manager.py,
utils/buffers/circular_buffer.py and sensors/sensor_base.py. The terms of the visuomotor task are
those of stack_ik_rel_visuomotor_env_cfg.py in isaaclab_tasks.

`ManagerBasedRLEnv(config(4))` and `DirectRLEnv(config(4))` need nothing installed.
"""

import math
import sys
from types import ModuleType, SimpleNamespace

import gymnasium as gym
import numpy as np
import torch

from support.sims import tinted

STACK = "Isaac-Stack-Cube-Franka-IK-Rel-Visuomotor-v0"
MANAGED, DIRECT = "Isaac-Reach-Franka-v0", "Isaac-Cartpole-Direct-v0"
GOAL = 0.9


def provide(monkeypatch, modules):
    """Make each {name: attributes} importable."""
    for name, attributes in modules.items():
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)


def picture(height, shape, channels=3):
    """Draw a bright band, which is at the top at a height of 1."""
    band = np.exp(-(((np.linspace(1, 0, shape[0]) - float(height)) / 0.15) ** 2))
    return tinted(band[:, None, None] * np.full((*shape, channels), 255))


def config(count=2, cameras=False, history=0):
    scene = SimpleNamespace(num_envs=count)
    for name in ("table_cam", "wrist_cam") if cameras else ():
        setattr(scene, name, SimpleNamespace(height=200, width=200, data_types=["rgb"]))
    return SimpleNamespace(
        scene=scene, seed=None, episode_length_s=1.0, num_rerenders_on_reset=3, history=history
    )


class _Simulation:
    def __init__(self, env):
        self.env, self.renders, self.shown = env, 0, torch.zeros(env.num_envs)

    def render(self):
        self.renders, self.shown = self.renders + 1, self.env.hand[:, 2].clone()


class _Camera:
    """It fetches a frame when it is read, and only if it is outdated."""

    def __init__(self, cfg, sim):
        self.cfg, self.sim, self.outdated = cfg, sim, True

    def reset(self, env_ids=None):
        self.outdated = True

    @property
    def data(self):
        if self.outdated:
            frames = [picture(z, (self.cfg.height, self.cfg.width)) for z in self.sim.shown]
            self.frames, self.outdated = torch.as_tensor(np.array(frames)), False
        return SimpleNamespace(output={"rgb": self.frames})


class _Ring:
    def __init__(self, length, count):
        self._pointer, self._buffer = -1, torch.zeros(length, count, 1)
        self._num_pushes = torch.zeros(count, dtype=torch.long)

    def append(self, data):
        self._pointer = (self._pointer + 1) % len(self._buffer)
        self._buffer[self._pointer] = data
        self._buffer[:, self._num_pushes == 0] = data[self._num_pushes == 0]
        self._num_pushes += 1
        return self._buffer.roll(-self._pointer - 1, 0)[..., 0].T


class _Batch(gym.Env):
    """An action moves the hand by a tenth of itself. Below 0 it fails, and past x=1 times out."""

    device, step_dt = "cpu", 0.05

    def __init__(self, cfg, render_mode=None, **kwargs):
        self.cfg, self.num_envs, self.extras, self.closed = cfg, cfg.scene.num_envs, {}, False
        self.hand, self.fingers = torch.zeros(self.num_envs, 3), torch.zeros(self.num_envs, 1)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self.sim = _Simulation(self)
        cameras = {name: part for name, part in vars(cfg.scene).items() if name.endswith("_cam")}
        self.scene = SimpleNamespace(sensors={n: _Camera(c, self.sim) for n, c in cameras.items()})
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (7,))
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)

    @property
    def max_episode_length(self):
        return math.ceil(self.cfg.episode_length_s / self.step_dt)

    def _reset_idx(self, env_ids):
        self.hand[env_ids] = 0.2 + 0.2 * torch.rand(len(env_ids), 3)
        self.hand[env_ids, 1] = 0.1 * np.random.rand()
        self.fingers[env_ids], self.episode_length_buf[env_ids] = 0.04, 0

    def _render(self):
        for sensor in self.scene.sensors.values():
            self.sim.render()
            sensor.reset()

    def reset(self, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
            np.random.seed(seed)
        self._reset_idx(torch.arange(self.num_envs))
        renders = self.sim.renders
        self._render()
        assert self.sim.renders > renders or not self.scene.sensors, "textures would never load"
        return self._get_observations(), self.extras

    def step(self, action):
        self.hand += 0.1 * action[:, :3]
        self.fingers = torch.where(action[:, 6:] < 0, 0.0, 0.04)
        self._render()
        self.episode_length_buf += 1
        self.won, reward = self.hand[:, 2] > GOAL, self.hand[:, 2].clone()
        terminated = self.won | (self.hand[:, 2] < 0)
        truncated = self._timed_out() | (self.hand[:, 0] > 1)
        if len(ended := (terminated | truncated).nonzero().squeeze(-1)):
            self._reset_idx(ended)
            self._render()
        return self._get_observations(), reward, terminated, truncated, self.extras

    def close(self):
        self.closed = True


class ManagerBasedRLEnv(_Batch):
    __module__ = "isaaclab.envs.manager_based_rl_env"

    def __init__(self, cfg, **kwargs):
        super().__init__(cfg, **kwargs)
        self.rings = {"height": _Ring(cfg.history, self.num_envs)} if cfg.history else {}
        self.observation_manager = SimpleNamespace(
            _group_obs_term_history_buffer={"policy": self.rings}
        )
        self.termination_manager = SimpleNamespace(
            active_terms=["time_out", "success"], get_term=lambda name: {"success": self.won}[name]
        )

    def _timed_out(self):
        return self.episode_length_buf >= self.max_episode_length

    def _reset_idx(self, env_ids):
        super()._reset_idx(env_ids)
        for ring in self.rings.values():
            ring._num_pushes[env_ids], ring._buffer[:, env_ids] = 0, 0

    def _get_observations(self):
        past = [ring.append(self.hand[:, 2:]) for ring in self.rings.values()]
        if not self.scene.sensors:
            return {"policy": torch.cat([self.hand, *past], 1)}
        terms = {
            "cube_positions": torch.full((self.num_envs, 9), GOAL),
            "eef_pos": self.hand.clone(),
            "eef_quat": torch.tensor([[0.5, 0.75**0.5, 0, 0]] * self.num_envs),
            "gripper_pos": torch.cat([self.fingers, -self.fingers], 1),
        }
        return {"policy": terms | {n: s.data.output["rgb"] for n, s in self.scene.sensors.items()}}


class DirectRLEnv(_Batch):
    __module__ = "isaaclab.envs.direct_rl_env"

    def _timed_out(self):
        return self.episode_length_buf >= self.max_episode_length - 1

    def _reset_idx(self, env_ids):
        super()._reset_idx(env_ids)
        if len(env_ids) == self.num_envs:  # as the quadcopter and ANYmal stagger their episodes
            self.episode_length_buf[:] = self.max_episode_length // 2

    def _get_observations(self):
        return {"policy": self.hand, "critic": self.fingers}


def register(monkeypatch, task, cls, configure, **kwargs):
    kwargs["env_cfg_entry_point"] = configure
    spec = gym.envs.registration.EnvSpec(task, cls, disable_env_checker=True, kwargs=kwargs)
    monkeypatch.setitem(gym.registry, task, spec)


def install(monkeypatch):
    """Provide the launcher and three tasks. Return the arguments of each launch."""
    launches = []

    def parse_env_cfg(task_name, device="cuda:0", num_envs=None, use_fabric=None):
        assert launches, "isaaclab_tasks needs a running application"
        return gym.spec(task_name).kwargs["env_cfg_entry_point"](num_envs)

    provide(
        monkeypatch,
        {
            "isaaclab.app": {"AppLauncher": lambda **given: launches.append(given)},
            "isaaclab_tasks.utils": {"parse_env_cfg": parse_env_cfg},
        },
    )
    register(monkeypatch, STACK, ManagerBasedRLEnv, lambda count: config(count, cameras=True))
    register(monkeypatch, MANAGED, ManagerBasedRLEnv, config)
    register(monkeypatch, DIRECT, DirectRLEnv, config)
    return launches


def in_this_process(monkeypatch, adapter):
    """Keep an adapter where its stand-in is, whatever is installed."""
    monkeypatch.setattr(adapter, "alone", False)
    monkeypatch.setattr("etude.envs.homes.installed_python", lambda name: None)
