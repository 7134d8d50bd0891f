"""RoboVerse's tasks with demonstrations, for a Franka in MuJoCo."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Facts, Package, SimError, cameras_of, known, tasks_of, to_numpy
from .copies import Copies, Scene
from .graphics import use_opengl

_ROBOT, _CAMERA, _EPISODES, _JITTER = "franka", "camera0", 1000, 0.02
_ARM = [f"panda_joint{number}" for number in range(1, 8)]
_JOINTS = ["panda_finger_joint1", "panda_finger_joint2", *_ARM]  # RoboVerse sorts them


def _viewpoint(task: str) -> tuple[float, float, float]:
    """Return where RoboVerse's evaluation puts the camera."""
    if task.startswith("libero_90"):
        return 2.0, 0.0, 2.0
    return (1.5, 0.0, 1.5) if task.endswith("close_box") else (1.0, 0.0, 0.75)


class _Scene(Scene):
    def __init__(self, task: str, world: RoboVerse) -> None:
        self.task, self.world, build = task, world, world.classes[task]
        pinhole = world.need("metasim.scenario.cameras").PinholeCameraCfg
        view = {"pos": _viewpoint(task), "look_at": (0.0, 0.0, 0.0), "data_types": ["rgb"]}
        cameras = [pinhole(name=c, height=h, width=w, **view) for c, (h, w) in world.seen.items()]
        # The scenario and the checker belong to the class, and both are written to.
        scenario = copy.deepcopy(build.scenario).update(
            robots=[_ROBOT], simulator="mujoco", num_envs=1, headless=True, cameras=cameras
        )
        self.env, self.robot = build(scenario, device="cpu"), scenario.robots[0]
        self.env.checker = copy.deepcopy(getattr(self.env, "checker", None))
        self.cameras, self.env.handler.cameras = self.env.handler.cameras, []  # or steps would draw

    def reset(self, seed: int) -> None:
        starts = self.world.starts[self.task]
        if seed < 0:
            start = copy.deepcopy(starts[~seed])
        else:
            rng, others = np.random.default_rng(seed), starts[_EPISODES:] or starts
            start = copy.deepcopy(others[rng.integers(len(others))])
            joints = start["robots"][_ROBOT]["dof_pos"]
            for name in _ARM:
                moved = float(joints[name]) + rng.uniform(-_JITTER, _JITTER)
                joints[name] = float(np.clip(moved, *self.robot.joint_limits[name]))
        # Some tasks tell their checker where things start before they put them there.
        self.env.reset(states=[copy.deepcopy(start)])
        self.obs, _ = self.env.reset(states=[start])

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        targets = {"dof_pos_target": dict(zip(_JOINTS, action.tolist()))}
        self.obs, reward, success, _, _ = self.env.step([{_ROBOT: targets}])
        won = bool(success[0])
        return float(reward[0]) if self.world.dense else won, won, False, won

    def values(self) -> np.ndarray:
        parts = [self.obs.robots[_ROBOT].joint_pos[0]]
        for name in () if self.world.seen else sorted(self.obs.objects):
            thing = self.obs.objects[name]
            parts.append(thing.root_state[0, :7])
            if thing.joint_pos is not None:
                parts.append(thing.joint_pos[0])
        return np.concatenate([to_numpy(part) for part in parts])

    def state(self) -> np.ndarray:
        values = self.values()
        return np.pad(values, (0, self.world.facts.body["state_size"] - len(values)))

    def image(self, camera: str) -> np.ndarray:
        handler = self.env.handler
        handler.cameras = self.cameras
        try:  # get_states would return what it has cached, which has no images
            return to_numpy(handler._get_states().cameras[camera].rgb[0])
        finally:
            handler.cameras = []

    def instruction(self) -> str:
        named = self.task.rpartition(".")[2].replace("_", " ")
        return str(getattr(self.env, "task_desc", None) or named)

    def close(self) -> None:
        self.env.close()


class RoboVerse(Copies):
    """An episode ends when it succeeds. What precedes the dot in tasks' names is their suite.

    The official starts are those of the first 1,000 demonstrations. Other seeds move the arm a
    little, and take a later demonstration's start if there is any.

    Args:
        cameras: Without any, the state holds each object's pose and joints too.
        reward: `success` gives 1 at the end; `dense` is the task's own, which is 0 for most.
    """

    name = "roboverse"
    package = Package(
        "metasim",
        by_hand="Run `git clone https://github.com/RoboVerseOrg/RoboVerse && cd RoboVerse && "
        "pip install -e '.[mujoco]'`.",
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = (_CAMERA,),
        size: int = 256,
        reward: str = "success",
    ) -> None:
        super().__init__()
        self.seen = cameras_of(cameras, [_CAMERA], size)
        self.dense = known("env.kwargs.reward", reward, ("success", "dense")) == "dense"
        use_opengl(needed=bool(self.seen))
        tasks = self._find(task)
        self.starts: dict[str, list[Any]] = {}
        read, limits, sizes = self.need("metasim.utils.demo_util").get_traj, [], []
        for name in tasks:
            with contextlib.closing(_Scene(name, self)) as scene:
                self.starts[name] = read(scene.env.traj_filepath, scene.robot, scene.env.handler)[0]
                scene.reset(~0)
                limits.append(int(scene.env.max_episode_steps))
                sizes.append(len(scene.values()))
        low, high = zip(*(scene.robot.joint_limits[name] for name in _JOINTS))
        rest = [scene.robot.default_joint_positions[name] for name in _ARM]
        body = {
            "cameras": self.seen,
            "state_size": max(sizes),
            "action_size": len(_JOINTS),
            "action_names": _JOINTS,
            "action_units": ["m"] * 2 + ["rad"] * 7,
            "action_mode": "absolute",
            "action_low": list(low),
            "action_high": list(high),
        }
        self.facts = Facts(
            tasks,
            limits,
            body,
            official=[min(_EPISODES, len(self.starts[name])) for name in tasks],
            grip=([*high[:2], *rest], [*low[:2], *rest], 0),
        )

    def _find(self, text: str) -> list[str]:
        """The tasks for RL are left out: they reset within a step, and report no success."""
        registry = self.need("metasim.task.registry")
        for_rl = self.need("metasim.task.rl_task").RLTaskEnv
        listed = {name: registry.get_task_class(name) for name in registry.list_tasks()}
        self.classes = {
            name: build
            for name, build in listed.items()
            if build.traj_filepath and not issubclass(build, for_rl)
        }
        suites: dict[str, list[str]] = {}
        for name in self.classes:
            if "." in name:
                suites.setdefault(name.partition(".")[0], []).append(name)
        for name in (part.strip() for part in text.split(",")):
            if name in listed and name not in self.classes:
                raise SimError(
                    f"env.id: RoboVerse's '{name}' has no demonstrations to start from, or resets "
                    "by itself. Choose a task of its imitation benchmark, such as 'close_box'."
                )
        return tasks_of(text, self.classes, suites)

    def open(self, task: str) -> Scene:
        return _Scene(task, self)
