"""LIBERO, driven as openpi and OpenVLA evaluate it.

Its `benchmark` module needs torch and runs the code in pickles, so its files are read instead.
"""

from __future__ import annotations

import ast
import codecs
import collections
import functools
import os
import pickle
import re
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from .base import Facts, Package, SimError, cameras_of, drawing_from, tasks_of
from .copies import Copies, Scene
from .robosuite_scene import ARM_NAMES, ARM_UNITS, RobosuiteScene, use_graphics

LIMITS = {"spatial": 220, "object": 280, "goal": 300, "10": 520, "90": 400}
REQUIREMENTS = (
    "robosuite==1.4.0",
    "mujoco==3.3.0",
    "numpy==1.26.4",
    "opencv-python==4.11.0.86",
    "gymnasium",
    "matplotlib",
    "cloudpickle",
    "easydict",
    "future",
    "pyyaml",
    "termcolor",
)
_CAMERAS = ("agentview", "robot0_eye_in_hand", "frontview", "birdview", "sideview")
_ASSETS, _ROBOT_STATE, _LAYOUT_TRIES = "~/.cache/libero/assets", 8, 20
_POSES = [f"{part}_{pose}" for part in ("geom", "site", "cam") for pose in ("xpos", "xmat")]
_OPEN, _CLOSE = [0.0] * 6 + [-1.0], [0.0] * 6 + [1.0]


class Task(NamedTuple):
    suite: str
    folder: str
    name: str


class _Arrays(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "_codecs.encode": codecs.encode,
            "numpy.dtype": np.dtype,
            "numpy.ndarray": np.ndarray,
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
        }
        if (asked := f"{module}.{name}".replace("._core.", ".core.")) not in allowed:
            raise pickle.UnpicklingError(f"it would run {asked}")
        return allowed[asked]


@functools.lru_cache(maxsize=256)
def read_states(path: Path) -> np.ndarray:
    """Return [N, time + qpos + qvel] from an array that `torch.save` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            (inner,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(inner) as file:
                states = np.atleast_2d(np.array(_Arrays(file).load(), np.float64))
        if not states.size:
            raise ValueError("it is empty")
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise SimError(f"{path} holds no initial states ({error}). Download it again.") from None
    return states


def axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """Of xyzw. The angle is not wrapped: checkpoints know a hand that points down as about +π."""
    half = np.arccos(np.clip(quaternion[3], -1, 1))
    return quaternion[:3] * 2 * half / np.sin(half) if 0 < half < np.pi else np.zeros(3)


class LiberoScene(RobosuiteScene):
    def __init__(self, task: Task, world: Libero) -> None:
        self.task, self.world = task, world
        build = functools.partial(
            world.part("envs.env_wrapper").ControlEnv,
            bddl_file_name=str(world.problem(task)),
            use_camera_obs=False,
            has_offscreen_renderer=bool(world.facts.body["cameras"]),
            ignore_done=True,
            hard_reset=False,
        )
        with drawing_from(0):
            self.wrapper = self._laid_out(build)
        self.env = self.wrapper.env
        self.env.modify_observable("robot0_eef_pos", "filter", self._keep_poses)

    def _keep_poses(self, sensed: np.ndarray) -> np.ndarray:
        """Sensors are read up to one physics step before a step ends, and so were the cameras."""
        self._poses = {name: getattr(self.env.sim.data, name).copy() for name in _POSES}
        return sensed

    def _laid_out(self, attempt: Callable[[], Any]) -> Any:
        """The wrapper's own `reset` tries again for ever, whatever the error."""
        crowded = self.world.need("robosuite.utils.errors").RandomizationError
        for _ in range(_LAYOUT_TRIES):
            try:
                return attempt()
            except crowded:
                pass
        raise SimError(f"{self.world.name} finds no room for the objects of {self.task.name}.")

    def _start_over(self) -> Any:
        """Undo what robosuite's quick reset keeps, so that it equals building the scene again."""
        model, gripper = self.env.sim.model, self.env.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        for fixture in self.env.fixtures_dict.values():
            body, written = model.body_name2id(fixture.root_body), fixture.get_obj()
            model.body_pos[body] = np.array(written.get("pos", "0 0 0").split(), float)
            model.body_quat[body] = np.array(written.get("quat", "1 0 0 0").split(), float)
        return self.env.reset()

    def reset(self, seed: int) -> None:
        with drawing_from(max(seed, ~seed)):  # furniture is no part of an official state
            self.obs = self._laid_out(self._start_over)
        if seed < 0:
            self.obs = self.wrapper.set_init_state(self.world.states(self.task)[~seed])
        for _ in range(self.world.settle):
            self.obs = self.env.step(np.array(_OPEN) * self.world.open_gripper)[0]

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        self.obs, reward, done, _ = self.env.step(action.astype(np.float64))
        return float(reward), bool(done), False, float(done)

    def state(self) -> np.ndarray:
        turn = axis_angle(self.obs["robot0_eef_quat"])
        parts = [self.obs["robot0_eef_pos"], turn, self.obs["robot0_gripper_qpos"]]
        if not self.world.facts.body["cameras"]:
            parts.append(self.wrapper.get_sim_state()[1:])
        state = np.concatenate(parts)
        return np.pad(state, (0, self.world.facts.body["state_size"] - len(state)))

    def image(self, camera: str) -> np.ndarray:
        """Upright and mirrored, as published checkpoints and data sets have it."""
        for name, poses in self._poses.items():  # the next step works them out again
            getattr(self.env.sim.data, name)[:] = poses
        return self.render(camera, self.world.size)[::-1, ::-1]

    def instruction(self) -> str:
        if self.world.is_reworded(self.task):
            return self.wrapper.language_instruction
        return re.sub(r"^[A-Z_]+SCENE\d+_", "", self.task.name).replace("_", " ")


class Libero(Copies):
    """An episode ends when it succeeds.

    Args:
        cameras: With none, the state also has every joint's position and velocity.
        settle: Idle steps before an episode, in which objects drop. They are not counted.
        open_gripper: Whether the gripper opens in those steps, or gets no command.
    """

    name, spare_scenes = "libero", 4
    package = Package(
        "libero",
        REQUIREMENTS,
        (9, 12),
        ["bddl==1.0.1", "hf-libero==0.1.6"],
        "Get its assets with `git clone --depth 1 https://github.com/Lifelong-Robot-Learning/LIBERO"
        " && mkdir -p ~/.cache/libero && cp -r LIBERO/libero/libero/assets ~/.cache/libero/`.",
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = _CAMERAS[:2],
        size: int = 256,
        settle: int = 10,
        open_gripper: bool = True,
    ) -> None:
        super().__init__()
        seen = cameras_of(cameras, _CAMERAS, size)
        if isinstance(settle, bool) or not isinstance(settle, int) or settle < 0:
            raise SimError(f"env.kwargs.settle={settle} is no number of steps. Give 0 or more.")
        self.open_gripper = open_gripper
        self.size, self.settle, self._module = size, settle, self.module()
        home = self._imported()
        self.root = Path(home.__file__).parent
        self.tasks, suites = self.catalog()
        asked = tasks_of(task, self.tasks, suites)
        chosen = [self.tasks[each] for each in asked]
        self._find_assets(home)
        use_graphics()
        self.part("envs.env_wrapper")
        joints = 0 if seen else max(self.states(each).shape[1] - 1 for each in chosen)
        body = {
            "cameras": seen,
            "state_size": _ROBOT_STATE + joints,
            "action_size": 7,
            "fps": 20,
            "action_names": ARM_NAMES,
            "action_units": ARM_UNITS,
            "action_mode": "relative",
            "action_low": [-1.0] * 7,
            "action_high": [1.0] * 7,
        }
        self.facts = Facts(
            asked,
            [LIMITS[each.suite] for each in chosen],
            body,
            official=[self.trials(each) for each in chosen],
            rise=("agentview", [0, 0, 1, 0, 0, 0, -1]),
            grip=(_OPEN, _CLOSE, 6),
        )

    def module(self) -> str:
        return "libero.libero"

    def part(self, name: str) -> Any:
        return self.need(f"{self._module}.{name}")

    def _imported(self) -> Any:
        """Lend it a config, without which it asks on stdin, and writes one for every LIBERO."""
        usual = os.environ.get("LIBERO_CONFIG_PATH") or os.path.expanduser("~/.libero")
        if Path(usual, "config.yaml").exists():
            return self.need(self._module)
        with tempfile.TemporaryDirectory() as lent:
            Path(lent, "config.yaml").write_text("{}")
            with mock.patch.dict(os.environ, LIBERO_CONFIG_PATH=lent):
                return self.need(self._module)

    def _find_assets(self, home: Any) -> None:
        if (self.root / "assets/scenes").is_dir():
            return
        cached = Path(_ASSETS).expanduser()
        if not (hasattr(home, "get_assets_path") and (cached / "scenes").is_dir()):
            raise SimError(f"{self.name} has no assets in {self.root}. {self.package.by_hand}")
        home._assets_path_cache = str(cached)

    def listed(self) -> dict[str, list[str]]:
        """Return the names of the tasks in each of the package's suites, in its order."""
        source = (self.root / "benchmark/libero_suite_task_map.py").read_text("utf-8")
        return ast.literal_eval(source.partition("libero_task_map =")[2].strip())

    def folders(self) -> dict[str, str]:
        return {suite: f"libero_{suite}" for suite in LIMITS}

    def catalog(self) -> tuple[dict[str, Task], dict[str, list[str]]]:
        """Return the tasks, as `spatial-3`, and the other names that stand for some of them."""
        listed, tasks, suites, named = self.listed(), {}, {}, collections.defaultdict(list)
        for suite, folder in self.folders().items():
            base = suite.partition("-")[0]
            names = listed[f"libero_{base}"]
            suites[suite] = [f"{suite}-{number}" for number in range(len(names))]
            for short, name in zip(suites[suite], names):
                tasks[short] = Task(base, folder, name)
                named[name].append(short)
        return tasks, {**suites, **named}

    def problem(self, task: Task) -> Path:
        return self.root / "bddl_files" / task.folder / f"{task.name}.bddl"

    def states(self, task: Task) -> np.ndarray:
        return read_states(self.root / "init_files" / task.folder / f"{task.name}.pruned_init")

    def trials(self, task: Task) -> int:
        return len(self.states(task))

    def is_reworded(self, task: Task) -> bool:
        """Whether the instruction is that of the task's file. Checkpoints know its name's."""
        return False

    def open(self, task: str) -> Scene:
        return LiberoScene(self.tasks[task], self)
