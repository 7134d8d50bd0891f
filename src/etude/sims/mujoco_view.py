"""Draws MuJoCo scenes without a window, and without what is slow in software."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from .base import SimError
from .graphics import OPENGL_HINT, use_opengl


class View:
    """With `effects`, it draws exactly as the packages do."""

    def __init__(self, size: int, effects: bool = False) -> None:
        self.size, self._effects, kind = size, effects, use_opengl()
        mujoco = self._mujoco = importlib.import_module("mujoco")
        try:  # by name, as mujoco may have been imported with another choice
            home = importlib.import_module(f"mujoco.{kind}") if kind else mujoco
            self._gl = home.GLContext(size, size)
        except Exception as error:
            raise SimError(
                f"Cameras need OpenGL, which fails here ({error}). {OPENGL_HINT}"
            ) from None
        self._kinds: dict[str, tuple[Any, Any]] = {}
        self._options, self._camera = mujoco.MjvOption(), mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED

    def _prepared(self, model: Any) -> tuple[Any, Any]:
        mujoco = self._mujoco
        model.vis.global_.offwidth = model.vis.global_.offheight = self.size
        scene = mujoco.MjvScene(model, 1000)
        if not self._effects:
            model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
            for flag in ("SHADOW", "REFLECTION", "SKYBOX"):
                scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{flag}")] = False
        context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        return scene, context

    def draw(self, kind: str, model: Any, data: Any, camera: Any) -> np.ndarray:
        """Return what a name or an MjvCamera sees. Models of one `kind` have the same meshes."""
        mujoco = self._mujoco
        self._gl.make_current()
        if kind not in self._kinds:
            self._kinds[kind] = self._prepared(model)
        scene, context = self._kinds[kind]
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        if isinstance(camera, str):
            self._camera.fixedcamid, camera = model.camera(camera).id, self._camera
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, self._options, None, camera, everything, scene)
        area = mujoco.MjrRect(0, 0, self.size, self.size)
        mujoco.mjr_render(area, scene, context)
        mujoco.mjr_readPixels(
            image := np.empty((self.size, self.size, 3), np.uint8), None, area, context
        )
        return image[::-1]

    def close(self) -> None:
        self._gl.make_current()
        for _, context in self._kinds.values():
            context.free()
        self._gl.free()
