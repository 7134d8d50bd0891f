"""MetaWorld through its own package, which has cameras, scripted experts and seeded starts."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment, Observation, pack_texts
from etude.core.errors import InputError, require, suggest
from etude.envs.embodied.metaworld_tasks import INSTRUCTIONS
from etude.envs.embodied.scenes import Scenes, Stepped

_CAMERAS = ("behindGripper", "corner", "corner2", "corner3", "corner4", "gripperPOV", "topview")
_UPSIDE_DOWN = ("corner", "corner2", "corner3", "corner4")
_PICTURE = 128


@functools.cache
def _simulator(task: str) -> Any:
    base = require("metaworld.env_dict", "metaworld").ALL_V3_ENVIRONMENTS[task]
    weld = require("mujoco", "metaworld").mjtEq.mjEQ_WELD

    class Seeded(base):  # type: ignore[misc, valid-type]
        """Draws every start from a seed, and not from the benchmark's list of 50.

        A reset lays the scene out twice, and the second time reads where the first put things.
        So only the first draws, and it need not wait for the hand to settle.
        """

        def begin(self, seed: int) -> np.ndarray:
            self.seed(seed)
            self._freeze_rand_vec, self.seeded_rand_vec = False, True
            return self.reset()[0]

        def reset_model(self) -> np.ndarray:
            obs = super().reset_model()
            self._freeze_rand_vec = True
            return obs

        def _reset_hand(self, steps: int = 50) -> None:
            super()._reset_hand(steps if self._freeze_rand_vec else 1)

        def reset_mocap_welds(self) -> None:
            """MetaWorld's own writes a whole row, and later versions of MuJoCo have longer ones."""
            self.model.eq_data[self.model.eq_type == int(weld), :11] = [0] * 6 + [-1, 0, 0, 0, 5]

    return Seeded


def _new(task: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        env = _simulator(task)()
    env._set_task_called, env._partially_observable = True, False
    env.__dict__.pop("sawyer_observation_space", None)
    env.max_path_length = 2**62
    env.model.camera("corner2").pos = [0.75, 0.075, 0.7]  # as in most published work
    return env


class MetaWorld(Scenes):
    """An episode ends when it succeeds.

    Args:
        cameras: With any, the state is only the hand and the gripper.
        reward: `success` gives 1 at the end; `dense` is MetaWorld's own, and never ends early.
    """

    has_expert, limit = True, 500

    def __init__(
        self,
        tasks: list[str],
        count: int,
        cameras: Sequence[str] = (),
        size: int = 64,
        reward: str = "success",
    ) -> None:
        super().__init__(count)
        cameras = [cameras] if isinstance(cameras, str) else sorted(cameras)
        for key, given, known in (
            ("id", tasks, INSTRUCTIONS),
            ("kwargs.cameras", cameras, _CAMERAS),
            ("kwargs.reward", [reward], ("success", "dense")),
        ):
            for name in (name for name in given if name not in known):
                hint = suggest(str(name), known)
                raise InputError(f"env.{key}: MetaWorld has no '{name}'. {hint}")
        if not isinstance(size, int) or size < 16:
            raise InputError(f"env.kwargs.size={size} shows nothing. Give 16 pixels or more.")
        self.tasks, self.size, self.dense = tasks, size, reward == "dense"
        self.embodiment = Embodiment(
            cameras={name: [size, size] for name in cameras},
            state_size=4 if cameras else 39,
            action_size=4,
            fps=80,
            action_names=["dx", "dy", "dz", "grip"],
            action_units=["cm", "cm", "cm", "1"],
            action_mode="relative",
            action_low=[-1.0] * 4,
            action_high=[1.0] * 4,
        )
        self._experts = require("metaworld.policies", "metaworld").ENV_POLICY_MAP
        self._busy: dict[int, tuple[str, Any]] = {}
        self._spare: defaultdict[str, list[Any]] = defaultdict(list)
        self._states = np.zeros((count, 39))
        self._views: dict[int, Any] = {}

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        for row in self._busy.keys() & set(rows.tolist()):
            task, env = self._busy.pop(row)
            self._spare[task].append(env)
        for row, seed, number in zip(rows.tolist(), seeds.tolist(), tasks, strict=True):
            spare = self._spare[task := self.tasks[number]]
            env = spare.pop() if spare else _new(task)
            self._states[row], self._busy[row] = env.begin(seed), (task, env)

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Stepped:
        rewards, success = np.zeros(len(rows)), np.zeros(len(rows), bool)
        for i, row in enumerate(rows.tolist()):
            self._states[row], rewards[i], _, _, info = self._busy[row][1].step(actions[i])
            success[i] = info["success"]
        never = np.zeros_like(success)
        return (
            (rewards, never, never, success) if self.dense else (success, success, never, success)
        )

    def advise(self, rows: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # that their actions will be clipped
            experts = [self._experts[self._busy[row][0]]() for row in rows.tolist()]
            pairs = zip(experts, self._states[rows], strict=True)  # a copy, which some change
            return np.array([expert.get_action(state) for expert, state in pairs], np.float32)

    def observe(self, rows: np.ndarray) -> Observation:
        return {
            "images": {name: self._seen(rows, name, self.size) for name in self.embodiment.cameras},
            "state": self._states[rows, : self.embodiment.state_size].astype(np.float32),
            "instruction": pack_texts(INSTRUCTIONS[self._busy[row][0]] for row in rows.tolist()),
        }

    def draw(self, rows: np.ndarray) -> np.ndarray:
        return self._seen(rows, "corner2", _PICTURE)

    def _seen(self, rows: np.ndarray, camera: str, size: int) -> np.ndarray:
        from etude.envs.embodied.mujoco_view import View

        view = self._views[size] = self._views.get(size) or View(size)
        held = (self._busy[row] for row in rows.tolist())
        images = np.stack([view.draw(task, env.model, env.data, camera) for task, env in held])
        return images[:, ::-1, ::-1].copy() if camera in _UPSIDE_DOWN else images

    def close(self) -> None:
        while self._views:
            self._views.popitem()[1].close()
