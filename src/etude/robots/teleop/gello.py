"""GELLO, a passive copy of a robot arm that is built from Dynamixel servos."""

import math
import time
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from etude.core.config import Config
from etude.core.errors import InputError
from etude.robots import calibration
from etude.robots.parts import Guide, Intent, Teleoperator
from etude.robots.servos import Bus, Register

TORQUE, POSITION = Register(64, 1), Register(132, 4)
_QUARTER = math.pi / 2
_CLEAR_MOVE = 0.15  # radians


class GelloConfig(Config):
    port: str
    """The serial port. A name in /dev/serial/by-id survives replugging."""
    calibration: str
    """The JSON file that calibrating saves."""
    baud: int = Field(57600, gt=0)
    pose: list[float] = Field([])
    """For calibrating: the robot's joint angles in a pose that the GELLO can be held in."""
    signs: list[Literal[-1, 1]] = Field([])
    """For calibrating: -1 for each servo that turns against its joint. Empty measures them."""
    ids: list[int] = Field([])
    """For calibrating: the servos from the base to the trigger. Empty counts from 1."""
    trigger: bool = True
    """For calibrating: whether a last servo works the gripper."""
    quarter_turns: bool = True
    """For calibrating: round offsets to quarter turns, at which the published designs mount."""


class Calibration(Config):
    """A joint is at (angle - offset) × sign, as in gello_software. All are in radians."""

    ids: list[int]
    offsets: list[float] = Field(min_length=1)
    signs: list[Literal[-1, 1]]
    pose: list[float]
    """Servos forget whole turns, so each joint is taken to start within half a turn of this."""
    trigger: tuple[float, float] | None = None
    """Its angles for a closed and for an open gripper."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_counts(self.ids, self.signs, len(self.offsets), self.trigger is not None)
        if len(self.pose) != len(self.offsets):
            raise ValueError("`pose` and `offsets` differ in length.")
        if self.trigger and self.trigger[0] == self.trigger[1]:
            raise ValueError("The trigger has no range.")
        return self


class Dynamixel(Bus):
    package, extra, protocol = "dynamixel_sdk", "gello", 2.0
    faults: ClassVar[dict[int, str]] = {
        0x80: "has a hardware fault. Check the supply's voltage, and switch it off and on"
    }

    def __init__(self, config: GelloConfig) -> None:
        super().__init__("the GELLO", config.port, config.baud)

    def angles(self, ids: Sequence[int]) -> np.ndarray:
        return np.array(self.read(POSITION, ids), np.uint32).view(np.int32) * (math.pi / 2048)


class Gello(Teleoperator):
    Config = GelloConfig

    def __init__(self, config: GelloConfig) -> None:
        super().__init__(config)
        self._bus = Dynamixel(config)
        self._saved = calibration.load(config.calibration, Calibration)

    def connect(self) -> None:
        self._joints = np.array(self._saved.pose)
        with self._bus.opening():
            self._bus.check_limp(TORQUE, self._saved.ids)

    def close(self) -> None:
        self._bus.close()

    def read(self) -> Intent:
        time.sleep(0.002)  # a fast bus would keep a core busy
        saved, grip = self._saved, None
        angles = self._bus.angles(saved.ids)
        joints = (angles[: len(saved.offsets)] - saved.offsets) * saved.signs
        self._joints = _nearest(joints, self._joints)
        if saved.trigger:
            closed, opened = saved.trigger
            angle = _nearest(angles[-1], (closed + opened) / 2)
            grip = float(np.clip((angle - closed) / (opened - closed), 0, 1))
        return Intent(engaged=None, joints=self._joints.copy(), grip=grip)

    @classmethod
    def calibrate(cls, config: GelloConfig, guide: Guide) -> str:
        if not (count := len(config.pose)):
            raise InputError(
                "Set the GELLO's `pose` to the robot's joint angles, in radians, "
                "in a pose that you can hold the GELLO in."
            )
        ids = config.ids or list(range(1, count + config.trigger + 1))
        _check_counts(ids, config.signs or [1] * count, count, config.trigger)
        bus = Dynamixel(config)
        try:
            bus.open()
            bus.check_limp(TORQUE, ids)
            guide.wait(f"Hold the GELLO as the robot stands with its joints at {config.pose}.")
            held = bus.angles(ids[:count])
            signs = config.signs or [_sign(bus, guide, i + 1, ids[i]) for i in range(count)]
            offsets = held - np.multiply(signs, config.pose)
            if config.quarter_turns:
                offsets = _rounded(offsets)
            trigger = _trigger(bus, guide, ids[-1]) if config.trigger else None
        finally:
            bus.close()
        measured = Calibration(
            ids=ids, offsets=offsets.tolist(), signs=signs, pose=config.pose, trigger=trigger
        )
        return calibration.save(config.calibration, measured)


def _nearest(angle: np.ndarray, to: np.ndarray | float) -> np.ndarray:
    return angle - math.tau * np.round((angle - to) / math.tau)


def _check_counts(ids: list[int], signs: Sequence[int], joints: int, trigger: bool) -> None:
    if len(signs) != joints:
        raise InputError(f"The GELLO has {joints} joints but {len(signs)} `signs`. Give one each.")
    servos = joints + trigger
    if not len(ids) == len(set(ids)) == servos or not all(0 <= servo <= 252 for servo in ids):
        raise InputError(f"The GELLO's `ids` are {ids}. Give {servos} different ones, up to 252.")


def _sign(bus: Dynamixel, guide: Guide, joint: int, servo: int) -> Literal[-1, 1]:
    before = bus.angles([servo])
    guide.wait(f"Turn joint {joint} by about 30°, the way in which the robot's angle grows.")
    if abs(change := (_nearest(bus.angles([servo]), before) - before)[0]) < _CLEAR_MOVE:
        raise InputError(f"Joint {joint} (servo {servo}) hardly moved. Check `ids`, and try again.")
    return 1 if change > 0 else -1


def _rounded(offsets: np.ndarray) -> np.ndarray:
    rounded = np.round(offsets / _QUARTER) * _QUARTER
    if (errors := np.degrees(np.abs(offsets - rounded))).max() > 20:
        raise InputError(
            f"Joint {errors.argmax() + 1} is {errors.max():.0f}° from where `pose` puts it. "
            "Calibrate again, or set quarter_turns=false if its servo is mounted at an angle."
        )
    return rounded


def _trigger(bus: Dynamixel, guide: Guide, servo: int) -> tuple[float, float]:
    guide.wait("Let go of the trigger.")
    opened = bus.angles([servo])
    guide.wait("Pull the trigger all the way, and keep it there.")
    closed = _nearest(bus.angles([servo]), opened)
    if abs(closed - opened)[0] < _CLEAR_MOVE:
        raise InputError(f"The trigger (servo {servo}) hardly moved. Check `ids`, and try again.")
    return float(closed[0]), float(opened[0])
