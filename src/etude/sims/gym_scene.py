"""What the adapters of simulators that are Gymnasium environments share."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .base import Simulator
from .copies import Copies, Scene
from .mujoco_view import View


def flatten(obs: Any) -> np.ndarray:
    """Join nested dictionaries in the order of their keys, as Gymnasium's FlattenObservation."""
    if isinstance(obs, Mapping):
        return np.concatenate([flatten(obs[key]) for key in sorted(obs)])
    return np.ravel(obs)


class GymScene(Scene):
    """An environment without its time limit. It is made so that it draws nothing by itself."""

    def __init__(self, world: Simulator, env_id: str, text: str, **options: Any) -> None:
        make, self._text = world.need("gymnasium").make, text
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            self.env = make(env_id, max_episode_steps=2**62, disable_env_checker=True, **options)
        self.core = self.env.unwrapped

    def reset(self, seed: int) -> None:
        self.obs = self.env.reset(seed=seed)[0]

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, float]:
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        return float(reward), bool(terminated), bool(truncated), float(self.success(info))

    def success(self, info: dict[str, Any]) -> float:
        return info["is_success"]

    def state(self) -> np.ndarray:
        return flatten(self.obs)

    def instruction(self) -> str:
        return self._text

    def close(self) -> None:
        self.env.close()


class MujocoCopies(Copies):
    """One OpenGL context serves all scenes, where the packages would make one for each."""

    main_camera: str

    def __init__(self, size: int, effects: bool, cameras: Sequence[str]) -> None:
        super().__init__()
        self._size = size
        self._effects = effects and bool(cameras)  # a film can do without
        self._view: View | None = None

    def shoot(self, task: str, model: Any, data: Any, camera: Any) -> np.ndarray:
        self._view = self._view or View(self._size, self._effects)
        return self._view.draw(task, model, data, camera)

    def draw(self, rows: np.ndarray) -> np.ndarray:
        return np.array([scene.image(self.main_camera) for scene in self.scenes(rows)])

    def close(self) -> None:
        view, self._view = self._view, None
        if view:
            view.close()
        super().close()
