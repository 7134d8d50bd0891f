"""A Robotiq 2F gripper that speaks Modbus RTU on a pseudo-terminal."""

import struct
import time

from support.fake_serial import SerialDevice, toward


def crc(data):
    value = 0xFFFF
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ 0xA001 * (value & 1)
    return value.to_bytes(2, "little")


class FakeRobotiq(SerialDevice):
    """Positions run from 0, open, to 255."""

    def __init__(self, active=False, position=0, speed=5000):
        super().__init__()
        self.position, self.speed = position, speed
        self.state = 3 if active else 0
        self.fault = 0x09  # nobody has talked to it for a second
        self.blocked = False
        """Whether activating fails."""
        self.request = bytes([active, 0, 0, 0, 0, 0])
        self.writes = []
        """The six bytes of each request."""

    def advance(self, seconds):
        if self.state == 1 and time.monotonic() > self._activated + 0.03:
            self.state, self.fault, self.position = (0, 0x0D, 99) if self.blocked else (3, 0, 0)
        elif self.state == 3 and self.request[0] & 0x08 and not self.fault:
            self.position = toward(self.position, self.request[3], self.speed * seconds)

    def split(self, buffer):
        length = 9 + buffer[6] if len(buffer) > 6 and buffer[1] == 16 else 8
        return length if len(buffer) >= length else 0

    def answer(self, packet):
        device, function, address, count = struct.unpack_from(">BBHH", packet)
        if device != 9 or crc(packet[:-2]) != packet[-2:]:
            return
        if (function, address, count) == (3, 0x07D0, 3):
            status = self.request[0] & 0x09 | self.state << 4
            reply = bytes(
                [9, 3, 6, status, 0, self.fault, self.request[3], round(self.position), 0]
            )
        elif (function, address, count) == (16, 0x03E8, 3):
            self._take(packet[7:-2])
            reply = packet[:6]
        else:
            reply = bytes([9, function | 0x80, 2])
        if self.fault == 0x09:
            self.fault = 0
        yield reply + crc(reply)

    def _take(self, request):
        if not request[0] & 1:
            self.state = self.fault = 0
        elif not self.request[0] & 1:
            self.state, self._activated = 1, time.monotonic()
        self.request = request
        self.writes.append(request)
