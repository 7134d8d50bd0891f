"""RoboTwin 2.0, from its checkout. An episode starts only where its expert succeeds."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import os
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .base import Facts, Package, SimError, cameras_of, known, tasks_of
from .copies import Copies, Scene

_CAMERAS = {"head_camera": "head", "left_camera": "wrist", "right_camera": "wrist"}
_ROBOT = "assets/embodiments/aloha-agilex"
_EPISODES, _FIRST_OFFICIAL, _FIRST_OTHER, _TRIES, _REMEMBERED = 100, 100_000, 10**7, 100, 1024
# The success rules of three tasks read what the expert has left on the environment.
_LEFT_BY_EXPERT = ("arm_tag", "origin_z")


class _Start(NamedTuple):
    seed: int
    instruction: str
    left: dict[str, Any]


class _Scene(Scene):
    def __init__(self, task: str, world: RoboTwin) -> None:
        self.task, self.world, self.built = task, world, False
        self.env = getattr(world.need(f"envs.{task}"), task)()
        self.builds = 0

    def _build(self, seed: int, official: bool) -> None:
        self.close()
        self.built, self.builds = True, self.builds + 1
        settings = {**copy.deepcopy(self.world.settings), "task_name": self.task}
        self.env.setup_demo(now_ep_num=0, seed=seed, is_test=True, eval_mode=official, **settings)

    def _first_solved(self, seeds: Iterator[int], official: bool) -> _Start:
        why = "It did not succeed."
        for seed in itertools.islice(seeds, _TRIES):
            try:
                self._build(seed, official)
                info = self.env.play_once()["info"]
            except Exception as error:  # as RoboTwin's evaluation, to which any is a bad seed
                why = f"Its last error was {error!r}."
                continue
            if self.env.plan_success and self.env.check_success():
                left = {
                    key: vars(self.env)[key] for key in _LEFT_BY_EXPERT if key in vars(self.env)
                }
                return _Start(seed, self.world.describe(self.task, info, seed, official), left)
        raise SimError(
            f"RoboTwin's expert failed {self.task} {_TRIES} times in a row. {why} Check the "
            f"checkout with `bash collect_data.sh {self.task} demo_clean 0`."
        )

    def _start(self, seed: int) -> _Start:
        if seed < 0:
            found = self.world.official.setdefault(self.task, [])
            while len(found) <= ~seed:
                first = found[-1].seed + 1 if found else _FIRST_OFFICIAL
                found.append(self._first_solved(itertools.count(first), official=True))
            return found[~seed]
        recent, key = self.world.recent, (self.task, seed)
        if key not in recent:
            first = int(np.random.default_rng(seed).integers(_FIRST_OTHER, 2**31))
            recent[key] = self._first_solved(itertools.count(first), official=False)
            if len(recent) > _REMEMBERED:
                del recent[next(iter(recent))]
        return recent[key]

    def reset(self, seed: int) -> None:
        self.start = self._start(seed)
        vars(self.env).update(self.start.left)
        self._build(self.start.seed, seed < 0)
        self.env.step_lim = None
        self.seen: dict[str, Any] | None = None

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints each step's number
            self.env.take_action(action)
        self.seen, won = None, bool(self.env.eval_success)
        return won, won, False, won

    def state(self) -> np.ndarray:
        robot = self.env.robot
        return np.array([*robot.get_left_arm_jointState(), *robot.get_right_arm_jointState()])

    def image(self, camera: str) -> np.ndarray:
        self.seen = self.seen or self.env.get_obs()["observation"]
        return self.seen[camera]["rgb"]

    def instruction(self) -> str:
        return self.start.instruction

    def close(self) -> None:
        if self.built:
            self.env.close_env(
                clear_cache=self.builds % self.world.settings["clear_cache_freq"] == 0
            )
        self.built = False


class RoboTwin(Copies):
    """An episode ends when it succeeds, which gives 1.

    The official starts are the first 100 seeds from 100,000 that the expert solves. Each process
    finds them by running it. Other episodes have the textures and the wording of training.

    Args:
        root: The checkout, which becomes the working directory.
        config: A file in its task_config: `demo_clean` is the benchmark's Easy setting, and
            `demo_randomized` its Hard one. It also sets the cameras' size.
        instructions: The wording of the official episodes, `unseen` or `seen`.
    """

    name, alone, spare_scenes = "robotwin", True, 0
    package = Package(
        "sapien",
        by_hand="Under Python 3.10 with CUDA, run `git clone "
        "https://github.com/RoboTwin-Platform/RoboTwin && cd RoboTwin && bash script/_install.sh "
        "&& bash script/_download_assets.sh`, and set env.kwargs.root to that folder.",
    )

    def __init__(
        self,
        task: str,
        count: int,
        root: str = "RoboTwin",
        config: str = "demo_clean",
        cameras: Sequence[str] = tuple(_CAMERAS),
        instructions: str = "unseen",
    ) -> None:
        super().__init__()
        asked = cameras_of(cameras, _CAMERAS, 16)
        self.wording = known("env.kwargs.instructions", instructions, ("unseen", "seen"))
        self.root = Path(root).expanduser().absolute()
        if not (self.root / "task_config/_eval_step_limit.yml").exists():
            raise SimError(f"env.kwargs.root={root} is no checkout of RoboTwin. {self.remedy()}")
        limits = self._read("task_config/_eval_step_limit.yml")
        tasks = tasks_of(task, limits, {"all": list(limits)})
        self.settings = self._settings(config)
        kinds, sizes = self.settings["camera"], self._read("task_config/_camera_config.yml")
        seen = {name: sizes[kinds[f"{_CAMERAS[name]}_camera_type"]] for name in asked}
        self.need()
        os.chdir(self.root)  # its assets have relative paths
        sys.path[:0] = [str(self.root), str(self.root / "description/utils")]
        self.official: dict[str, list[_Start]] = {}
        self.recent: dict[tuple[str, int], _Start] = {}
        arm = [*(f"joint{number}" for number in range(1, 7)), "gripper"]
        names = [f"{side}_{part}" for side in ("left", "right") for part in arm]
        body = {
            "cameras": {name: [size["h"], size["w"]] for name, size in seen.items()},
            "state_size": 14,
            "action_size": 14,
            "state_names": names,
            "action_names": names,
            "action_units": (["rad"] * 6 + ["1"]) * 2,
            "action_mode": "absolute",
        }
        self.facts = Facts(
            tasks,
            [limits[name] for name in tasks],
            body,
            official=[_EPISODES] * len(tasks),
            grip=(([0.0] * 6 + [1.0]) * 2, [0.0] * 14, 6),
        )

    def _read(self, path: str) -> Any:
        return self.need("yaml").safe_load((self.root / path).read_text(encoding="utf-8"))

    def _settings(self, config: str) -> dict[str, Any]:
        names = sorted(path.stem for path in self.root.glob("task_config/[!_]*.yml"))
        settings = self._read(f"task_config/{known('env.kwargs.config', config, names)}.yml")
        if settings["embodiment"] != ["aloha-agilex"]:
            raise SimError(
                f"env.kwargs.config={config} has the embodiment {settings['embodiment']}, and only "
                "the benchmark's is supported. Set it to [aloha-agilex] in that file."
            )
        if not (self.root / _ROBOT / "config.yml").exists():
            raise SimError(
                f"RoboTwin has no assets. Run `cd {self.root} && bash script/_download_assets.sh`."
            )
        for side in ("left", "right"):
            settings[f"{side}_robot_file"] = f"./{_ROBOT}/"
            settings[f"{side}_embodiment_config"] = self._read(f"{_ROBOT}/config.yml")
        return {**settings, "task_config": config, "dual_arm_embodied": True, "render_freq": 0}

    def describe(self, task: str, info: dict[str, str], seed: int, official: bool) -> str:
        """RoboTwin leaves this draw unseeded."""
        generate = self.need("generate_episode_instructions").generate_episode_descriptions
        random.seed(seed)
        texts = generate(task, [info], _EPISODES)[0][self.wording if official else "seen"]
        return str(random.choice(texts))

    def open(self, task: str) -> Scene:
        return _Scene(task, self)
