"""CALVIN, in which an episode is a chain of five instructions."""

from __future__ import annotations

import contextlib
import functools
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from .base import Facts, Package, SimError, cameras_of, known, tasks_of
from .copies import Copies, Scene

_TABLES = ("A", "B", "C", "D")
_SUITES = {"ABC": _TABLES[:3], "ABCD": _TABLES}
_SIZES = {"static": 200, "gripper": 84}
_CHAINS, _LINKS, _ROBOT, _SCENE = 1000, 5, 15, 24
_BLOCKS = ("red", "blue", "pink")
_MIDDLES_OF_D = {"table": 0.175, "slider_left": -0.24, "slider_right": 0.04}


def _conf(package: str) -> Path:
    folder = Path(Calvin.need(package).__file__).absolute().parents[1] / "conf"
    if not folder.is_dir():
        raise SimError(f"calvin needs its checkout, and {folder} is missing. {Calvin.remedy()}")
    return folder


def _redirected(module: Any, client: int, *names: str) -> Any:
    """Return a context in which these calls of a module to PyBullet go to `client`."""
    bullet = module.p

    def call(name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(bullet, name)(*args, **{**kwargs, "physicsClientId": client})

    calls = {name: functools.partial(call, name) for name in names}
    return mock.patch.object(module, "p", SimpleNamespace(**{**vars(bullet), **calls}))


def _new(table: str, cameras: dict[str, list[int]], egl: bool) -> Any:
    hydra, robots = Calvin.need("hydra"), Calvin.need("calvin_env.robot.robot")
    overrides = ["cameras=static_and_gripper", f"scene=calvin_scene_{table}", "use_vr=false"]
    for name, (height, width) in cameras.items():
        overrides += [f"cameras.{name}.height={height}", f"cameras.{name}.width={width}"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the files were written for an older Hydra
        with hydra.initialize_config_dir(config_dir=str(_conf("calvin_env"))):
            config = hydra.compose("config_data_collection", overrides)
    add = robots.Robot.add_base_cylinder

    def add_pedestal(robot: Any) -> None:
        """CALVIN names no client here, so every pedestal would stand in the first scene."""
        with _redirected(robots, robot.cid, "createVisualShape", "createMultiBody"):
            add(robot)

    with mock.patch.object(robots.Robot, "add_base_cylinder", add_pedestal):
        return hydra.utils.instantiate(config.env, use_scene_info=True, use_egl=egl)


def _close(env: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        env.close()
    env.close = lambda: None  # its finalizer would close whichever scene has its id next


def _drawn_start(rng: np.random.Generator) -> dict[str, Any]:
    """Return one of the benchmark's 192 situations. The order of its keys lays the blocks out."""
    places = rng.permutation(["table", "table", "slider_left", "slider_right"])
    return {
        "led": int(rng.integers(2)),
        "lightbulb": int(rng.integers(2)),
        "slider": str(rng.choice(["right", "left"])),
        "drawer": str(rng.choice(["closed", "open"])),
        **{f"{colour}_block": str(place) for colour, place in zip(_BLOCKS, places)},
        "grasped": 0,
    }


class _Scene(Scene):
    def __init__(self, table: str, world: Calvin) -> None:
        self.world, self.env = world, _new(table, world.facts.body["cameras"], egl=False)
        self.cameras = {camera.name: camera for camera in (world.studio or self.env).cameras}
        self.env.cameras = []  # or each step would draw them

    def reset(self, seed: int) -> None:
        chains, starts = self.world.chains, self.world.starts
        if seed < 0:
            start, self.chain = chains.get_sequences(_CHAINS)[~seed]
            robot, scene = starts.get_env_state_for_initial_condition(start)
        else:
            rng = np.random.default_rng(seed)
            start = _drawn_start(rng)
            with starts.temp_seed(0):  # the search seeds NumPy
                self.chain = chains.get_sequences_for_state2((start, 1, rng.integers(2**32)))[0]
            robot, scene = starts.get_env_state_for_initial_condition(start)
            scene[11::6] = rng.uniform(3 / 8 * np.pi, 5 / 8 * np.pi, len(_BLOCKS))
        self.env.robot.gripper_action = 1  # these two outlive CALVIN's reset
        for button in self.env.scene.buttons:
            button.prev_is_pressed = False
        self.obs = self.env.reset(robot_obs=robot, scene_obs=self._on_this_table(start, scene))
        self.done, self.steps, self.before = 0, 0, self.env.get_info()

    def _on_this_table(self, start: dict[str, Any], scene: np.ndarray) -> np.ndarray:
        """The starts are for table D. The others have their shelves and blocks in other places."""
        poses = {}
        for colour, pose in zip(_BLOCKS, scene[6:].reshape(-1, 6)):
            place = start[f"{colour}_block"]
            low, high = self.env.scene.surfaces[place]
            shift = round((low[0] + high[0]) / 2 - _MIDDLES_OF_D[place], 6)
            poses[f"block_{colour}"] = [pose[0] + shift, *pose[1:]]
        return np.concatenate([scene[:6], *(poses[b.name] for b in self.env.scene.movable_objects)])

    @property
    def subtask(self) -> str:
        return str(self.chain[min(self.done, _LINKS - 1)])

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        command = action.copy()  # CALVIN scales it in place
        command[6] = 1 if action[6] > 0 else -1
        self.obs, _, _, info = self.env.step(command)
        self.steps += 1
        did = bool(self.world.oracle.get_task_info_for_set(self.before, info, {self.subtask}))
        if did:
            self.done, self.steps, self.before = self.done + 1, 0, info
        won = self.done >= _LINKS
        return did, won, self.steps >= self.world.subtask_steps, won

    def state(self) -> np.ndarray:
        whole = np.concatenate([self.obs["robot_obs"], self.obs["scene_obs"]])
        return whole[: self.world.facts.body["state_size"]]

    def image(self, camera: str) -> np.ndarray:
        if self.world.studio:
            self.world.studio.scene.reset(self.obs["scene_obs"])
            self.world.studio.robot.reset(self.obs["robot_obs"])
        # A moving link is reported a substep late, and the wrist's view is taken from there.
        wrist = self.world.need("calvin_env.camera.gripper_camera")
        with _redirected(wrist, self.env.robot.cid, "getLinkState"):
            return self.cameras[camera].render()[0]

    def instruction(self) -> str:
        return str(self.world.texts[self.subtask][0])

    def close(self) -> None:
        _close(self.env)


class Calvin(Copies):
    """Each subtask done gives 1, so the mean return is the published average length.

    An episode succeeds with the fifth, and is truncated when one of them takes too long.

    Args:
        cameras: Without any, the state holds the scene as well as the robot.
        size: Of both cameras, in place of the benchmark's 200 and 84.
        renderer: `egl` drew the data set, and shows one table only. `tiny` needs no OpenGL, and
            shades differently.
    """

    name, alone, spare_scenes = "calvin", True, 4
    package = Package(
        "calvin_env",
        by_hand="Under Python 3.8, run `git clone --recurse-submodules "
        "https://github.com/mees/calvin && cd calvin && sh install.sh`.",
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = ("gripper", "static"),
        size: int | None = None,
        subtask_steps: int = 360,
        renderer: str = "egl",
    ) -> None:
        super().__init__()
        tasks = tasks_of(task, _TABLES, _SUITES)
        seen = cameras_of(cameras, _SIZES, _SIZES["static"] if size is None else size)
        seen = {name: [size or _SIZES[name]] * 2 for name in seen}
        egl = known("env.kwargs.renderer", renderer, ("egl", "tiny")) == "egl" and bool(seen)
        if egl and len(set(tasks)) > 1:
            raise SimError(
                f"EGL shows one table, and {task} is several. Set env.kwargs.renderer=tiny."
            )
        if type(subtask_steps) is not int or subtask_steps < 1:
            raise SimError(f"env.kwargs.subtask_steps={subtask_steps} must be 1 or more, as 360.")
        self.subtask_steps = subtask_steps
        conf, load = _conf("calvin_agent"), self.need("omegaconf").OmegaConf.load
        self.chains = self.need("calvin_agent.evaluation.multistep_sequences")
        self.starts = self.need("calvin_agent.evaluation.utils")
        self.texts = load(conf / "annotations/new_playtable_validation.yaml")
        rules = load(conf / "callbacks/rollout/tasks/new_playtable_tasks.yaml")
        self.oracle = self.need("hydra").utils.instantiate(rules)
        # Only a process's first scene gets EGL, so that one is posed to draw for all the others.
        self.studio = _new(tasks[0], seen, egl=True) if egl else None
        body = {
            "cameras": seen,
            "state_size": _ROBOT if seen else _ROBOT + _SCENE,
            "action_size": 7,
            "fps": 30,
            "action_names": ["dx", "dy", "dz", "droll", "dpitch", "dyaw", "grip"],
            "action_units": ["2 cm"] * 3 + ["0.05 rad"] * 3 + ["1"],
            "action_mode": "relative",
            "action_low": [-1.0] * 7,
            "action_high": [1.0] * 7,
        }
        self.facts = Facts(
            tasks,
            [_LINKS * subtask_steps] * len(tasks),
            body,
            official=[_CHAINS] * len(tasks),
            rise=("static", [0, 0, 0.5, 0, 0, 0, 1]),
            grip=([0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0, -1], 6),
        )

    def open(self, task: str) -> Scene:
        return _Scene(task, self)

    def close(self) -> None:
        super().close()
        if self.studio:
            _close(self.studio)
