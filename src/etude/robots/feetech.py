"""The six STS3215 servos of an SO101, leader or follower, calibrated as LeRobot does it."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from etude.core.config import Config
from etude.core.errors import InputError
from etude.robots import calibration
from etude.robots.parts import DeviceError, Guide, Joint
from etude.robots.servos import ANY_FAULT, Bus, Register

NAMES = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
IDS = (1, 2, 3, 4, 5, 6)
TURN = 4096
TICK = 2 * math.pi / (TURN - 1)
"""In radians. LeRobot divides a turn by 4095, so its data sets and models do too."""
SPEED = 4.7  # 45 turns a minute
OVERLOAD = 0x20

MODEL, LOWEST, HIGHEST = Register(3, 2), Register(9, 2), Register(11, 2)
PHASE, OFFSET, MODE = Register(18, 1), Register(31, 2), Register(33, 1)
TORQUE, GOAL = Register(40, 1), Register(42, 2)
LOCK, POSITION = Register(55, 1), Register(56, 2)
_STS3215, _MANY_TURNS, _LEAST_RANGE = 777, 0x10, 200


class FeetechConfig(Config):
    port: str
    """The serial port, such as /dev/ttyACM0. A name in /dev/serial/by-id survives replugging."""
    calibration: str
    """The JSON file that calibrating saves, or LeRobot's file for this arm."""


class Servo(Config):
    id: int = Field(ge=0, le=252)
    drive_mode: Literal[0, 1]
    homing_offset: int = Field(gt=-TURN // 2, lt=TURN // 2)
    range_min: int = Field(ge=0, lt=TURN)
    range_max: int = Field(ge=0, lt=TURN)


class Calibration(Config):
    shoulder_pan: Servo
    shoulder_lift: Servo
    elbow_flex: Servo
    wrist_flex: Servo
    wrist_roll: Servo
    gripper: Servo

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, servo in self:
            if servo.range_min >= servo.range_max:
                raise ValueError(f"{name} has no range: range_min must be below range_max.")
            if servo.drive_mode and name != "gripper":
                raise ValueError(
                    f"{name} has drive_mode 1, with which LeRobot's degrees and its ±100 "
                    "run in opposite directions."
                )
        if len({servo.id for _, servo in self}) < len(NAMES):
            raise ValueError("Two servos have the same id.")
        return self


class Axis:
    """Converts a servo's ticks. A joint's zero is mid-range, and the gripper's is closed."""

    def __init__(self, name: str, servo: Servo) -> None:
        self.servo, self._step = servo, -TICK if servo.drive_mode else TICK
        ends = servo.range_min, servo.range_max
        self._zero = ends[servo.drive_mode] if name == "gripper" else sum(ends) / 2
        low, high = sorted(self.angle(end) for end in ends)
        self.joint = Joint(name, low, high, SPEED)

    def angle(self, ticks: int) -> float:
        return (ticks - self._zero) * self._step

    def ticks(self, angle: float) -> int:
        """A goal stays within the range, as the servo would make it."""
        ticks = round(angle / self._step + self._zero)
        return min(max(ticks, self.servo.range_min), self.servo.range_max)


def load_axes(path: str) -> list[Axis]:
    return [Axis(name, servo) for name, servo in calibration.load(path, Calibration)]


class Feetech(Bus):
    package, extra, protocol = "scservo_sdk", "feetech", 0
    faults: ClassVar[dict[int, str]] = {
        0x01: "has the wrong voltage. Check the power supply",
        0x02: "has a fault in its angle sensor. Switch it off and on, or replace it",
        0x04: "is too hot. Let it cool",
        0x08: "draws too much current. Free the joint, and switch it off and on",
        OVERLOAD: "is overloaded. Free the joint, or lighten the load",
    }

    def __init__(self, device: str, config: FeetechConfig) -> None:
        super().__init__(device, config.port, 1_000_000)
        self._file = config.calibration

    def angles(self, axes: Sequence[Axis], ignore: int = 0) -> np.ndarray:
        values = self.read(POSITION, [axis.servo.id for axis in axes], ignore)
        return np.array([a.angle(_signed(v, 15)) for a, v in zip(axes, values, strict=True)])

    def check(self, axes: Sequence[Axis]) -> None:
        """Refuse servos that the calibration was not measured on."""
        ids = [axis.servo.id for axis in axes]
        self._check_models(ids)
        for register, wanted in _stored([axis.servo for axis in axes]).items():
            for axis, found in zip(axes, self.read(register, ids, ANY_FAULT), strict=True):
                if found != wanted[axis.servo.id]:
                    raise DeviceError(
                        f"{self._file} differs from what {axis.joint.name} of {self.name} has "
                        "stored, so its angles would be wrong. Check that `port` and "
                        "`calibration` belong to the same arm, or calibrate it again."
                    )

    def calibrate(self, guide: Guide) -> str:
        """The stored offsets and ranges change only once the new ones are in the file."""
        try:
            self.open()
            self._check_models(IDS)
            guide.wait(f"Hold {self.name} or lay it down: its motors are about to let go.")
            self.ensure(TORQUE, dict.fromkeys(IDS, 0))
            phases = zip(IDS, self.read(PHASE, IDS, ANY_FAULT), strict=True)
            single_turn = {servo: phase & ~_MANY_TURNS for servo, phase in phases}
            self._store({MODE: dict.fromkeys(IDS, 0), PHASE: single_turn})
            servos = self._measure(guide)
            path = calibration.save(self._file, Calibration(**servos))
            self._store(_stored(list(servos.values())))
            return path
        finally:
            self.close()

    def _measure(self, guide: Guide) -> dict[str, Servo]:
        earlier = np.array([_signed(value, 11) for value in self.read(OFFSET, IDS, OVERLOAD)])

        def encoders() -> np.ndarray:
            return (earlier + [_signed(v, 15) for v in self.read(POSITION, IDS, OVERLOAD)]) % TURN

        guide.wait("Move every joint to the middle of its range, with the gripper half open.")
        middle = TURN // 2 - 1
        offsets = np.minimum(encoders() - middle, middle)
        sweep = guide.during("Move each joint but wrist_roll, and the gripper, from end to end.")
        seen = np.array(
            [np.full(len(IDS), middle), *((encoders() - offsets) % TURN for _ in sweep)]
        )
        wrapped = np.abs(np.diff(seen, axis=0)).max(axis=0, initial=0) > 3 * TURN // 4
        servos = {}
        for index, name in enumerate(NAMES):
            low, high = int(seen[:, index].min()), int(seen[:, index].max())
            if name == "wrist_roll":
                low, high = 0, TURN - 1
            elif wrapped[index]:
                raise InputError(f"{name} did not start in the middle. Calibrate again.")
            elif high - low < _LEAST_RANGE:
                raise InputError(f"{name} hardly moved. Calibrate again, and take it to both ends.")
            servos[name] = Servo(
                id=IDS[index],
                drive_mode=0,
                homing_offset=int(offsets[index]),
                range_min=low,
                range_max=high,
            )
        return servos

    def _store(self, settings: dict[Register, dict[int, int]]) -> None:
        self.ensure(LOCK, dict.fromkeys(IDS, 0))
        for register, values in settings.items():
            self.ensure(register, values)
        self.ensure(LOCK, dict.fromkeys(IDS, 1))

    def _check_models(self, ids: Sequence[int]) -> None:
        for servo, model in zip(ids, self.read(MODEL, ids, ANY_FAULT), strict=True):
            if model != _STS3215:
                raise DeviceError(
                    f"Servo {servo} of {self.name} is model {model}, not an STS3215. Check `port`."
                )


def _stored(servos: Sequence[Servo]) -> dict[Register, dict[int, int]]:
    """Return what calibrated servos keep in their EEPROM."""
    return {
        OFFSET: {s.id: abs(s.homing_offset) | (s.homing_offset < 0) << 11 for s in servos},
        LOWEST: {s.id: s.range_min for s in servos},
        HIGHEST: {s.id: s.range_max for s in servos},
        MODE: {s.id: 0 for s in servos},
    }


def _signed(value: int, sign_bit: int) -> int:
    return -(value ^ 1 << sign_bit) if value >> sign_bit & 1 else value
