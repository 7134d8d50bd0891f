"""One of the two leader arms of a DOS-W1. It is only read."""

import time

import numpy as np
from pydantic import PositiveFloat

from etude.robots.arms.dos_w1 import Airbot, AirbotConfig
from etude.robots.parts import Intent, Teleoperator

PORTS = {"left": 50050, "right": 50052}


class DosW1LeaderConfig(AirbotConfig):
    stroke: PositiveFloat = 0.048
    """The opening of its handle, in metres, that opens the gripper fully."""


class DosW1Leader(Teleoperator):
    Config = DosW1LeaderConfig

    def __init__(self, config: DosW1LeaderConfig) -> None:
        super().__init__(config)
        port = config.port or PORTS[config.side]
        self._link = Airbot(f"{config.side} leader", config.address, port)

    def connect(self) -> None:
        self._link.connect()

    def read(self) -> Intent:
        time.sleep(0.01)
        joints, opening = self._link.read()
        return Intent(None, joints=joints, grip=float(np.clip(opening / self.config.stroke, 0, 1)))

    def close(self) -> None:
        self._link.close()
