"""Franka's Panda and FR3 through franky, whose own thread runs the 1 kHz impedance loop."""

from contextlib import AbstractContextManager, suppress
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from etude.core.config import Config
from etude.core.errors import first_line, require
from etude.robots.kinematics import Chain, frame
from etude.robots.parts import Arm, DeviceError, Joint
from etude.robots.vendor import Caller, Pulse, reporting

LIMITS = {
    "panda": [
        (-2.8973, 2.8973, 2.175),
        (-1.7628, 1.7628, 2.175),
        (-2.8973, 2.8973, 2.175),
        (-3.0718, -0.0698, 2.175),
        (-2.8973, 2.8973, 2.61),
        (-0.0175, 3.7525, 2.61),
        (-2.8973, 2.8973, 2.61),
    ],
    "fr3": [
        (-2.7437, 2.7437, 2.62),
        (-1.7837, 1.7837, 2.62),
        (-2.9007, 2.9007, 2.62),
        (-3.0421, -0.1518, 2.62),
        (-2.8065, 2.8065, 5.26),
        (0.5445, 4.5169, 4.18),
        (-3.0159, 3.0159, 5.26),
    ],
}
DH = [
    (0, 0, 0.333, 0),
    (0, -np.pi / 2, 0, 0),
    (0, np.pi / 2, 0.316, 0),
    (0.0825, np.pi / 2, 0, 0),
    (-0.0825, -np.pi / 2, 0.384, 0),
    (0, np.pi / 2, 0, 0),
    (0.088, np.pi / 2, 0, 0),
]
FLANGE = frame((0, 0, 0.107))
FIX = "Check its cable and address, and in Desk unlock its joints and activate FCI."
WHEELS = "https://timschneider42.github.io/franky/whl/by-robot-server-version/VERSION/"


class FrankaConfig(Config):
    address: str
    """The IP address of its control box."""
    model: Literal["fr3", "panda"] = "fr3"
    """Decides the joints' limits."""
    stiffness: list[PositiveFloat] = Field(
        [300, 300, 300, 300, 100, 75, 25], min_length=7, max_length=7
    )
    """Of each joint, in Nm/rad. The damping follows it."""
    realtime: bool = True
    """Whether to insist on a real-time kernel. Without one, late packets may stop the arm."""
    collision_torques: list[PositiveFloat] = Field(
        [40, 40, 40, 40, 11, 11, 11], min_length=7, max_length=7
    )
    """The outside torque on each joint, in Nm, at which the arm stops itself."""
    collision_forces: list[PositiveFloat] = Field(
        [50, 50, 50, 25, 25, 25], min_length=6, max_length=6
    )
    """The same at the tip: three forces in N, and three torques in Nm."""


class Franka(Arm):
    """Its tip is the flange."""

    Config = FrankaConfig

    def __init__(self, config: FrankaConfig) -> None:
        super().__init__(config)
        self.joints = [Joint(f"joint{i}", *row) for i, row in enumerate(LIMITS[config.model], 1)]
        self.chain = Chain.from_dh(DH, FLANGE)
        self._name = f"The Franka at {config.address}"
        # The arm takes one client, and franky hangs up only when its object is freed. So no
        # local variable holds that object: a traceback would keep it alive.
        self._robot: Any = None
        self._motion: Any = None
        self._fault: str | None = None

    def connect(self) -> None:
        self.close()
        self._franky = franky = require("franky", "franka")
        kernel = getattr(franky.RealtimeConfig, "Enforce" if self.config.realtime else "Ignore")
        with reporting(self._name, FIX):
            try:
                self._robot = franky.Robot(self.config.address, realtime_config=kernel)
            except franky.RealtimeException as error:
                raise DeviceError(
                    f"{self._name} needs real-time scheduling ({first_line(error)}). Boot a "
                    "PREEMPT_RT kernel and raise your rtprio limit, or set realtime=false."
                ) from None
            except franky.IncompatibleVersionException as error:
                raise DeviceError(
                    f"{self._name} needs another build of franky ({first_line(error)}). With its "
                    "server version, run `pip install --force-reinstall franky-control "
                    f"--extra-index-url {WHEELS}`."
                ) from None
        self._pulse = Pulse()

    def enable(self) -> None:
        with self._talking("Release its stop button, and clear what Desk shows."):
            _stop(self._franky, [self._robot])
            self._motion = self._fault = None
            if not self._robot.recover_from_errors():
                raise RuntimeError("its fault remains")
            self._robot.set_collision_behavior(
                self.config.collision_torques, self.config.collision_forces
            )
            motion = self._franky.JointImpedanceTrackingMotion(
                stiffness=np.array(self.config.stiffness, float),
                lower_joint_limits=np.array([joint.low for joint in self.joints]),
                upper_joint_limits=np.array([joint.high for joint in self.joints]),
            )
            motion.set_reference(self._franky.JointReference(q=self._robot.state.q))
            self._robot.move(motion, asynchronous=True)
            self._motion, self._pulse = motion, Pulse()

    def read(self) -> np.ndarray:
        with self._talking(FIX):
            self._check()
            state = self._robot.state
            self._pulse.check(state.time.to_msec())
            return np.array(state.q)

    def command(self, target: np.ndarray) -> None:
        with self._talking(FIX):
            if self._motion is None:
                raise DeviceError(f"{self._name} is not enabled. Enable it first.")
            self._check()
            self._motion.set_reference(self._franky.JointReference(q=np.asarray(target, float)))

    def close(self) -> None:
        if self._robot is not None:
            held = [self._robot]
            self._robot = self._motion = self._fault = None
            Caller().finish(lambda: _stop(self._franky, held), seconds=3)

    def _talking(self, fix: str) -> AbstractContextManager[None]:
        if self._robot is None:
            raise DeviceError(f"{self._name} is not connected. Connect it first.")
        return reporting(self._name, fix)

    def _check(self) -> None:
        if self._motion is not None and self._fault is None and not self._robot.is_in_control:
            self._fault = "its controller ended"
            try:
                self._robot.join_motion(0.1)
            except Exception as error:  # franky raises it only once
                self._fault = first_line(error)
        if self._fault:
            raise DeviceError(
                f"{self._name} has stopped ({self._fault}). Clear its way, check its cable and "
                "its stop button, and enable it again."
            )


def _stop(franky: Any, held: list[Any]) -> None:
    """Bring the arm to rest, where its own controller takes over, and drop the reference."""
    with suppress(Exception):
        if held[0].is_in_control:
            held[0].move(franky.TorqueStopMotion(), asynchronous=True)
        held[0].join_motion(2.5)
    held.clear()
