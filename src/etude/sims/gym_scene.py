"""What the adapters of simulators that are Gymnasium environments share."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .base import SimError, Simulator
from .copies import Copies, Scene
from .mujoco_view import View


def flatten(obs: Any) -> np.ndarray:
    """Join nested dictionaries in the order of their keys, as Gymnasium's FlattenObservation."""
    if isinstance(obs, Mapping):
        return np.concatenate([flatten(obs[key]) for key in sorted(obs)])
    return np.ravel(obs)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SimError(f"env.kwargs.{name}={value} is neither true nor false. Give one of them.")
    return value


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


class _AnyView(View):
    """Draws from any `MjvCamera`, and with `effects` exactly as the packages do."""

    def __init__(self, size: int, effects: bool) -> None:
        super().__init__(size)
        self._effects = effects

    def _prepared(self, model: Any) -> tuple[Any, Any]:
        if not self._effects:
            return super()._prepared(model)
        mujoco = self._mujoco
        model.vis.global_.offwidth = model.vis.global_.offheight = self.size
        context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        return mujoco.MjvScene(model, 1000), context

    def shoot(self, kind: str, model: Any, data: Any, camera: Any) -> np.ndarray:
        mujoco, size = self._mujoco, self.size
        self._gl.make_current()
        if kind not in self._kinds:
            self._kinds[kind] = self._prepared(model)
        scene, context = self._kinds[kind]
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, self._options, None, camera, everything, scene)
        area, image = mujoco.MjrRect(0, 0, size, size), np.empty((size, size, 3), np.uint8)
        mujoco.mjr_render(area, scene, context)
        mujoco.mjr_readPixels(image, None, area, context)
        return image[::-1]


class MujocoCopies(Copies):
    """One OpenGL context serves all scenes, where the packages would make one for each."""

    main_camera: str

    def __init__(self, size: int, effects: bool, cameras: Sequence[str]) -> None:
        super().__init__()
        self._size = size
        self._effects = switch("effects", effects) and bool(cameras)  # a film can do without
        self._view: _AnyView | None = None

    def shoot(self, task: str, model: Any, data: Any, camera: Any) -> np.ndarray:
        self._view = self._view or _AnyView(self._size, self._effects)
        return self._view.shoot(task, model, data, camera)

    def draw(self, rows: np.ndarray) -> np.ndarray:
        return np.array([scene.image(self.main_camera) for scene in self.scenes(rows)])

    def close(self) -> None:
        view, self._view = self._view, None
        if view:
            view.close()
        super().close()
