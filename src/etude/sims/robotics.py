"""Gymnasium-Robotics: Fetch, the Shadow and Adroit hands, the mazes and the Franka kitchen."""

from __future__ import annotations

import contextlib
import copy
import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Facts, Package, SimError, cameras_of, known, tasks_of
from .graphics import use_opengl
from .gym_scene import GymScene, MujocoCopies

_CAMERA, _KITCHEN = "scene", "FrankaKitchen"
_INSTRUCTIONS = {
    "FetchReach": "Move the gripper to the target.",
    "FetchPush": "Push the block to the target.",
    "FetchSlide": "Hit the puck so that it stops on the target.",
    "FetchPickAndPlace": "Pick up the block and bring it to the target.",
    "HandReach": "Move the fingertips to their targets.",
    "HandManipulateBlock": "Bring the block into the target's pose.",
    "HandManipulateEgg": "Bring the egg into the target's pose.",
    "HandManipulatePen": "Bring the pen into the target's pose.",
    "PointMaze": "Go to the target.",
    "AntMaze": "Walk to the target.",
    "AdroitHandDoor": "Undo the latch and open the door.",
    "AdroitHandHammer": "Hammer the nail into the board.",
    "AdroitHandPen": "Turn the pen to match the target.",
    "AdroitHandRelocate": "Carry the ball to the target.",
    _KITCHEN: "Work these in the kitchen: {}.",
}
_SUBTASKS = (
    "bottom burner",
    "top burner",
    "light switch",
    "slide cabinet",
    "hinge cabinet",
    "microwave",
    "kettle",
)
# Adroit's authors count an episode that spends more than so many steps at the goal.
_STAY = {
    "AdroitHandDoor": 25,
    "AdroitHandHammer": 25,
    "AdroitHandPen": 20,
    "AdroitHandRelocate": 25,
}


def _kind(task: str) -> str:
    return next((kind for kind in _INSTRUCTIONS if task.startswith(kind)), "")


class _Scene(GymScene):
    def __init__(self, task: str, world: Robotics) -> None:
        self.task, self.kind, self.world = task, _kind(task), world
        options: dict[str, Any] = {}
        if self.kind == _KITCHEN:
            options["tasks_to_complete"] = world.subtasks
        elif self.kind.endswith("Maze"):
            options["continuing_task"] = world.continuing
        text = _INSTRUCTIONS[self.kind].format(", ".join(world.subtasks))
        super().__init__(world, task, text, **options)
        with contextlib.suppress(AttributeError, OSError):
            os.remove(self.core.tmp_xml_file_path)  # each maze would leave one behind
        inner = (getattr(self.core, f"{name}_env", None) for name in ("robot", "point", "ant"))
        self.robot = next(filter(None, inner), self.core)

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._stayed, self._layout = 0, self.robot.data.geom_xpos.copy()

    def success(self, info: dict[str, Any]) -> float:
        if self.kind == _KITCHEN:
            return not info["tasks_to_complete"]
        if self.kind in _STAY:
            self._stayed += bool(info["success"])
            return self._stayed > _STAY[self.kind]
        return info.get("is_success", info.get("success", np.nan))

    def _lens(self) -> Any:
        """Return the camera of `env.render()`."""
        mujoco, theirs = self.world.need("mujoco"), self.robot.mujoco_renderer
        lens = mujoco.MjvCamera()
        lens.lookat, lens.distance = np.median(self._layout, 0), self.robot.model.stat.extent
        for name, value in (theirs.default_cam_config or {}).items():
            setattr(lens, name, value)
        if theirs.camera_id >= 0:  # the ant is followed
            lens.type, lens.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, theirs.camera_id
        return lens

    def image(self, camera: str) -> np.ndarray:
        """The package changes the simulation when it shows the goal, so that is done to a copy."""
        robot = self.robot
        data, sites = robot.data, robot.model.site_pos.copy()
        try:
            if hasattr(robot, "_render_callback"):
                robot.data = copy.copy(data)
                robot._render_callback()
            return self.world.shoot(self.task, robot.model, robot.data, self._lens())
        finally:
            robot.data, robot.model.site_pos[:] = data, sites

    def form(self) -> dict[str, Any]:
        """Return what must be the same for the tasks of one run."""
        self.reset(0)
        space = self.env.action_space
        return {
            "state_size": len(self.state()),
            "action_size": len(space.low),
            "fps": round(1 / self.robot.dt, 3),
            "action_low": space.low.tolist(),
            "action_high": space.high.tolist(),
        }


class Robotics(MujocoCopies):
    """The state is the achieved goal, the desired goal and the observation, in that order.

    Fetch and the Shadow hand succeed by their last step, a maze by any step, Adroit by staying at
    its goal, and the kitchen when all its subtasks are done.

    Args:
        cameras: `scene`, which is the package's own view. The state stays whole.
        effects: Draw shadows, sky and smooth edges as the package does, which is slow on a CPU.
        subtasks: What is to be done in the kitchen.
        continuing: Whether an episode in a maze goes on at the goal.
    """

    name, main_camera = "robotics", _CAMERA
    package = Package(
        "gymnasium_robotics",
        ["gymnasium-robotics==1.4.2", "gymnasium==1.2.3", "mujoco==3.3.0"],
        (10, 13),
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = (),
        size: int = 128,
        effects: bool = True,
        subtasks: Sequence[str] = _SUBTASKS,
        continuing: bool = True,
    ) -> None:
        super().__init__(size, effects, cameras)
        seen = cameras_of(cameras, [_CAMERA], size)
        asked = [subtasks] if isinstance(subtasks, str) else subtasks or _SUBTASKS
        self.subtasks = [known("env.kwargs.subtasks", name, _SUBTASKS) for name in asked]
        self.continuing = continuing
        use_opengl(needed=bool(seen))
        with contextlib.redirect_stderr(io.StringIO()):  # a notice, again in every process
            self.need()
        specs = self.need("gymnasium").registry
        # Older versions of the ids need mujoco-py.
        ids = [name for name in specs if _kind(name) and "MujocoPy" not in specs[name].entry_point]
        tasks = tasks_of(task, ids)
        body, kinds = {"cameras": seen, **self._body(tasks)}, [_kind(name) for name in tasks]
        self.facts = Facts(
            tasks,
            [specs[name].max_episode_steps for name in tasks],
            body,
            success_at_end=kinds[0].startswith(("Fetch", "Hand")),
        )
        if kinds[0].startswith("Fetch"):
            body["action_names"] = ["dx", "dy", "dz", "grip"]
            body["action_units"], body["action_mode"] = ["5 cm"] * 3 + ["1"], "relative"
            self.facts.rise = _CAMERA, [0, 0, 0.5, 0]
        elif "Hand" in kinds[0]:
            body["action_mode"] = "absolute"
        if kinds[0] == "FetchPickAndPlace":  # the other Fetch tasks lock the gripper
            self.facts.grip = [0, 0, 0, 1], [0, 0, 0, -1], 15

    def _body(self, tasks: list[str]) -> dict[str, Any]:
        self._spare += [(task, self.open(task)) for task in tasks]
        first, *others = [scene.form() for _, scene in self._spare]
        for task, form in zip(tasks[1:], others):
            for key in (key for key in first if form[key] != first[key]):
                self.close()
                raise SimError(
                    f"env.id: {tasks[0]} has the {key} {first[key]} and {task} has {form[key]}, "
                    "so one policy can't play both. Give each a run of its own."
                )
        return first

    def open(self, task: str) -> _Scene:
        return _Scene(task, self)
