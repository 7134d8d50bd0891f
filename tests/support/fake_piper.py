"""A Piper that speaks its CAN frames on python-can's virtual bus."""

import struct
import threading
import time
import uuid

import can

from support.fake_serial import toward


class FakePiper:
    """Joints are in thousandths of a degree, and the opening is in micrometres."""

    def __init__(self, speed=2_000_000):
        self.channel = f"piper-{uuid.uuid4().hex[:8]}"
        self.keys = {"channel": self.channel, "interface": "virtual"}
        self.speed = speed
        self.positions = [10_000, 45_000, -60_000, 0, 20_000, -90_000]
        self.goals = [0] * 6
        self.opening, self.opening_goal = 30_000, 0
        self.mode = self.status = self.error_code = self.gripper_code = 0
        self.motor_codes = [0] * 6
        """0x40 is power, and the other bits are faults."""
        self.silent = False
        self.muted = set()
        """The frames that it does not send."""
        self.frames = []
        """(id, data) of all that it has received."""

    def __enter__(self):
        self._bus = can.Bus(self.channel, interface="virtual")
        self._running = True
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._running = False
        self._thread.join()
        self._bus.shutdown()

    def _serve(self):
        last = time.monotonic()
        while self._running:
            while message := self._bus.recv(0):
                self._take(message.arbitration_id, bytes(message.data))
            step, last = self.speed * (time.monotonic() - last), time.monotonic()
            for index, code in enumerate(self.motor_codes):
                if code == 0x40 and self.mode == 1 and not self.status:
                    self.positions[index] = toward(self.positions[index], self.goals[index], step)
            if self.gripper_code == 0x40:
                self.opening = toward(self.opening, self.opening_goal, step)
            for can_id, data in self._feedback().items():
                if not self.silent and can_id not in self.muted:
                    self._bus.send(can.Message(0, can_id, is_extended_id=False, data=data))
            time.sleep(0.005)

    def _take(self, can_id, data):
        if can_id == 0x150 and data[0] == 2:
            self.motor_codes, self.mode = [0] * 6, 0
        elif can_id == 0x151 and self.mode != 2:
            self.mode = data[0]
        elif 0x155 <= can_id <= 0x157:
            start = 2 * (can_id - 0x155)
            self.goals[start : start + 2] = struct.unpack(">ii", data)
        elif can_id == 0x159:
            self.opening_goal = struct.unpack_from(">i", data)[0]
            faults = 0 if data[6] & 2 else self.gripper_code & 0x3F
            self.gripper_code = faults | 0x40 * (data[6] & 1)
        elif can_id == 0x471:
            self.motor_codes = [code & ~0x40 | 0x40 * (data[1] == 2) for code in self.motor_codes]
        elif can_id == 0x475 and data[5] == 0xAE:
            self.motor_codes = [code & 0x40 for code in self.motor_codes]
        self.frames.append((can_id, data))

    def _feedback(self):
        joints = struct.pack(">6i", *map(round, self.positions))
        return {
            0x2A1: struct.pack(">6BH", self.mode, self.status, 1, 0, 0, 0, self.error_code),
            **{0x2A5 + pair: joints[8 * pair : 8 * pair + 8] for pair in range(3)},
            0x2A8: struct.pack(">ihBx", round(self.opening), 0, self.gripper_code),
            **{
                0x261 + index: struct.pack(">HhbBH", 240, 35, 30, code, 0)
                for index, code in enumerate(self.motor_codes)
            },
        }
