"""SERL's simulation of a Franka arm, as Hugging Face's gym-hil carries it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np

from .base import Facts, Package, cameras_of, drawing_from, known, tasks_of
from .copies import Scene
from .graphics import use_opengl
from .gym_scene import GymScene, MujocoCopies

_PICK = "PandaPickCube"
_INSTRUCTIONS = {
    _PICK: "Pick up the cube.",
    "PandaArrangeBoxes": "Put each box on the target of its colour.",
}
_CAMERAS = {"front": "front", "wrist": "handcam_rgb"}
_ROBOT = [
    *(f"joint{number}{part}" for part in ("", "_velocity") for number in range(1, 8)),
    *("grip", "hand_x", "hand_y", "hand_z"),
]
_STRIDE, _OPEN, _CLOSE, _CLOSED = 0.025, 0.0, 2.0, 255


def pick(hand: np.ndarray, cube: np.ndarray, grip: float) -> np.ndarray:
    """Return the expert's action. It has no memory, so that a policy can copy it."""
    gap = cube - hand
    aside = np.linalg.norm(gap[:2])
    if grip >= _CLOSED and np.linalg.norm(gap) < 0.03:
        return np.array([0, 0, 1, _CLOSE])
    around = aside < 0.015 and gap[2] > -0.015
    gap[2] += np.clip(3 * (aside - 0.015), 0, 0.07)  # keep clear of the cube until above it
    # The hand lags its target, so a whole stride would overshoot. And the fingers take time to
    # close, so the command, which is in the state, grows over three steps.
    return np.array([*np.clip(0.4 * gap / _STRIDE, -1, 1), 1.4 if around else _OPEN])


class _Scene(GymScene):
    def __init__(self, task: str, world: FrankaSim) -> None:
        self.task, self.world, self._mujoco = task, world, world.need("mujoco")
        options = {"reward_type": world.reward, "reset_delay_seconds": 0}
        if task == _PICK:
            options["random_block_position"] = world.random_cube
        with mock.patch.object(self._mujoco, "Renderer", create=True):  # or each would need OpenGL
            super().__init__(world, f"gym_hil/{task}-v0", _INSTRUCTIONS[task], **options)

    def reset(self, seed: int) -> None:
        with drawing_from(seed):  # it places its objects so
            super().reset(seed)

    def success(self, info: dict[str, Any]) -> float:
        return info["succeed"]

    def state(self) -> np.ndarray:
        return super().state()[: self.world.facts.body["state_size"]]

    def image(self, camera: str) -> np.ndarray:
        model, lens = self.core.model, self._mujoco.MjvCamera()
        lens.type = self._mujoco.mjtCamera.mjCAMERA_FIXED
        lens.fixedcamid = model.camera(_CAMERAS[camera]).id
        return self.world.shoot(self.task, model, self.core.data, lens)

    def advice(self) -> np.ndarray:
        robot = self.obs["agent_pos"]
        return pick(robot[-3:], self.obs["environment_state"], robot[-4])


class FrankaSim(MujocoCopies):
    """An episode ends when it succeeds, or when the cube is pushed out of bounds.

    The last action changes the gripper's command: 0 opens, 1 holds and 2 closes. The state holds
    that command, from 0 for open to 255 for closed.

    Args:
        cameras: `front` and `wrist`. With any, the state leaves out the cube.
        effects: Draw shadows, sky and smooth edges as the package does, which is slow on a CPU.
        reward: `success` gives 1 at the end; `dense` is the package's shaped one.
        random_cube: Place the cube at random, as SERL does. The package's default is one place.
    """

    name, main_camera = "franka-sim", "front"
    package = Package(
        "gym_hil",
        ["gymnasium==1.2.3", "mujoco==3.3.0"],
        (10, 13),
        without_dependencies=["gym-hil==0.1.14"],  # the rest is for gamepads, and needs a compiler
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = (),
        size: int = 128,
        effects: bool = True,
        reward: str = "success",
        random_cube: bool = True,
    ) -> None:
        super().__init__(size, effects, cameras)
        tasks = tasks_of(task.replace("-v0", ""), _INSTRUCTIONS)
        seen = cameras_of(cameras, _CAMERAS, size)
        dense = known("env.kwargs.reward", reward, ("success", "dense")) == "dense"
        self.reward = "dense" if dense else "sparse"
        self.random_cube = random_cube
        use_opengl(needed=bool(seen))
        self.need()
        names = _ROBOT if seen else [*_ROBOT, "cube_x", "cube_y", "cube_z"]
        body = {
            "cameras": seen,
            "state_size": len(names),
            "state_names": names,
            "action_size": 4,
            "fps": 10,
            "action_names": ["dx", "dy", "dz", "grip"],
            "action_units": ["2.5 cm"] * 3 + ["1"],
            "action_mode": "relative",
            "action_low": [-1.0, -1.0, -1.0, _OPEN],
            "action_high": [1.0, 1.0, 1.0, _CLOSE],
        }
        self.facts = Facts(
            tasks,
            [100] * len(tasks),
            body,
            has_expert=set(tasks) == {_PICK},
            rise=("front", [0, 0, 1, 1]),
            grip=([0, 0, 0, 0], [0, 0, 0, 2], ~14),
        )

    def open(self, task: str) -> Scene:
        return _Scene(task, self)
