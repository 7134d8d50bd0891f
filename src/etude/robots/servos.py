"""A serial bus of servos. Feetech's package derives from Dynamixel's, so one class drives both."""

import contextlib
import termios
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from etude.core.errors import require
from etude.robots.parts import DeviceError
from etude.robots.ports import check_port

PATIENCE = 0.08
"""Seconds for which a lost or damaged reply is asked for again."""
ANY_FAULT = 0xFF


class Register(NamedTuple):
    address: int
    size: int


class Bus:
    package: ClassVar[str]
    extra: ClassVar[str]
    protocol: ClassVar[float]
    faults: ClassVar[dict[int, str]]
    """What each bit of a reply's error byte means, with the fix."""

    def __init__(self, device: str, port: str, baud: int) -> None:
        self.name, self._path, self._baud = f"{device} on {port}", port, baud
        self._port: Any = None

    def open(self) -> None:
        self.close()
        self._sdk = require(self.package, self.extra)
        check_port(self.name, self._path, self._baud, self.extra)
        self._packets = self._sdk.PacketHandler(self.protocol)
        self._port = self._sdk.PortHandler(self._path)
        with self._wire():
            if not self._port.setBaudRate(self._baud):
                raise DeviceError(f"Can't run {self.name} at {self._baud} baud. Correct `baud`.")
            self._port.ser.exclusive = True
            self._port.ser.timeout = 0.002  # at the SDK's 0, waiting for a reply takes a core
            self._port.ser.write_timeout = PATIENCE
        self._port.readPort = self._receive

    def close(self) -> None:
        port, self._port = self._port, None
        if port is not None and port.is_open:
            with contextlib.suppress(OSError):
                port.closePort()

    def read(self, register: Register, ids: Sequence[int], ignore: int = 0) -> list[int]:
        """Return each servo's value, without a sign. `ignore` has the fault bits to pass over."""
        deadline, failures = time.monotonic() + PATIENCE, 0
        with self._wire():
            while len(replies := self._ask(register, ids)) < len(ids):
                failures += 1
                if failures > 1 and time.monotonic() > deadline:
                    raise DeviceError(
                        f"Servo {ids[len(replies)]} of {self.name} {self._trouble}. "
                        "Check its power supply, and the cables up to that servo."
                    )
                time.sleep(0.003)  # the other servos are still replying
            if failures:  # if that was a late reply, the next question must not get the second
                time.sleep(0.005)
        for servo, (_, error) in zip(ids, replies, strict=True):
            if error := error & ~ignore:
                known = (text for bit, text in self.faults.items() if error & bit)
                fault = next(known, f"reports error {error:#04x}. Switch it off and on")
                raise DeviceError(f"Servo {servo} of {self.name} {fault}.")
        return [value for value, _ in replies]

    def write(self, register: Register, values: Mapping[int, int]) -> None:
        """Send each servo its value. None of them replies."""
        with self._wire():
            group = self._sdk.GroupSyncWrite(self._port, self._packets, *register)
            for servo, value in values.items():
                group.addParam(servo, list(value.to_bytes(register.size, "little")))
            if group.txPacket() != self._sdk.COMM_SUCCESS:
                raise OSError

    def ensure(self, register: Register, values: Mapping[int, int]) -> None:
        """Write until the values read back."""
        for _ in range(3):
            self.write(register, values)
            found = zip(values, self.read(register, list(values), ANY_FAULT), strict=True)
            if not (wrong := [servo for servo, value in found if value != values[servo]]):
                return
        raise DeviceError(
            f"Servo {wrong[0]} of {self.name} does not take a value for register "
            f"{register.address}. Check its cable, and switch it off and on."
        )

    def check_limp(self, torque: Register, ids: Sequence[int]) -> None:
        """Refuse a hand-held arm that is powered. Were it a robot, letting go would drop it."""
        if any(self.read(torque, ids, ANY_FAULT)):
            raise DeviceError(
                f"The motors of {self.name} are on, so nobody can move it. Check that `port` "
                "is not a robot's. If it is right, switch the device off and on."
            )

    def _ask(self, register: Register, ids: Sequence[int]) -> list[tuple[int, int]]:
        """Return values and error bytes, up to the first servo whose reply fails."""
        self._port.ser.reset_input_buffer()
        self._cutoff = time.monotonic() + PATIENCE
        group = self._sdk.GroupSyncRead(self._port, self._packets, *register)
        for servo in ids:
            group.addParam(servo)
        if group.txPacket() != self._sdk.COMM_SUCCESS:
            raise OSError
        replies = []
        for servo in ids:  # the group's own rxPacket drops the error bytes
            data, result, error = self._packets.readRx(self._port, servo, register.size)
            if result != self._sdk.COMM_SUCCESS or len(data) != register.size:
                silent = result == self._sdk.COMM_RX_TIMEOUT
                self._trouble = "does not answer" if silent else "sends damaged replies"
                break
            replies.append((int.from_bytes(data, "little"), error))
        return replies

    def _receive(self, length: int) -> bytes:
        """The SDKs look for a header for as long as any bytes come."""
        return self._port.ser.read(length) if time.monotonic() < self._cutoff else b""

    @contextlib.contextmanager
    def _wire(self) -> Iterator[None]:
        if self._port is None:
            raise DeviceError(f"The port of {self.name} is closed. Connect it first.")
        self._port.is_using = False  # an exception leaves it set
        try:
            yield
        except (OSError, termios.error):
            raise DeviceError(f"Lost {self.name}. Check its USB cable.") from None

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Open it, and close it again if the checks within fail."""
        try:
            self.open()
            yield
        except BaseException:
            self.close()
            raise
