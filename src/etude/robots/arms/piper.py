"""AgileX's Piper, over CAN.

Frame 0x150 is never sent: its "stop" lets the arm sink, and its "resume" cuts the power.
"""

import math
import threading
import time
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from etude.core.config import Config
from etude.core.errors import first_line, require
from etude.robots.kinematics import Chain, frame
from etude.robots.parts import SLACK, Arm, DeviceError, Gripper, Joint

_LIMITS = np.radians([(-150, 150), (0, 180), (-170, 0), (-100, 100), (-70, 70), (-120, 120)])
_SPEED, _FINGER_SPEED, _FINGERTIPS = 3.0, 0.1, 0.1358
_STATUS, _JOINTS, _GRIPPER, _MOTORS = 0x2A1, range(0x2A5, 0x2A8), 0x2A8, range(0x261, 0x267)
_STALE, _MOTORS_STALE, _START_TIME, _ENABLE_TIME = 0.07, 0.25, 0.5, 5.0
_CAN_CONTROL, _TEACHING, _MOVE_JOINTS, _ALL, _YES = 1, 2, 1, 7, 0xAE
_POWERED = 0x40
_FAULTS = {
    0x01: "too little voltage",
    0x02: "a hot motor",
    0x04: "too much current",
    0x08: "a hot driver",
    0x10: "a collision or a sensor fault",
    0x20: "a driver fault",
    0x80: "a stall",
}
_RESTART = "If enabling it again fails, support the arm and switch it off and on."


class PiperConfig(Config):
    channel: str = "can0"
    """The CAN interface, which must be up at 1 Mbit/s."""
    interface: str = "socketcan"
    """python-can's name for the kind of adapter."""
    speed_percent: int = Field(50, ge=1, le=100)
    """The arm's own limit on its speed, of which 100 is 3 rad/s."""
    gripper_stroke: float | None = Field(0.07, gt=0, le=0.15)
    """In metres, or null if AgileX's gripper is not fitted."""
    gripper_effort: float = Field(1.0, gt=0, le=5)
    """In newton metres."""
    old_zeros: bool = False
    """Whether the firmware is older than S-V1.6-3, which moved two joints' zeros by 2°."""


def chain(config: PiperConfig) -> Chain:
    quarter, shift = math.pi / 2, 2 * config.old_zeros
    rows = [
        (0, 0, 0.123, 0),
        (0, -quarter, 0, math.radians(-172.22 - shift)),
        (0.28503, 0, 0, math.radians(-102.78 + shift)),
        (-0.02198, quarter, 0.25075, 0),
        (0, -quarter, 0, 0),
        (0, quarter, 0.091, 0),
    ]
    return Chain.from_dh(rows, frame((0, 0, _FINGERTIPS if config.gripper_stroke else 0)))


class Connection:
    """The SDK, with a reader of our own: its reader notes no frame's age, and outlives `close`."""

    _taken: ClassVar[set[str]] = set()

    def __init__(self, config: PiperConfig) -> None:
        self.name, self._config = f"Piper on {config.channel}", config
        self._fix = (
            "Check its power and its CAN cable, and run "
            f"`sudo ip link set {config.channel} up type can bitrate 1000000`."
        )
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        self.close()
        channel, package = self._config.channel, require("piper_sdk", "piper")
        if channel in self._taken:  # the SDK would give both the same object
            raise DeviceError(f"Two Pipers are on {channel}. Give each its own `channel`.")
        self._sdk = package.C_PiperInterface_V2(
            channel, can_auto_init=False, logger_level=package.LogLevel.SILENT
        )
        try:
            self._sdk.CreateCanBus(channel, self._config.interface)
        except ConnectionError as error:
            reason = first_line(error.__context__ or error)
            raise DeviceError(f"Can't open the {self.name} ({reason}). {self._fix}") from None
        self._can = self._sdk.GetCanBus()
        if self._can.recv_bus is None:
            raise DeviceError(f"Can't open the {self.name}. Check `interface`. {self._fix}")
        wanted = [_STATUS, *_JOINTS, _GRIPPER, *_MOTORS]  # the rest takes long to parse
        self._can.recv_bus.set_filters([{"can_id": i, "can_mask": 0x7FF} for i in wanted])
        self._send, self._can.SendCanMessage = self._can.SendCanMessage, self._send_or_raise
        self._heard: dict[int, float] = {}
        self._running = True
        self._taken.add(channel)
        self._thread = threading.Thread(target=self._listen, name="piper", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread is not None:
            self._running = False
            self._thread.join()
            self._thread = None
            self._can.Close()
            self._taken.discard(self._config.channel)

    @property
    def sdk(self) -> Any:
        if self._thread is None:
            raise DeviceError(f"The {self.name} is not connected. Connect it first.")
        return self._sdk

    def fresh(self, frames: Iterable[int], age: float = _STALE, wait: float = 0.03) -> Any:
        """Return the SDK, once it has recent frames. This whole process may have been paused."""
        sdk, deadline = self.sdk, time.monotonic() + wait
        for can_id in frames:
            while time.monotonic() - self._heard.get(can_id, -math.inf) > age:
                if time.monotonic() < deadline:
                    time.sleep(0.002)
                elif can_id == _GRIPPER:
                    raise DeviceError(
                        f"The gripper of the {self.name} is silent. "
                        "Check its cable, or set gripper_stroke=null if there is none."
                    )
                else:
                    raise DeviceError(f"The {self.name} is silent. {self._fix}")
        return sdk

    def _listen(self) -> None:
        errors = OSError, require("can", "piper").CanError
        while self._running:
            try:
                message = self._can.recv_bus.recv(0.02)
            except errors:  # `fresh` reports the silence
                time.sleep(0.02)
                continue
            if message is not None and not message.is_error_frame and len(message.data) == 8:
                self._sdk.ParseCANFrame(message)
                self._heard[message.arbitration_id] = time.monotonic()

    def _send_or_raise(self, *arguments: Any) -> Any:
        """The SDK only logs a frame that it fails to send."""
        if (status := self._send(*arguments)) is not self._can.CAN_STATUS.SEND_MESSAGE_SUCCESS:
            raise DeviceError(f"Can't send to the {self.name}. {self._fix}")
        return status


class Piper(Arm):
    Config = PiperConfig

    def __init__(self, config: PiperConfig) -> None:
        super().__init__(config)
        speed = _SPEED * config.speed_percent / 100
        self.joints = [
            Joint(f"joint{number}", low, high, speed)
            for number, (low, high) in enumerate(_LIMITS.tolist(), 1)
        ]
        self.chain, self._link = chain(config), Connection(config)
        self.gripper = Fingers(config, self._link) if config.gripper_stroke else None
        self._enabled, self._holding = False, True

    def connect(self) -> None:
        self._enabled, self._holding = False, True
        self._link.open()
        try:
            self._link.fresh([_STATUS, *_JOINTS, *_MOTORS], _START_TIME, _START_TIME)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._link.close()

    def enable(self) -> None:
        sdk, name = self._link.fresh([_STATUS]), self._link.name
        status = sdk.GetArmStatus().arm_status
        if status.ctrl_mode == _TEACHING or status.arm_status.name == "EMERGENCY_STOP":
            raise DeviceError(
                f"The {name} is stopped or in teaching mode, which it leaves only by losing "
                "power. Support the arm, and switch it off and on."
            )
        present = self._positions()
        if (outside := np.abs(present - present.clip(*_LIMITS.T))).max() > SLACK:
            raise DeviceError(
                f"joint{outside.argmax() + 1} of the {name} is outside its range, "
                "and would jump into it. Move it there by hand."
            )
        present = present.clip(*_LIMITS.T)
        sdk.JointConfig(_ALL, clear_err=_YES)
        sdk.JointCtrl(*_millidegrees(present))  # it may remember an earlier target
        deadline = time.monotonic() + _ENABLE_TIME
        while True:
            sdk.EnableArm(_ALL)
            self.command(present)
            time.sleep(0.02)
            if not (fault := self._fault()):
                break
            if time.monotonic() > deadline:
                raise DeviceError(f"The {name} {fault}. {_RESTART}")
        self._enabled = self._holding = True

    def read(self) -> np.ndarray:
        positions = self._positions()
        if self._enabled and (fault := self._fault()):  # until then, `enable` may clear it
            raise DeviceError(f"The {self._link.name} {fault}. {_RESTART}")
        return positions

    def command(self, target: np.ndarray) -> None:
        self._holding = False
        self._link.sdk.MotionCtrl_2(_CAN_CONTROL, _MOVE_JOINTS, self.config.speed_percent)
        self._link.sdk.JointCtrl(*_millidegrees(target))

    def hold(self) -> None:
        present = self._positions()
        if not self._holding:  # or it would follow its own sag
            self.command(present.clip(*_LIMITS.T))
            self._holding = True

    def _positions(self) -> np.ndarray:
        state = self._link.fresh(_JOINTS).GetArmJointMsgs().joint_state
        return np.radians([getattr(state, f"joint_{number}") / 1000 for number in range(1, 7)])

    def _fault(self) -> str | None:
        status = self._link.fresh([_STATUS]).GetArmStatus().arm_status
        motors = self._link.fresh(_MOTORS, _MOTORS_STALE).GetArmLowSpdInfoMsgs()
        if status.arm_status:
            return f"reports '{status.arm_status.name.lower().replace('_', ' ')}'"
        for number in range(1, 7):
            code = getattr(motors, f"motor_{number}").foc_status_code
            if status.err_code >> number - 1 & 1:
                return f"has lost contact with joint{number}"
            if fault := _named(code):
                return f"reports {fault} in joint{number}"
            if not code & _POWERED:
                return f"has no power in joint{number}"
        return None if status.ctrl_mode == _CAN_CONTROL else "is not under CAN control"


class Fingers(Gripper):
    def __init__(self, config: PiperConfig, link: Connection) -> None:
        super().__init__(config)
        self.joint = Joint("gripper", 0.0, self.config.gripper_stroke, _FINGER_SPEED, "m")
        self._link, self._enabled = link, False

    def connect(self) -> None:
        self._enabled = False
        self._link.fresh([_GRIPPER], _START_TIME, _START_TIME)

    def close(self) -> None:
        """The arm closes the bus."""

    def enable(self) -> None:
        deadline, present = time.monotonic() + _ENABLE_TIME, self._state().grippers_angle / 1e6
        while fault := self._fault():  # a sound one is left alone, and keeps what it holds
            if time.monotonic() > deadline:
                raise DeviceError(fault)
            self._send(present, clear=True)
            time.sleep(0.02)
        self._enabled = True

    def read(self) -> float:
        if self._enabled and (fault := self._fault()):
            raise DeviceError(fault)
        return self._state().grippers_angle / 1e6

    def command(self, opening: float) -> None:
        self._send(opening, clear=False)

    def _send(self, opening: float, clear: bool) -> None:
        effort = round(self.config.gripper_effort * 1000)
        self._link.sdk.GripperCtrl(max(round(opening * 1e6), 0), effort, 0x03 if clear else 0x01)

    def _state(self) -> Any:
        return self._link.fresh([_GRIPPER]).GetArmGripperMsgs().gripper_state

    def _fault(self) -> str | None:
        code = self._state().status_code & 0x7F  # its last bit says that it has been zeroed
        if code == _POWERED:
            return None
        return f"The gripper of the {self._link.name} has {_named(code) or 'no power'}. {_RESTART}"


def _named(code: int) -> str | None:
    return next((fault for bit, fault in _FAULTS.items() if code & bit), None)


def _millidegrees(angles: np.ndarray) -> list[int]:
    return [round(math.degrees(angle) * 1000) for angle in angles]
