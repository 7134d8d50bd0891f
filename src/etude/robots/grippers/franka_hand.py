"""The Franka Hand through franky. Its moves and readings both block, so each has a thread."""

import threading
import time
from collections.abc import Callable
from typing import Any

from pydantic import Field

from etude.core.config import Config
from etude.core.errors import first_line, require
from etude.robots.parts import DeviceError, Gripper, Joint
from etude.robots.vendor import reporting

STROKE = 0.08
NEAR = 0.002
"""Smaller changes are not worth a move, which can't be interrupted."""
SHUT = 0.005
"""A smaller opening is a request to grasp."""
SILENCE = 1.0
FIX = "Check its cable and address, that Desk lists it as the end effector, and that FCI is active."


class FrankaHandConfig(Config):
    address: str
    """The IP address of its arm's control box."""
    speed: float = Field(0.1, gt=0, le=0.1)
    """In metres a second."""
    force: float = Field(30, gt=0, le=70)
    """With which it grasps, in newtons."""


class _Link:
    """One connection, which ends once both of its threads have."""

    def __init__(self, franky: Any, config: FrankaHandConfig) -> None:
        self._refusal, self._config = franky.CommandException, config
        self._hand = franky.Gripper(config.address)
        self.state, self.heard = self._hand.state, time.monotonic()
        self.target: float | None = None
        self.fault: str | None = None
        self.enabled = False
        self._sent: float | None = None
        self._ended = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(step,), daemon=True)
            for step in (self._listen, self._move)
        ]
        for thread in self._threads:
            thread.start()

    def end(self) -> None:
        self._ended.set()
        for thread in self._threads:
            thread.join(1.5)
        self._hand = None

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self._ended.wait(0.005):
                step()
        except Exception as error:
            self.fault = first_line(error)

    def _listen(self) -> None:
        self.state, self.heard = self._hand.state, time.monotonic()

    def _move(self) -> None:
        if self.enabled and self.state.max_width < SHUT:  # not homed since it was powered
            if not self._hand.homing():
                raise RuntimeError("it could not find its stroke")
            self._listen()
        target = self.target
        if target is None or (self._sent is not None and abs(target - self._sent) < NEAR):
            return
        self._sent, closing = target, target < self.state.width + NEAR
        if closing and self.state.is_grasped:
            return
        if (target < SHUT or not self._reaches(target)) and closing:
            self._hand.grasp(target, self._config.speed, self._config.force, STROKE, STROKE)

    def _reaches(self, target: float) -> bool:
        try:
            return self._hand.move(min(target, self.state.max_width), self._config.speed)
        except self._refusal:
            if target > self.state.width:
                raise
            return False  # something is between the fingers


class FrankaHand(Gripper):
    Config = FrankaHandConfig

    def __init__(self, config: FrankaHandConfig) -> None:
        super().__init__(config)
        self.joint = Joint("gripper", 0.0, STROKE, 0.1, "m")
        self._name = f"The Franka Hand at {config.address}"
        self._link: _Link | None = None

    def connect(self) -> None:
        self.close()
        with reporting(self._name, FIX):
            self._link = _Link(require("franky", "franka"), self.config)

    def enable(self) -> None:
        self._live().enabled = True

    def read(self) -> float:
        return self._live().state.width

    def command(self, opening: float) -> None:
        self._live().target = float(opening)

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.end()

    def _live(self) -> _Link:
        if (link := self._link) is None:
            raise DeviceError(f"{self._name} is not connected. Connect it first.")
        if link.fault or time.monotonic() - link.heard > SILENCE:
            raise DeviceError(f"{self._name} failed ({link.fault or 'it is silent'}). {FIX}")
        return link
