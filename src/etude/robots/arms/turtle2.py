"""One arm of an XSquare Turtle2, over ROS 1. It takes poses, which stand in for its joints."""

import functools
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat

from etude.core.config import Config
from etude.robots.kinematics import Chain, Link, Vector, X, Y, Z, frame
from etude.robots.parts import Arm, DeviceError, Joint, OwnGripper
from etude.robots.vendor import Pulse, import_sdk, reporting, wait_until

SIDES = ("left", "right")
OPEN = 5.0
"""What the robot calls a fully open gripper."""
PATIENCE = 3.0
NAME = "The Turtle2"
FIX = "Check ROS_MASTER_URI, and that the nodes of both arms are running."
INSTALL = (
    "On the robot's computer, source its ROS workspace and run "
    "`pip install git+https://github.com/RLinf/xsquare_turtle_basics`."
)


class PoseChain(Chain):
    """Takes x, y, z, roll, pitch and yaw about fixed axes. As links, yaw comes first."""

    ORDER = (0, 1, 2, 5, 4, 3)

    def __init__(self, tip: np.ndarray | None = None) -> None:
        slides = [Link(np.eye(4), axis, slides=True) for axis in (X, Y, Z)]
        super().__init__(slides + [Link(np.eye(4), axis) for axis in (Z, Y, X)], tip)

    def extended(self, offset: Vector) -> Chain:
        return PoseChain(self._tip @ frame(offset))

    def _frames(self, positions: np.ndarray) -> list[np.ndarray]:
        return super()._frames(np.take(positions, self.ORDER))

    def _jacobian(self, frames: list[np.ndarray]) -> np.ndarray:
        return np.take(super()._jacobian(frames), self.ORDER, axis=1)


class _Body:
    """The maker's controller, which sends targets to both arms at once."""

    def __init__(self) -> None:
        sdk = import_sdk("turtle2_basic.turtle2_controller.Turtle2Controller", INSTALL)
        rospy = import_sdk("rospy", INSTALL)
        if not import_sdk("rosgraph", INSTALL).is_master_online():  # or it would wait for ever
            raise ConnectionError("no ROS master answers")
        rospy.init_node("etude", anonymous=True, disable_signals=True)
        self._controller = sdk.Turtle2Controller()
        self.enabled: set[int] = set()
        self._targets: Any = None
        # The controller gives zeros before the first message, and the last one for ever after.
        self.heard, self._pulses = [0, 0], [Pulse(), Pulse()]
        for side in range(2):
            rospy.Subscriber(f"/follow{side + 1}_pos_back", rospy.AnyMsg, self._count, side)

    def _count(self, message: object, side: int) -> None:
        self.heard[side] += 1

    def wait(self) -> None:
        before = np.array(self.heard)
        poses = self._controller.arms_data
        if not wait_until(lambda: all(before < self.heard) and all(map(any, poses())), PATIENCE):
            raise TimeoutError("an arm does not report its pose")

    def read(self) -> np.ndarray:
        for pulse, heard in zip(self._pulses, self.heard, strict=True):
            pulse.check(heard)
        return np.array(self._controller.arms_data(), float)

    def enable(self, side: int) -> None:
        poses = self.read()
        for other in self.enabled - {side}:
            poses[other] = self._targets[other]
        self._targets = poses
        self.enabled.add(side)

    def send(self, side: int, part: slice | int, values: Any) -> None:
        if side not in self.enabled:
            raise DeviceError(f"{NAME}'s {SIDES[side]} arm is not enabled. Enable it first.")
        self._targets[side, part] = values
        self._controller.arms_control(*self._targets.tolist())


@functools.cache
def _body() -> _Body:
    """A process is one ROS node for life."""
    return _Body()


class Turtle2Config(Config):
    side: Literal["left", "right"]
    stroke: PositiveFloat = 0.05
    """How far its gripper opens, in metres. The robot reports only a number from 0 to 5."""


class Turtle2(Arm):
    Config = Turtle2Config

    def __init__(self, config: Turtle2Config) -> None:
        super().__init__(config)
        turns = {"roll": np.pi, "pitch": np.pi / 2, "yaw": np.pi}
        self.joints = [Joint(name, -0.6, 0.6, 0.5, "m") for name in "xyz"]
        self.joints += [Joint(name, -most, most, 1.5) for name, most in turns.items()]
        self.chain, self.gripper = (
            PoseChain(),
            Turtle2Gripper(Joint("gripper", 0.0, config.stroke, 0.1, "m"), self),
        )
        self._side = SIDES.index(config.side)
        self._body: _Body | None = None

    def connect(self) -> None:
        self.close()
        with reporting(NAME, FIX):
            _body().wait()
        self._body = _body()

    def enable(self) -> None:
        with reporting(NAME, FIX):
            self._connected().enable(self._side)

    def read(self) -> np.ndarray:
        return self.state()[:6]

    def command(self, target: np.ndarray) -> None:
        self.send(slice(6), target)

    def close(self) -> None:
        if self._body:
            self._body.enabled.discard(self._side)
        self._body = None

    def state(self) -> np.ndarray:
        with reporting(NAME, FIX):
            return self._connected().read()[self._side]

    def send(self, part: slice | int, values: Any) -> None:
        with reporting(NAME, FIX):
            self._connected().send(self._side, part, values)

    def _connected(self) -> _Body:
        if self._body is None:
            raise DeviceError(f"{NAME} is not connected. Connect it first.")
        return self._body


class Turtle2Gripper(OwnGripper):
    def read(self) -> float:
        return float(self._arm.state()[6]) / OPEN * self.joint.high

    def command(self, opening: float) -> None:
        self._arm.send(6, opening / self.joint.high * OPEN)
