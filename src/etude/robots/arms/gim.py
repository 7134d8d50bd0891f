"""GimArm through gim_arm_control, whose own thread runs the motors over CAN FD."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat

from etude.core.config import Config
from etude.robots.parts import Arm, DeviceError, Joint, OwnGripper
from etude.robots.vendor import Pulse, import_sdk, reporting, wait_until

RANGES = [(-1.4, 1.4), (-3.0, 0.0), (0.0, 3.0), (-1.5, 1.5), (-1.5, 1.5), (-1.88, 1.9)]
INTERFACES = Path("/sys/class/net")
INSTALL = (
    "Run `git clone https://github.com/RLinf/gim_arm_control` and "
    "`pip install ./gim_arm_control/python`."
)
_running: dict[str, Any] = {}
"""By interface. The motors are held from this process, so a controller outlives `close`."""


class GimArmConfig(Config):
    interface: str = "can0"
    """Its SocketCAN interface."""
    model: Literal["gim_arm", "gim_arm_xl"] = "gim_arm_xl"
    fingers: Literal["parallel", "single_side", "none"] = "parallel"
    """The kind of its own gripper."""
    stroke: PositiveFloat = 0.07
    """How far that opens, in metres. The arm reports only a motor's position."""


class GimArm(Arm):
    Config = GimArmConfig

    def __init__(self, config: GimArmConfig) -> None:
        super().__init__(config)
        self.joints = [Joint(f"joint{i}", *ends, 1.5) for i, ends in enumerate(RANGES, 1)]
        self.gripper = (
            None
            if config.fingers == "none"
            else GimGripper(Joint("gripper", 0.0, config.stroke, 0.1, "m"), self)
        )
        self.controller: Any = None
        self._name = f"The GimArm on {config.interface}"
        self._pulse: Pulse | None = None

    def connect(self) -> None:
        self.close()
        self._sdk, config = import_sdk("gim_arm_control", INSTALL), self.config
        with reporting(self._name, self._fix):
            controller = _running.get(config.interface)
            if controller is not None and controller.get_reading() is None:
                _running.pop(config.interface).stop()
            if config.interface not in _running:
                controller = self._sdk.GimArmController(
                    self._sdk.ControllerConfig(
                        can_interface=config.interface,
                        arm_variant=config.model,
                        enable_gripper=config.fingers != "none",
                        gripper_type=config.fingers.replace("none", "parallel"),
                    )
                )
                if not controller.start(return_to_zero=False):
                    raise ConnectionError("it did not start")
                _running[config.interface] = controller
            self.controller = _running[config.interface]
            wait_until(lambda: self.controller.get_reading() is not None, 2)
            self.reading()

    def enable(self) -> None:
        self._pulse = None
        with self.talking():
            reading = self.reading()
            self._refuse_fault(reading)
            # A mode starts from the last target, and may also reset it.
            self._send(reading.position)
            self.controller.set_mode(self._sdk.ControlMode.MOMENTUM_OBSERVER)
            self._send(reading.position)
        self._pulse = Pulse()

    def read(self) -> np.ndarray:
        return np.array(self.reading().position, float)

    def command(self, target: np.ndarray) -> None:
        with self.talking():
            self.reading()
            self._send(target)

    def close(self) -> None:
        if self._pulse:
            with suppress(DeviceError):
                self.hold()
        self.controller = self._pulse = None

    def reading(self) -> Any:
        with self.talking():
            if (reading := self.controller.get_reading()) is None:
                raise TimeoutError("it reports no state")
            if self._pulse:
                self._refuse_fault(reading)
                # A reading does not say how old it is, but the kernel counts what arrives.
                counter = INTERFACES / self.config.interface / "statistics/rx_packets"
                self._pulse.check(counter.read_text())
            return reading

    def talking(self) -> AbstractContextManager[None]:
        if self.controller is None:
            raise DeviceError(f"{self._name} is not connected. Connect it first.")
        return reporting(self._name, self._fix)

    @property
    def _fix(self) -> str:
        script = f"bash sh/init_can.sh {self.config.interface}"
        return f"Check its power and cable, and run `{script}` in gim_arm_control."

    def _refuse_fault(self, reading: Any) -> None:
        if reading.has_fault:
            raise DeviceError(
                f"{self._name} has a faulted motor. Support the arm, and switch it off and on."
            )

    def _send(self, positions: Any) -> None:
        self.controller.set_feedforward_target(np.array(positions, float), np.zeros(6), np.zeros(6))


class GimGripper(OwnGripper):
    def read(self) -> float:
        with self._arm.talking():
            if (position := self._arm.reading().gripper_position) is None:
                raise DeviceError("The GimArm reports no gripper. Plug it in, or set fingers=none.")
            closed, per_metre = self._scale()
            return (position - closed) / per_metre

    def command(self, opening: float) -> None:
        with self._arm.talking():
            closed, per_metre = self._scale()
            self._arm.controller.set_gripper(float(closed + opening * per_metre))

    def _scale(self) -> tuple[float, float]:
        closed = self._arm.controller.gripper_closed_position
        return closed, (self._arm.controller.gripper_open_position - closed) / self.joint.high
