"""The SO101 follower arm. Its angles are LeRobot's degrees, in radians."""

import math
from collections.abc import Iterable

import numpy as np

from etude.robots.feetech import (
    GOAL,
    LOCK,
    OVERLOAD,
    TORQUE,
    Axis,
    Feetech,
    FeetechConfig,
    load_axes,
)
from etude.robots.kinematics import Chain, Link, frame
from etude.robots.parts import SLACK, Arm, DeviceError, Gripper, Guide
from etude.robots.servos import ANY_FAULT, Register

_QUARTER = math.pi / 2
# From so101_new_calib.urdf in TheRobotStudio/SO-ARM100. The tip is on the fixed jaw.
CHAIN = Chain(
    [
        Link(frame((0.0388353, 0, 0.0624), (math.pi, 0, -math.pi))),
        Link(frame((-0.0303992, -0.0182778, -0.0542), (-_QUARTER, -_QUARTER, 0))),
        Link(frame((-0.11257, -0.028, 0), (0, 0, _QUARTER))),
        Link(frame((-0.1349, 0.0052, 0), (0, 0, -_QUARTER))),
        Link(frame((0, -0.0611, 0.0181), (_QUARTER, 0.0486795, math.pi))),
    ],
    frame((-0.0079, -0.000218121, -0.0981274), (0, math.pi, 0)),
)
# LeRobot's settings, so that a target has the effect that it had in the recordings.
_SETTINGS = {
    Register(21, 1): 16,  # proportional gain
    Register(22, 1): 32,  # derivative gain
    Register(23, 1): 0,  # integral gain
    Register(85, 1): 254,  # greatest acceleration
    Register(41, 1): 254,  # acceleration
}
# A gripper stalls on whatever it holds, and would burn out at full strength.
_GRIPPER_SETTINGS = {
    Register(48, 2): 500,  # torque, in thousandths
    Register(28, 2): 250,  # current at which it protects itself
    Register(36, 1): 25,  # percent of torque that counts as overload
}


class SO101(Arm):
    Config = FeetechConfig
    chain = CHAIN

    def __init__(self, config: FeetechConfig) -> None:
        super().__init__(config)
        self._bus = Feetech("the SO101", config)
        *self._axes, self._jaw = load_axes(config.calibration)
        self.joints = [axis.joint for axis in self._axes]
        self.gripper = Jaw(self._bus, self._jaw)
        self._enabled, self._holding = False, True

    def connect(self) -> None:
        self._enabled, self._holding = False, True
        with self._bus.opening():
            self._bus.check([*self._axes, self._jaw])

    def close(self) -> None:
        self._bus.close()

    def enable(self) -> None:
        _power(self._bus, self._axes, _SETTINGS)
        self._enabled = self._holding = True
        self.read()

    def read(self) -> np.ndarray:
        # A new goal clears an overload, so one from earlier must not keep `enable` from running.
        return self._bus.angles(self._axes, 0 if self._enabled else OVERLOAD)

    def command(self, target: np.ndarray) -> None:
        self._holding = False
        self._bus.write(GOAL, _goals(self._axes, target))

    def hold(self) -> None:
        present = self._bus.angles(self._axes, ANY_FAULT)
        if not self._holding:  # a joint sags below its goal, so each new one would be lower
            self._bus.ensure(GOAL, _goals(self._axes, present))
            self._holding = True

    @classmethod
    def calibrate(cls, config: FeetechConfig, guide: Guide) -> str:
        return Feetech("the SO101", config).calibrate(guide)


class Jaw(Gripper):
    def __init__(self, bus: Feetech, axis: Axis) -> None:
        super().__init__(None)
        self._bus, self._axes, self.joint = bus, [axis], axis.joint

    def connect(self) -> None:
        """The arm opens the bus."""

    def close(self) -> None:
        """The arm closes the bus."""

    def enable(self) -> None:
        _power(self._bus, self._axes, _SETTINGS | _GRIPPER_SETTINGS, keeps_goal=True)

    def read(self) -> float:
        return float(self._bus.angles(self._axes, OVERLOAD)[0])  # any firm grasp sets that bit

    def command(self, opening: float) -> None:
        self._bus.write(GOAL, _goals(self._axes, [opening]))


def _goals(axes: list[Axis], angles: Iterable[float]) -> dict[int, int]:
    return {axis.servo.id: axis.ticks(angle) for axis, angle in zip(axes, angles, strict=True)}


def _power(
    bus: Feetech, axes: list[Axis], settings: dict[Register, int], keeps_goal: bool = False
) -> None:
    ids = [axis.servo.id for axis in axes]
    for register, value in {LOCK: 1, **settings}.items():  # the lock spares the EEPROM
        bus.ensure(register, dict.fromkeys(ids, value))
    present = bus.angles(axes, OVERLOAD)
    for axis, angle in zip(axes, present, strict=True):
        if not axis.joint.low - SLACK <= angle <= axis.joint.high + SLACK:
            raise DeviceError(
                f"{axis.joint.name} of {bus.name} is outside its calibrated range, and would jump "
                "into it. Move it there by hand, or calibrate the arm again."
            )
    goals = _goals(axes, present)
    if keeps_goal and all(bus.read(TORQUE, ids, OVERLOAD)):  # or a grasp would slacken
        goals = dict(zip(ids, bus.read(GOAL, ids, OVERLOAD), strict=True))
    bus.ensure(GOAL, goals)
    bus.ensure(TORQUE, dict.fromkeys(ids, 1))
