"""MetaWorld through its own package, which has cameras, scripted experts and seeded starts."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .base import Facts, Package, cameras_of, drawing_from, known, tasks_of
from .copies import Copies, Scene
from .metaworld_tasks import INSTRUCTIONS, SUITES
from .mujoco_view import View

_CAMERAS = ("behindGripper", "corner", "corner2", "corner3", "corner4", "gripperPOV", "topview")
_UPSIDE_DOWN = ("corner", "corner2", "corner3", "corner4")
_PICTURE, _GOALS, _BENCHMARK_SEED = 128, 50, 42


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@functools.lru_cache(maxsize=None)
def _simulator(task: str) -> Any:
    base = MetaWorld.need("metaworld.env_dict").ALL_V3_ENVIRONMENTS[task]
    weld = MetaWorld.need("mujoco").mjtEq.mjEQ_WELD

    class Seeded(base):  # type: ignore[misc, valid-type]
        """Draws a start from a seed, or takes one of the benchmark's.

        A reset lays the scene out twice, and the second time reads where the first put things.
        So only the first draws, and it need not wait for the hand to settle.
        """

        def begin(self, seed: int) -> np.ndarray:
            self.seed(seed)
            self._freeze_rand_vec, self.seeded_rand_vec = False, True
            return self.reset()[0]

        def place(self, start: np.ndarray) -> np.ndarray:
            self._last_rand_vec, self._freeze_rand_vec = start, True
            return self.reset()[0]

        def reset_model(self) -> np.ndarray:
            obs = super().reset_model()
            self._freeze_rand_vec = True
            return obs

        def _reset_hand(self, steps: int = 50) -> None:
            super()._reset_hand(steps if self._freeze_rand_vec else 1)

        def touching_object(self, geom: int) -> bool:
            """MetaWorld's own wraps every contact in an object, for a quarter of a step's time."""
            contacts, forces = self.data.contact, self.data.efc_force
            pairs, rows = contacts.geom, contacts.efc_address
            near = (pairs == geom).any(1)
            pads = (self.model.geom(f"{side}pad_geom").id for side in ("left", "right"))
            return all(forces[rows[near & (pairs == pad).any(1)]].sum() > 0 for pad in pads)

        def reset_mocap_welds(self) -> None:
            """MetaWorld's own writes a whole row, and later versions of MuJoCo have longer ones."""
            self.model.eq_data[self.model.eq_type == int(weld), :11] = [0] * 6 + [-1, 0, 0, 0, 5]

    return Seeded


def _new(task: str) -> Any:
    with _quietly():
        env = _simulator(task)()
    env._set_task_called, env._partially_observable = True, False
    env.__dict__.pop("sawyer_observation_space", None)
    env.max_path_length = 2**62
    env.model.camera("corner2").pos = [0.75, 0.075, 0.7]  # as in most published work
    return env


@functools.lru_cache(maxsize=None)
def _goals(task: str) -> list[np.ndarray]:
    """Return the 50 starts of `metaworld.MT1(task, seed=42)`, which draws from NumPy."""
    env, found = _new(task), []
    env._reset_hand()
    env._reset_hand = lambda: None  # it has no say in what is drawn
    with drawing_from(_BENCHMARK_SEED):
        for _ in range(2 * _GOALS):  # a reset of the package's draws twice, and keeps the second
            env._freeze_rand_vec = False
            env.reset_model()
            found.append(env._last_rand_vec)
    return found[1::2]


class _Scene(Scene):
    def __init__(self, task: str, world: MetaWorld) -> None:
        self.task, self.world, self.env = task, world, _new(task)

    def reset(self, seed: int) -> None:
        self.obs = self.env.begin(seed) if seed >= 0 else self.env.place(_goals(self.task)[~seed])

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        self.obs, reward, _, _, info = self.env.step(action)
        won = bool(info["success"])
        return (reward, False, False, won) if self.world.dense else (won, won, False, won)

    def state(self) -> np.ndarray:
        return self.obs[: self.world.facts.body["state_size"]]

    def image(self, camera: str, size: int | None = None) -> np.ndarray:
        view = self.world.view(size or self.world.size)
        image = view.draw(self.task, self.env.model, self.env.data, camera)
        return image[::-1, ::-1] if camera in _UPSIDE_DOWN else image

    def instruction(self) -> str:
        return INSTRUCTIONS[self.task]

    def advice(self) -> np.ndarray:
        with _quietly():  # that its action will be clipped
            return self.world.experts[self.task]().get_action(self.obs.copy())


class MetaWorld(Copies):
    """An episode ends when it succeeds.

    Args:
        cameras: With any, the state is only the hand and the gripper.
        reward: `success` gives 1 at the end; `dense` is MetaWorld's own, and never ends early.
    """

    name, spare_scenes = "metaworld", 64
    package = Package("metaworld", ["metaworld==3.0.0", "mujoco==3.3.0", "packaging"], (10, 13))

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = (),
        size: int = 64,
        reward: str = "success",
    ) -> None:
        super().__init__()
        tasks, seen = tasks_of(task, INSTRUCTIONS, SUITES), cameras_of(cameras, _CAMERAS, size)
        self.dense = known("env.kwargs.reward", reward, ("success", "dense")) == "dense"
        self.size, self.experts = size, self.need("metaworld.policies").ENV_POLICY_MAP
        self._views: dict[int, View] = {}
        body = {
            "cameras": seen,
            "state_size": 4 if seen else 39,
            "action_size": 4,
            "fps": 80,
            "action_names": ["dx", "dy", "dz", "grip"],
            "action_units": ["cm", "cm", "cm", "1"],
            "action_mode": "relative",
            "action_low": [-1.0] * 4,
            "action_high": [1.0] * 4,
        }
        corners = [name for name in seen if name in _UPSIDE_DOWN]
        self.facts = Facts(
            tasks,
            [500] * len(tasks),
            body,
            official=[_GOALS] * len(tasks),
            has_expert=True,
            rise=(corners[0], [0, 0, 1, 0]) if corners else None,
            grip=([0, 0, 0, -1], [0, 0, 0, 1], 3),
        )

    def open(self, task: str) -> Scene:
        return _Scene(task, self)

    def view(self, size: int) -> View:
        if size not in self._views:
            self._views[size] = View(size)
        return self._views[size]

    def draw(self, rows: np.ndarray) -> np.ndarray:
        return np.array([scene.image("corner2", _PICTURE) for scene in self.scenes(rows)])

    def close(self) -> None:
        super().close()
        while self._views:
            self._views.popitem()[1].close()
