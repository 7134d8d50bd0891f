"""Feetech and Dynamixel servos that speak their wire protocols on a pseudo-terminal."""

import json
import struct
import time
from pathlib import Path

from support.fake_serial import SerialDevice, toward

NAMES = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
OFFSETS = [-1470, 157, 0, 900, -35, 2000]
RANGES = [(758, 3292), (812, 3201), (900, 3100), (870, 3225), (0, 4095), (2030, 3470)]
SYNC_READ, SYNC_WRITE = 0x82, 0x83


class FakeSO101(SerialDevice):
    """Six calibrated STS3215s. Each list has the gripper last, and is in ticks."""

    def __init__(self, speed=3000):
        super().__init__()
        self.speed = speed
        """Ticks a second."""
        self.positions = [(low + high) // 2 for low, high in RANGES]
        self.writes = []
        """(time.monotonic(), goals) after each write of a goal."""
        self.log = []
        """The address of each write."""
        self.errors = [0] * 6
        self.absent = set()
        self.memory = [bytearray(90) for _ in NAMES]
        for index, (offset, (low, high)) in enumerate(zip(OFFSETS, RANGES, strict=True)):
            stored = {3: 777, 9: low, 11: high, 18: 0x1C, 31: abs(offset) + 2048 * (offset < 0)}
            for address, value in stored.items():
                self.set(index, address, value)
            self.memory[index][55] = 1
        self.eeprom = [memory[:40] for memory in self.memory]
        """What would outlast a loss of power."""

    def get(self, index, address):
        return struct.unpack_from("<H", self.memory[index], address)[0]

    def set(self, index, address, value):
        struct.pack_into("<H", self.memory[index], address, value)

    @property
    def goals(self):
        return [self.get(index, 42) for index in range(6)]

    @property
    def torque(self):
        return [bool(memory[40]) for memory in self.memory]

    def offset(self, index):
        value = self.get(index, 31)
        return 2048 - value if value >= 2048 else value

    def write_calibration(self, path):
        """Write the file that LeRobot would have for this arm, and return its name."""
        servos = {
            name: {
                "id": index + 1,
                "drive_mode": 0,
                "homing_offset": self.offset(index),
                "range_min": self.get(index, 9),
                "range_max": self.get(index, 11),
            }
            for index, name in enumerate(NAMES)
        }
        Path(path).write_text(json.dumps(servos, indent=4))
        return str(path)

    def advance(self, seconds):
        for index, (goal, powered) in enumerate(zip(self.goals, self.torque, strict=True)):
            if powered and self.speed:
                goal = min(max(goal, self.get(index, 9)), self.get(index, 11))
                self.positions[index] = toward(self.positions[index], goal, self.speed * seconds)

    def split(self, buffer):
        return buffer[3] + 4 if len(buffer) > 3 and len(buffer) >= buffer[3] + 4 else 0

    def answer(self, packet):
        if packet[:3] != b"\xff\xff\xfe" or sum(packet[2:]) % 256 != 255:
            return
        instruction, address, size, *rest = packet[4:-1]
        if instruction == SYNC_WRITE:
            for start in range(0, len(rest), size + 1):
                self._write(rest[start] - 1, address, bytes(rest[start + 1 : start + 1 + size]))
            self.log.append(address)
            if address == 42:
                self.writes.append((time.monotonic(), self.goals))
        elif instruction == SYNC_READ:
            for servo in rest:
                if 1 <= servo <= 6 and servo not in self.absent:
                    position = round(self.positions[servo - 1])
                    self.set(servo - 1, 56, abs(position) + 0x8000 * (position < 0))
                    data = self.memory[servo - 1][address : address + size]
                    body = bytes([servo, size + 2, self.errors[servo - 1], *data])
                    yield b"\xff\xff" + body + bytes([255 - sum(body) % 256])

    def _write(self, index, address, data):
        memory, offset = self.memory[index], self.offset(index)
        memory[address : address + len(data)] = data
        if address < 40 and not memory[55]:
            self.eeprom[index][address : address + len(data)] = data
        if address == 31:
            self.positions[index] = (self.positions[index] + offset - self.offset(index)) % 4096
        if address == 42:
            self.errors[index] &= ~0x20  # a new goal clears an overload


def _crc(data):
    crc = 0
    for byte in data:
        crc ^= byte << 8
        for _ in range(8):
            crc = (crc << 1 ^ 0x8005 * (crc >> 15)) & 0xFFFF
    return crc.to_bytes(2, "little")


class FakeGello(SerialDevice):
    """Dynamixels on protocol 2.0. `positions` has each id's ticks."""

    def __init__(self, positions):
        super().__init__()
        self.positions, self.errors = dict(positions), {}
        self.torque = False
        self.instructions = set()

    def split(self, buffer):
        length = 7 + int.from_bytes(buffer[5:7], "little")
        return length if len(buffer) >= length else 0

    def answer(self, packet):
        if packet[:4] != b"\xff\xff\xfd\x00" or _crc(packet[:-2]) != packet[-2:]:
            return
        self.instructions.add(packet[7])
        if packet[7] == SYNC_READ:
            address, size = struct.unpack_from("<HH", packet, 8)
            for servo in (servo for servo in packet[12:-2] if servo in self.positions):
                memory = bytearray(147)
                memory[64] = self.torque
                struct.pack_into("<i", memory, 132, self.positions[servo])
                body = bytes([0x55, self.errors.get(servo, 0), *memory[address : address + size]])
                body = body.replace(b"\xff\xff\xfd", b"\xff\xff\xfd\xfd")
                reply = b"\xff\xff\xfd\x00" + struct.pack("<BH", servo, len(body) + 2) + body
                yield reply + _crc(reply)


class Person:
    """A guide. Each step is a function to call, or a list of them to call one sample apart."""

    def __init__(self, *steps):
        self.steps = list(steps)

    def wait(self, instruction):
        self.steps.pop(0)()

    def during(self, instruction):
        for move in self.steps.pop(0):
            move()
            yield
