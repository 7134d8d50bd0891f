"""A PICO headset's controller, from the JSON that a publisher beside XRoboToolkit sends."""

import json
import threading
import time
from typing import Any, Literal

import numpy as np

from etude.core.config import Config
from etude.core.errors import require
from etude.robots.kinematics import rotation
from etude.robots.parts import DeviceError, Intent, Teleoperator
from etude.robots.vendor import reporting, wait_until

AXES = np.array([[0, 0, -1], [-1, 0, 0], [0, 1, 0]])
"""From the headset's right, up and back, to forward, left and up."""
SQUEEZED, RELEASED = 0.9, 0.7
STALE, GONE = 0.25, 2.0
"""Seconds without a pose until it disengages, and without any message until that is an error."""
FIX = "Wake the headset and the controller, start vr_data_publisher, and check `address`."


class PicoConfig(Config):
    address: str = "ipc:///tmp/vr_data.ipc"
    """The publisher's ZeroMQ address, such as tcp://HOST:PORT."""
    hand: Literal["left", "right"] = "right"
    heading: float = 0.0
    """Where you face as you recentre the headset, in radians to the left of the base's x axis."""


class Pico(Teleoperator):
    """The grip button is the clutch, and the trigger closes the gripper."""

    Config = PicoConfig

    def __init__(self, config: PicoConfig) -> None:
        super().__init__(config)
        self._name = f"The PICO's {config.hand} controller at {config.address}"
        self._to_base = rotation((0, 0, config.heading)) @ AXES
        self._socket: Any = None
        self._lock = threading.Lock()

    def connect(self) -> None:
        self.close()
        zmq = require("zmq", "pico")
        self._last, self._may_engage = Intent(False), False
        self._heard = self._tracked = time.monotonic()
        try:
            with reporting(self._name, FIX):
                self._socket = zmq.Context.instance().socket(zmq.SUB)
                self._socket.conflate = True
                self._socket.subscribe(b"")
                self._socket.connect(self.config.address)
                if not wait_until(lambda: self.read().pose is not None, GONE):
                    raise TimeoutError("no message has its pose")
        except DeviceError:
            self.close()
            raise

    def read(self) -> Intent:
        with self._lock, reporting(self._name, FIX):
            if (socket := self._socket) is None:
                raise DeviceError(f"{self._name} is not connected. Connect it first.")
            message = socket.recv() if socket.poll(20) else None
            now = time.monotonic()
            if message is not None:
                self._heard = now
            elif now - self._heard > GONE:
                raise TimeoutError(f"no message for {GONE:g} s")
        if now - self._tracked > STALE:
            # The hand may be anywhere by now, so it takes a new squeeze to go on.
            self._last, self._may_engage = Intent(False, pose=self._last.pose), False
        if message and (sample := self._parse(message)):
            pose, squeeze, trigger = sample
            self._may_engage |= squeeze < RELEASED
            engaged = self._may_engage and squeeze >= (RELEASED if self._last.engaged else SQUEEZED)
            self._last, self._tracked = Intent(engaged, pose=pose, grip=1 - trigger), now
        return self._last

    def close(self) -> None:
        socket, self._socket = self._socket, None
        with self._lock:
            if socket is not None:
                socket.close(linger=0)

    def _parse(self, message: bytes) -> tuple[np.ndarray, float, float] | None:
        try:
            hand = json.loads(message)[f"{self.config.hand}_controller"]
            position = np.array(hand["position"], float).reshape(3)
            xyzw = np.array(hand["orientation"], float).reshape(4)
            squeeze, trigger = float(hand["grip"]), float(hand["trigger"])
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return None
        finite = np.isfinite([*position, *xyzw, squeeze, trigger]).all()
        if not finite or abs(np.linalg.norm(xyzw) - 1) > 0.01 or not position.any():
            return None
        sine = np.linalg.norm(xyzw[:3])
        turn = rotation(xyzw[:3] * 2 * np.arctan2(sine, xyzw[3]) / max(float(sine), 1e-12))
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = self._to_base @ turn @ AXES.T, self._to_base @ position
        return pose, squeeze, min(max(trigger, 0.0), 1.0)
