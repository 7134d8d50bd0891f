"""One arm of a DOS-W1: an AIRBOT Play behind a gRPC server of its own, through airbot_py."""

from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np
from pydantic import Field

from etude.core.config import Config
from etude.robots.parts import Arm, DeviceError, Joint, OwnGripper
from etude.robots.vendor import Caller, Pulse, import_sdk, reporting

PORTS = {"left": 50051, "right": 50053}
INSTALL = (
    "It comes on the robot's computer: "
    "`pip install ~/dos_w1/airbot/5.1.6/airbot_py-5.1.6-py3-none-any.whl`."
)
FIX = "Check its power, and that its AIRBOT server runs on that port."


class AirbotConfig(Config):
    side: Literal["left", "right"]
    address: str = "localhost"
    """The robot's computer."""
    port: int | None = Field(None, gt=0, lt=65536)
    """Of this arm's server, if it is not the usual one for its side."""


class Airbot:
    """The connection to a follower or a leader."""

    def __init__(self, kind: str, address: str, port: int) -> None:
        self._name, self._server = f"The DOS-W1's {kind} at {address}:{port}", (address, port)
        self.client: Any = None

    def connect(self) -> None:
        self.close()
        self.sdk = import_sdk("airbot_py.arm", INSTALL)
        self.client, self.caller = self.sdk.AIRBOTPlay(*self._server), Caller()
        self._pulse, self._feedback, self._count = Pulse(), None, 0
        with self.talking():
            if not self.caller.call(self.client.connect, seconds=3):
                raise ConnectionError("it does not answer")

    def read(self) -> tuple[np.ndarray, float]:
        """Return the joints and the gripper's opening."""
        with self.talking():
            joints, opening = self.client.get_joint_pos(), self.client.get_eef_pos()
            if not joints or not opening:
                raise ValueError("it reports no joints, or no gripper")
            # The getters repeat the last message for ever. Only this shows that another came.
            if (feedback := self.client._feedback_jointstates) is not self._feedback:
                self._feedback, self._count = feedback, self._count + 1
            self._pulse.check(self._count)
            return np.array(joints, float), opening[0]

    def close(self) -> None:
        client, self.client = self.client, None
        if client is not None:
            self.caller.finish(client.disconnect, seconds=1)

    def talking(self, fix: str = FIX) -> AbstractContextManager[None]:
        if self.client is None:
            raise DeviceError(f"{self._name} is not connected. Connect it first.")
        return reporting(self._name, fix)


class DosW1Config(AirbotConfig):
    profile: Literal["slow", "default", "fast"] = "default"
    """The server's own limits on speed. Its makers call `fast` experimental."""


class DosW1(Arm):
    Config = DosW1Config

    def __init__(self, config: DosW1Config) -> None:
        super().__init__(config)
        self.joints = [Joint(f"joint{i}", -3.14, 3.14, 3.0) for i in range(1, 7)]
        self._link = Airbot(f"{config.side} arm", config.address, config.port or PORTS[config.side])
        self.gripper = DosW1Gripper(Joint("gripper", 0.0, 0.07, 0.2, "m"), self._link)

    def connect(self) -> None:
        self._link.connect()

    def enable(self) -> None:
        link = self._link
        with link.talking("End any other program that controls it, or restart its AIRBOT server."):
            profile = link.sdk.SpeedProfile[self.config.profile.upper()]
            mode = link.sdk.RobotMode.SERVO_JOINT_POS
            link.caller.call(lambda: link.client.set_speed_profile(profile), seconds=2)
            if not link.caller.call(lambda: link.client.switch_mode(mode), seconds=2):
                raise RuntimeError("it refuses to take joint targets")
        self.hold()

    def read(self) -> np.ndarray:
        return self._link.read()[0]

    def command(self, target: np.ndarray) -> None:
        with self._link.talking():
            self._link.client.servo_joint_pos([float(position) for position in target])

    def close(self) -> None:
        self._link.close()


class DosW1Gripper(OwnGripper):
    def read(self) -> float:
        return self._arm.read()[1]

    def command(self, opening: float) -> None:
        with self._arm.talking():
            self._arm.client.servo_eef_pos([float(opening)])
