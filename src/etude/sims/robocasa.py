"""RoboCasa 0.2 and RoboCasa365 (1.0.1): a Panda on a mobile base, in kitchens."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .base import Facts, Package, SimError, cameras_of, drawing_from, known, tasks_of
from .copies import Copies, Scene
from .robosuite_scene import ARM_NAMES, ARM_UNITS, RobosuiteScene, use_graphics

_ROBOT = "PandaOmron"
_CAMERAS = ("robot0_agentview_left", "robot0_agentview_right", "robot0_eye_in_hand")
_STATE = ("base_to_eef_pos", "base_to_eef_quat", "base_pos", "base_quat", "gripper_qpos")
_PARTS = {"right": (0, 6), "right_gripper": (6, 7), "base": (7, 10), "torso": (10, 11)}
_GRIP, _MODE = 6, 11
_CLONE = "git clone {}https://github.com/robocasa/robocasa && pip install -e robocasa"


def _arm(rise: float, grip: float) -> list[float]:
    return [0, 0, rise, 0, 0, 0, grip, 0, 0, 0, 0, -1]


class _Scene(RobosuiteScene):
    def __init__(self, task: str, world: RoboCasa) -> None:
        self.world = world
        controllers = world.need("robosuite.controllers").load_composite_controller_config
        with drawing_from(0):  # robocasa's own `create_env` can't stop the cameras
            self.env = world.need("robosuite").make(
                env_name=task,
                robots=_ROBOT,
                controller_configs=controllers(controller=None, robot=_ROBOT),
                camera_names=list(_CAMERAS),
                has_renderer=False,
                renderer="mujoco",  # with the default, a reset does not free the old context
                has_offscreen_renderer=bool(world.facts.body["cameras"]),
                use_camera_obs=False,
                ignore_done=True,
                translucent_robot=False,
                seed=0,
                **world.split,
            )

    def reset(self, seed: int) -> None:
        self.focus()  # it builds another kitchen, and frees this one's context
        self.env.rng = np.random.default_rng(seed)
        with drawing_from(seed):
            self.obs = self.env.reset()
            self.text = self.env.get_ep_meta()["lang"]

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        action = self.world.command(action.astype(np.float64))
        sent = action.copy()  # the order of the parts depends on robosuite's version
        places = self.env.robots[0].composite_controller._action_split_indexes
        for part, ours in _PARTS.items():
            sent[slice(*places[part])] = action[slice(*ours)]
        self.obs, reward, done, _ = self.env.step(sent)
        return float(reward), bool(done), False, float(self.env._check_success())

    def state(self) -> np.ndarray:
        return np.concatenate([self.obs[f"robot0_{part}"] for part in _STATE])

    def image(self, camera: str) -> np.ndarray:
        return self.render(camera, self.world.size)[::-1]

    def instruction(self) -> str:
        return self.text


class RoboCasa(Copies):
    """Its reward is always 0 and no episode ends early, so train with `env.sparse=true`.

    Args:
        split: `test` is the benchmark's five kitchens and unseen objects. `train` has the other
            objects, in every kitchen.
    """

    name, spare_scenes = "robocasa", 2
    package = Package(
        "robocasa",
        by_hand="In Python 3.10, run `pip install robosuite==1.5.1 && "
        f"{_CLONE.format('--branch v0.2 ')} && "
        "python -m robocasa.scripts.download_kitchen_assets` (5 GB).",
    )
    version: ClassVar[str] = "0.2"
    splits: ClassVar[dict[str, dict[str, Any]]] = {
        "test": {
            "obj_instance_split": "B",
            "layout_and_style_ids": [(1, 1), (2, 2), (4, 4), (6, 9), (7, 10)],
        },
        "train": {"obj_instance_split": "A"},
    }

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = _CAMERAS,
        size: int = 128,
        split: str = "test",
    ) -> None:
        super().__init__()
        seen, self.size = cameras_of(cameras, _CAMERAS, size), size
        self.split = self.splits[known("env.kwargs.split", split, self.splits)]
        use_graphics()
        home = self.need()
        if not home.__version__.startswith(f"{self.version}."):
            raise SimError(
                f"{self.name} needs robocasa {self.version}, not {home.__version__}. "
                f"{self.remedy()}"
            )
        listed, suites = self.catalog(self.need("robocasa.utils.dataset_registry"))
        tasks = tasks_of(task, listed, suites)
        if not Path(home.__file__).with_name("models").joinpath("assets/objects").is_dir():
            raise SimError(
                f"{self.name} has no assets. With its Python, run "
                "`python -m robocasa.scripts.download_kitchen_assets`."
            )
        body = {
            "cameras": seen,
            "state_size": 16,
            "action_size": 12,
            "fps": 20,
            "action_names": [*ARM_NAMES, "base_x", "base_y", "base_yaw", "torso", "mode"],
            "action_units": [*ARM_UNITS, *["1"] * 5],
            "action_mode": "relative",
            "action_low": [-1.0] * 12,
            "action_high": [1.0] * 12,
        }
        sides = [camera for camera in seen if "agentview" in camera]
        self.facts = Facts(
            tasks,
            [listed[each]["horizon"] for each in tasks],
            body,
            rise=(sides[0], _arm(1, -1)) if sides else None,
            grip=(_arm(0, -1), _arm(0, 1), 14),
        )

    def catalog(self, registry: Any) -> tuple[dict[str, Any], dict[str, list[str]]]:
        """Return the registry's entry for each task, and the suites."""
        single, multi = registry.SINGLE_STAGE_TASK_DATASETS, registry.MULTI_STAGE_TASK_DATASETS
        handling = [task for task in single if task != "NavigateKitchen"]  # as scores are published
        return {**single, **multi}, {"atomic": handling, "composite": list(multi)}

    def command(self, action: np.ndarray) -> np.ndarray:
        return action

    def open(self, task: str) -> Scene:
        return _Scene(task, self)


class RoboCasa365(RoboCasa):
    """The reward is 1 in every step in which the task is done, and no episode ends early.

    Args:
        split: The kitchens and objects of `pretrain`, or the others, of `target`.
    """

    name, version = "robocasa365", "1.0"
    package = Package(
        "robocasa",
        by_hand="In Python 3.11, run `pip install git+https://github.com/ARISE-Initiative/robosuite"
        f" && {_CLONE.format('')} && python -m robocasa.scripts.download_kitchen_assets` (10 GB).",
    )
    splits: ClassVar[dict[str, dict[str, Any]]] = {
        "pretrain": {"obj_instance_split": "pretrain", "layout_ids": -2, "style_ids": -2},
        "target": {
            "obj_instance_split": "target",
            "layout_and_style_ids": [(number, number) for number in range(1, 11)],
        },
    }

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = _CAMERAS,
        size: int = 256,
        split: str = "pretrain",
    ) -> None:
        super().__init__(task, count, cameras, size, split)

    def catalog(self, registry: Any) -> tuple[dict[str, Any], dict[str, list[str]]]:
        listed = {**registry.ATOMIC_TASK_DATASETS, **registry.COMPOSITE_TASK_DATASETS}
        return listed, registry.TASK_SET_REGISTRY

    def command(self, action: np.ndarray) -> np.ndarray:
        """As in its Gymnasium wrapper, the gripper closes and the base drives from 0.5 up."""
        action[[_GRIP, _MODE]] = np.where(action[[_GRIP, _MODE]] < 0.5, -1, 1)
        return action
