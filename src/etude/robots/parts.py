"""What a driver offers. Everything is in metres, radians and seconds.

A driver limits nothing and decides nothing: `etude.robots.safety` does, before it is called.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import numpy as np

from etude.core.config import Config
from etude.core.errors import EtudeError, InputError
from etude.robots.kinematics import Chain

SLACK = 0.1
"""Radians by which a joint may rest outside its range, if enabling it pulls it inside."""


class DeviceError(EtudeError):
    """A device is silent, gone or faulted. The message names it, and says what to do."""


@dataclass(frozen=True)
class Joint:
    name: str
    low: float
    high: float
    speed: float
    """The most that its maker allows, in units a second."""
    unit: Literal["rad", "m"] = "rad"


class Guide(Protocol):
    """The person who calibrates."""

    def wait(self, instruction: str) -> None:
        """Return once they have done that."""

    def during(self, instruction: str) -> Iterator[None]:
        """Yield about 50 times a second, until they have done that."""


class Part(ABC):
    """Building one touches no hardware, and needs no vendor's package. Its `Config` has its keys.

    A method that talks to the device raises `DeviceError` if that does not answer soon.
    """

    Config: ClassVar[type[Config]] = Config
    simulated: ClassVar[bool] = False

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def connect(self) -> None:
        """Open the device, also after `close`. This must move nothing."""

    @abstractmethod
    def close(self) -> None:
        """Let go of it, whether or not it is open. An arm stays powered, or it would fall."""

    @classmethod
    def calibrate(cls, config: Any, guide: Guide) -> str:
        """Measure the device with a person's help, save the result, and return where."""
        raise InputError(f"{cls.__name__} has nothing for Etude to calibrate.")


class Gripper(Part):
    joint: Joint
    """Its opening, which grows as it opens."""

    @abstractmethod
    def enable(self) -> None:
        """Get ready to move, which may itself move the fingers. The operator has approved."""

    @abstractmethod
    def read(self) -> float:
        """Return the opening, within a few milliseconds."""

    @abstractmethod
    def command(self, opening: float) -> None:
        """Set out for an opening, and return at once. It is mostly the same as the last."""


class OwnGripper(Gripper):
    """One that its arm connects, enables and closes."""

    def __init__(self, joint: Joint, arm: Any) -> None:
        super().__init__(None)
        self.joint, self._arm = joint, arm

    def connect(self) -> None:
        self.read()

    def enable(self) -> None:
        pass

    def close(self) -> None:
        pass


class Arm(Part):
    joints: list[Joint]
    chain: Chain | None = None
    """Says where the tip is. Without one, the recipe may name a URDF file."""
    gripper: Gripper | None = None
    """One that is on the arm's own bus. It is connected after the arm, and closed before it."""

    @abstractmethod
    def enable(self) -> None:
        """Clear faults and power the motors, staying where it is. The operator has approved."""

    @abstractmethod
    def read(self) -> np.ndarray:
        """Return the joints' positions, within a few milliseconds. Old ones are an error."""

    @abstractmethod
    def command(self, target: np.ndarray) -> None:
        """Set out for positions that are near, and return at once."""

    def hold(self) -> None:
        """Stay where it is, under power, until the next command."""
        self.command(self.read())


class Camera(Part):
    def look_at(self, arms: Mapping[str, Arm]) -> None:
        """Learn of the robot's arms, which only a simulated camera needs."""

    @abstractmethod
    def read(self) -> np.ndarray:
        """Wait for a new frame, and return it as RGB uint8 [H, W, 3]. It has a thread to itself."""


@dataclass(frozen=True)
class Intent:
    """What a person asks of one arm. A device gives one of `joints`, `twist` and `pose`."""

    engaged: bool | None
    """Whether they are in control. None is a device without a clutch, for which a key says."""
    joints: np.ndarray | None = None
    """Where the arm's joints should be."""
    twist: np.ndarray | None = None
    """[6] from -1 to 1: how fast the tip should move along and about the base's x, y and z."""
    pose: np.ndarray | None = None
    """[4, 4]: their hand, along the base's axes. The tip follows its changes while engaged."""
    grip: float | None = None
    """From 0, closed, to 1, open. None leaves the gripper as it is."""


class Teleoperator(Part):
    def press(self, key: str) -> None:
        """Hear of a key at the operator's terminal."""

    @abstractmethod
    def read(self) -> Intent:
        """Wait for the next sample, for 20 ms or so at most. It has a thread to itself."""
