"""What the benchmarks that are built on robosuite share."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from .copies import Scene
from .graphics import use_opengl

ARM_NAMES = ["dx", "dy", "dz", "drx", "dry", "drz", "grip"]
ARM_UNITS = ["5 cm"] * 3 + ["0.5 rad"] * 3 + ["1"]


def use_graphics() -> None:
    """robosuite loads OpenGL when it is imported, and can't read an empty list of devices."""
    use_opengl()
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", "0")


class RobosuiteScene(Scene):
    """Its `env` is made with `use_camera_obs=False`, or every step would draw."""

    env: Any

    def focus(self) -> None:
        """robosuite draws and frees in whichever OpenGL context is current, even another's."""
        if context := getattr(self.env.sim, "_render_context_offscreen", None):
            context.gl_ctx.make_current()

    def render(self, camera: str, size: int) -> np.ndarray:
        """Return [size, size, 3], bottom row first."""
        self.focus()
        return self.env.sim.render(camera_name=camera, width=size, height=size)

    def close(self) -> None:
        self.focus()
        self.env.close()
