"""The SO101 leader arm, which a person moves and the follower copies."""

import time

import numpy as np

from etude.robots.feetech import OVERLOAD, TORQUE, Feetech, FeetechConfig, load_axes
from etude.robots.parts import Guide, Intent, Teleoperator


class Leader(Teleoperator):
    Config = FeetechConfig

    def __init__(self, config: FeetechConfig) -> None:
        super().__init__(config)
        self._bus = Feetech("the leader arm", config)
        self._axes = load_axes(config.calibration)

    def connect(self) -> None:
        with self._bus.opening():
            self._bus.check(self._axes)
            self._bus.check_limp(TORQUE, [axis.servo.id for axis in self._axes])

    def close(self) -> None:
        self._bus.close()

    def read(self) -> Intent:
        time.sleep(0.005)  # the bus is fast enough to keep a core busy
        angles = self._bus.angles(self._axes, OVERLOAD)
        grip = np.clip(angles[-1] / self._axes[-1].joint.high, 0, 1)
        return Intent(engaged=None, joints=angles[:-1], grip=float(grip))

    @classmethod
    def calibrate(cls, config: FeetechConfig, guide: Guide) -> str:
        return Feetech("the leader arm", config).calibrate(guide)
