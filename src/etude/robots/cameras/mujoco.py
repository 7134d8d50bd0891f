"""A camera in the world of a MuJoCo arm."""

import time
from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from etude.core import config
from etude.core.errors import InputError
from etude.robots.arms.mujoco import MujocoArm
from etude.robots.parts import Arm, Camera
from etude.sims.base import SimError
from etude.sims.mujoco_view import View


class MujocoCamera(Camera):
    class Config(config.Config):
        view: Literal["front", "side"] = "front"
        arm: str | None = None
        fps: PositiveFloat = 30.0

    _view: View | None = None

    def look_at(self, arms: Mapping[str, Arm]) -> None:
        named = (arm for name, arm in arms.items() if self.config.arm in (None, name))
        if (arm := next((arm for arm in named if isinstance(arm, MujocoArm)), None)) is None:
            raise InputError(
                "A camera with the driver mujoco sees only an arm with that driver. Give it "
                "another, or drop it with null."
            )
        self._arm = arm

    def connect(self) -> None:
        try:
            self._view = View(max(self.config.size))
        except SimError as error:
            raise InputError(str(error)) from None
        self._data, self._due = self._arm.mujoco.MjData(self._arm.model), 0.0

    def read(self) -> np.ndarray:
        assert self._view is not None
        time.sleep(max(0.0, self._due - time.monotonic()))
        self._due, arm = time.monotonic() + 1 / self.config.fps, self._arm
        self._data.qpos = arm.exchange()
        arm.mujoco.mj_fwdPosition(arm.model, self._data)
        return self._view.draw("arm", arm.model, self._data, self.config.view)

    def close(self) -> None:
        view, self._view = self._view, None
        if view:
            view.close()
