"""The 50 tasks of the 2025 BEHAVIOR Challenge, through its own evaluator in OmniGibson."""

from __future__ import annotations

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from .base import Facts, Package, SimError, cameras_of, to_numpy
from .copies import Scene
from .engines import Single, bounds, nothing, one_task

_FULL_SIZES = {"head": 720, "left_wrist": 480, "right_wrist": 480}
_OFFICIAL, _LEFT_FINGER = 10, 193
_RENDERS = 3  # that a camera needs to catch up with the physics
_PARTS = {"base": 3, "torso": 4, "left_arm": 7, "left_grip": 1, "right_arm": 7, "right_grip": 1}
_AT_REST = [0, 0, 0, 1.025, -1.45, -0.47, 0] + [0.0] * 7


def _instances(folder: Path, task: str, number: int) -> tuple[list[int], list[int]]:
    """Return the instances that the challenge scores, and those that it has demonstrations of."""
    try:
        table = (folder / "test_instances.csv").read_text().splitlines()
        demos = (folder / "episodes.jsonl").read_text().splitlines()
    except FileNotFoundError as error:
        raise SimError(
            f'{error.filename} is missing. Run `python -c "from omnigibson.utils import '
            'asset_utils; asset_utils.download_2025_challenge_task_instances()"`.'
        ) from None
    listed = {row[1]: row[2] for row in csv.reader(table) if row}[task]
    tested = [int(each) for each in listed.split(",")]
    episodes = [json.loads(line)["episode_index"] for line in demos]
    shown = {each // 10 % 1000 for each in episodes if each // 10_000 == number}
    return tested[:_OFFICIAL], sorted(shown - set(tested))


def _evaluator(task: str, partial_scene: bool) -> Any:
    base = Behavior.need("omnigibson.learning.eval").Evaluator

    class Driven(base):  # type: ignore[misc, valid-type]
        def load_policy(self) -> Any:
            return SimpleNamespace(reset=nothing)

        def load_metrics(self) -> list[Any]:
            return []

    config = SimpleNamespace(
        task=SimpleNamespace(name=task),
        robot=SimpleNamespace(type="R1Pro", controllers=None),
        env_wrapper={"_target_": "omnigibson.learning.wrappers.RGBLowResWrapper"},
        partial_scene_load=partial_scene,
        max_steps=2**31,
    )
    return Driven(config)


class _Scene(Scene):
    def __init__(self, task: str, world: Behavior) -> None:
        self.world, self.evaluator = world, _evaluator(task, world.partial_scene)
        self.env, self.robot = self.evaluator.env, self.evaluator.robot
        self.sim = world.need("omnigibson").sim
        for camera, (height, width) in world.cameras.items():
            sensor = self.robot.sensors[world.sensors[camera]]
            sensor.image_height, sensor.image_width = height, width
        self.env.load_observation_space()

    def reset(self, seed: int) -> None:
        if seed < 0:
            instance = self.world.official[~seed]
        else:
            instance = int(np.random.default_rng(seed).choice(self.world.others))
        self.env.reset()
        self.evaluator.load_task_instance(instance)
        self.obs, self.drawn = self.env.reset()[0], False

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        with self.sim.render_on_step(False):
            stepped = self.env.step(self.world.need("torch").tensor(action))
        (self.obs, reward, terminated, truncated, info), self.drawn = stepped, False
        return float(reward), terminated, truncated, float(info["done"]["success"])

    def state(self) -> np.ndarray:
        return to_numpy(self.obs[self.robot.name]["proprio"])

    def image(self, camera: str) -> np.ndarray:
        if not self.drawn:
            for _ in range(_RENDERS):
                self.sim.render()
            self.obs, self.drawn = self.env.get_obs()[0], True
        return to_numpy(self.obs[self.robot.name][self.world.sensors[camera]]["rgb"])[..., :3]

    def instruction(self) -> str:
        return self.world.instruction

    def close(self) -> None:
        self.env.close()


class Behavior(Single):
    """An episode ends when all of its goal holds, or after twice the mean demonstration's length.

    Actions are velocities of the base, and targets of the other joints. A gripper opens at 1.

    Args:
        size: null is that of the demonstrations: 720 for the head and 480 for a wrist.
        instruction: null is the task's name, in words.
        partial_scene: Load only the rooms that the task needs.
    """

    name = "behavior"
    package = Package(
        "omnigibson",
        by_hand="On a machine with an NVIDIA RTX GPU, run `git clone --branch v3.7.2 "
        "https://github.com/StanfordVL/BEHAVIOR-1K && cd BEHAVIOR-1K && ./setup.sh --new-env "
        "--omnigibson --bddl --joylo --dataset --eval`.",
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = tuple(_FULL_SIZES),
        size: int | None = 224,
        instruction: str | None = None,
        partial_scene: bool = False,
    ) -> None:
        super().__init__()
        seen = cameras_of(cameras, _FULL_SIZES, _FULL_SIZES["head"] if size is None else size)
        self.cameras = {name: [size or _FULL_SIZES[name]] * 2 for name in seen}
        settings = self.need("omnigibson.macros").gm
        settings.HEADLESS = True
        stated = self.need("omnigibson.learning.utils.eval_utils")
        task, self.partial_scene = one_task(task, stated.TASK_NAMES_TO_INDICES), partial_scene
        self.instruction = task.replace("_", " ") if instruction is None else instruction
        self.sensors = {
            c: key.split("::")[1] for c, key in stated.ROBOT_CAMERA_NAMES["R1Pro"].items()
        }
        folder = Path(settings.DATA_PATH, "2025-challenge-task-instances", "metadata")
        self.official, self.others = _instances(folder, task, stated.TASK_NAMES_TO_INDICES[task])
        scene = self.first(task)
        names = [f"{part}_{place}" for part, joints in _PARTS.items() for place in range(joints)]
        body = {
            "cameras": self.cameras,
            "state_size": max(
                part.stop for part in stated.PROPRIOCEPTION_INDICES["R1Pro"].values()
            ),
            "action_size": len(names),
            "fps": 30,
            "action_names": names,
            **bounds(scene.robot.action_space.low, scene.robot.action_space.high),
        }
        opened, closed = ([*_AT_REST, grip, *[0.0] * 7, grip] for grip in (1.0, -1.0))
        self.facts = Facts(
            [task],
            [int(2 * scene.evaluator.human_stats["length"]) + 1],  # it counts a step late
            body,
            official=[len(self.official)],
            grip=(opened, closed, _LEFT_FINGER),
        )

    def open(self, task: str) -> Scene:
        return _Scene(task, self)
