"""Robotiq's 2F-85 and 2F-140, over Modbus RTU.

An exchange takes 5 to 20 ms, so a thread does the talking while the control loop runs.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pydantic import Field

from etude.core.config import Config
from etude.core.errors import require
from etude.robots.parts import DeviceError, Gripper, Joint
from etude.robots.ports import check_port

_REQUEST, _STATUS = 0x03E8, 0x07D0
_ACTIVATE, _GO = 0x0100, 0x0800
_SPEEDS = {85: 0.15, 140: 0.25}
_ACTIVATION_TIME, _STALE = 10.0, 0.25
_NEEDS_RESET = 0x0A  # the first of the major faults
_FAULTS = {  # codes 5, 7 and 9 pass by themselves
    0x08: "is too hot. Let it cool",
    0x0A: "has too little voltage. Check its 24 V supply",
    0x0B: "is releasing its fingers. Enable it again once they have stopped",
    0x0C: "has an internal fault. Switch it off and on",
    0x0D: "could not activate. Clear the way of its fingers, and enable it again",
    0x0E: "drew too much current. Free its fingers, and enable it again",
    0x0F: "has released its fingers. Enable it again",
}


class RobotiqConfig(Config):
    port: str
    """The RS-485 adapter's serial port. A name in /dev/serial/by-id survives replugging."""
    model: Literal[85, 140] = 85
    """The stroke in millimetres."""
    speed: float = Field(1.0, ge=0, le=1)
    """From the slowest that it closes to the fastest."""
    force: float = Field(0.25, ge=0, le=1)
    """From the weakest that it grips to the strongest."""
    baud: int = Field(115200, gt=0)
    device_id: int = Field(9, ge=1, le=247)
    """Its Modbus address."""


class Status(NamedTuple):
    active: bool
    fault: int
    position: int
    """From 0, open, to 255."""
    time: float


class Robotiq(Gripper):
    Config = RobotiqConfig

    def __init__(self, config: RobotiqConfig) -> None:
        super().__init__(config)
        self.joint = Joint("gripper", 0.0, config.model / 1000, _SPEEDS[config.model], "m")
        self._name = f"Robotiq gripper on {config.port}"
        self._client: Any = None
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._failure: str | None = None
        self._target: int | None = None

    def connect(self) -> None:
        self.close()
        config = self.config
        modbus = require("pymodbus.client", "robotiq")
        self._errors = OSError, require("pymodbus", "robotiq").ModbusException
        check_port(f"the {self._name}", config.port, config.baud, "robotiq")
        self._client = modbus.ModbusSerialClient(
            config.port, baudrate=config.baud, timeout=0.033, retries=2
        )
        try:
            self._poll()
        except BaseException:
            self.close()
            raise
        self._start(enabled=False)

    def close(self) -> None:
        self._stop()
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(OSError):
                client.close()

    def enable(self) -> None:
        self._check_link()
        self._stop()
        try:
            status = self._poll()
            if not status.active or status.fault >= _NEEDS_RESET:  # else it keeps what it holds
                self._write(0)
                self._wait(lambda now: not now.active and now.fault < _NEEDS_RESET)
                self._write(_ACTIVATE)
                self._wait(lambda now: now.active or now.fault in _FAULTS)
            self._check_status()
        except DeviceError:
            self._start(enabled=False)
            raise
        self._start(enabled=True)

    def read(self) -> float:
        self._check_link()
        if self._enabled:  # until then, a fault is for `enable` to clear
            self._check_status()
        return self.joint.high * (1 - self._status.position / 255)

    def command(self, opening: float) -> None:
        self.read()
        if not self._enabled:  # the request would activate it, which moves the fingers
            raise DeviceError(f"The {self._name} is not enabled. Enable it first.")
        target = min(max(round(255 * (1 - opening / self.joint.high)), 0), 255)
        if target != self._target:
            self._target = target
            self._wake.set()

    def _check_link(self) -> None:
        if self._thread is None:
            raise DeviceError(f"The {self._name} is not connected. Connect it first.")
        if self._failure:
            raise DeviceError(self._failure)
        deadline = time.monotonic() + 0.05  # this whole process may have been paused
        while time.monotonic() - self._status.time > _STALE:
            if time.monotonic() > deadline:
                raise DeviceError(f"The {self._name} has stopped reporting. Check its USB cable.")
            time.sleep(0.002)

    def _check_status(self) -> None:
        status = self._status
        if status.fault in _FAULTS:
            raise DeviceError(f"The {self._name} {_FAULTS[status.fault]}.")
        if not status.active:
            raise DeviceError(f"The {self._name} was reset. Check its supply, and enable it again.")

    def _start(self, enabled: bool) -> None:
        self._target = None
        self._enabled, self._running, self._failure = enabled, True, None
        self._thread = threading.Thread(target=self._talk, name="robotiq", daemon=True)
        self._thread.start()

    def _stop(self) -> None:
        if self._thread is not None:
            self._running = False
            self._wake.set()
            self._thread.join()
            self._thread = None

    def _talk(self) -> None:
        sent = None
        speed, force = round(255 * self.config.speed), round(255 * self.config.force)
        try:
            while True:
                self._wake.wait(0.01)
                self._wake.clear()
                running, target = self._running, self._target  # so the last command is not lost
                if target is not None and target != sent:
                    self._write(_ACTIVATE | _GO, target, speed << 8 | force)
                    sent = target
                if not running:
                    return
                self._poll()
        except DeviceError as error:
            self._failure = str(error)

    def _wait(self, until: Callable[[Status], bool]) -> None:
        deadline = time.monotonic() + _ACTIVATION_TIME
        while not until(status := self._poll()):
            if time.monotonic() > deadline:
                raise DeviceError(f"The {self._name} {_FAULTS.get(status.fault, _FAULTS[0x0D])}.")
            time.sleep(0.01)

    def _poll(self) -> Status:
        registers = self._exchange(self._client.read_holding_registers, _STATUS, count=3).registers
        if len(registers) != 3:
            raise DeviceError(f"The {self._name} answers as another device would. Check `port`.")
        state, fault, position = (register >> 8 for register in registers)
        self._status = Status(state & 0x31 == 0x31, fault & 0x0F, position, time.monotonic())
        return self._status

    def _write(self, action: int, target: int = 0, effort: int = 0) -> None:
        self._exchange(self._client.write_registers, _REQUEST, values=[action, target, effort])

    def _exchange(self, request: Callable[..., Any], address: int, **arguments: Any) -> Any:
        try:
            reply = request(address, device_id=self.config.device_id, **arguments)
        except self._errors:
            raise DeviceError(
                f"The {self._name} gives no valid answer. "
                "Check its cables and its 24 V supply, then `baud` and `device_id`."
            ) from None
        if reply.isError():
            raise DeviceError(f"The {self._name} refuses a request. Check `port` and `device_id`.")
        return reply
