"""A 3Dconnexion SpaceMouse. Its left button closes the gripper, and its right one opens it."""

import threading
import time
from typing import Any

import numpy as np
from pydantic import Field

from etude.core.config import Config
from etude.core.errors import require
from etude.robots.kinematics import rotation
from etude.robots.parts import DeviceError, Intent, Teleoperator
from etude.robots.vendor import SILENCE, reporting

LINGER = 0.5
"""Seconds for which the operator stays in control after letting go."""
GRIPS = {(1, 0): 0.0, (1, 1): 1.0}
"""By a button's byte and bit, since the models name and order them differently."""
FIX = (
    "Plug it in, install hidapi (`apt install libhidapi-dev`), and give yourself its /dev/hidraw "
    "device with a udev rule."
)


class SpaceMouseConfig(Config):
    device: str | None = None
    """Such as /dev/hidraw3. Needed when there are several."""
    dead_zone: float = Field(0.05, ge=0, lt=1)
    """The share of each axis's travel that counts as rest."""
    heading: float = 0.0
    """Where pushing it away leads, in radians to the left of the base's x axis."""


class SpaceMouse(Teleoperator):
    Config = SpaceMouseConfig

    def __init__(self, config: SpaceMouseConfig) -> None:
        super().__init__(config)
        self._name = "The SpaceMouse" + (f" at {config.device}" if config.device else "")
        self._turn = rotation((0, 0, config.heading))
        self._mouse: Any = None
        self._lock = threading.Lock()

    def connect(self) -> None:
        self.close()
        with reporting(self._name, FIX):
            sdk = require("pyspacemouse", "spacemouse")
            axes = {"axis_convention": sdk.AxisConvention.ROS}
            path = self.config.device
            mouse = sdk.open_by_path(path, **axes) if path else sdk.open(**axes)
        self._stamp, self._heard, self._used = None, -np.inf, -np.inf
        self._grip: float | None = None
        self._mouse = mouse

    def read(self) -> Intent:
        time.sleep(0.005)
        with self._lock, reporting(self._name, FIX):
            if self._mouse is None:
                raise DeviceError(f"{self._name} is not connected. Connect it first.")
            now = time.monotonic()
            while True:  # each call takes one report off the queue
                state = self._mouse.read()
                for button, down in zip(self._mouse.info.button_specs, state.buttons, strict=True):
                    if down and (button.byte, button.bit) in GRIPS:
                        self._grip, self._used = GRIPS[button.byte, button.bit], now
                if state.t == self._stamp:
                    break
                self._stamp, self._heard = state.t, now
        axes = np.array([state.x, state.y, state.z, state.roll, state.pitch, state.yaw])
        # It reports for as long as it is pushed. A wireless one may die that way.
        axes *= now - self._heard < SILENCE
        beyond = (np.abs(axes) - self.config.dead_zone) / (1 - self.config.dead_zone)
        twist = (np.sign(axes) * beyond.clip(0, 1)).reshape(2, 3) @ self._turn.T
        if twist.any():
            self._used = now
        if not (engaged := now - self._used < LINGER):
            self._grip = None
        return Intent(engaged, twist=twist.ravel().clip(-1, 1), grip=self._grip)

    def close(self) -> None:
        with self._lock:
            mouse, self._mouse = self._mouse, None
            if mouse is not None:
                mouse.close()
