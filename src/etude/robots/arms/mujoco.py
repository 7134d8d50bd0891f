"""A simulated arm for rehearsal, with the SO101's joints. Its time is the clock's."""

import threading
import time
from typing import Any

import numpy as np

from etude.core import config
from etude.core.errors import require
from etude.robots.config import Point
from etude.robots.kinematics import Chain, Link, X, Y, Z, frame
from etude.robots.parts import Arm, Joint, OwnGripper

_LINKS = {  # each joint's place on the link before it, its axis, and its range
    "shoulder_pan": ((0, 0, 0.06), Z, 1.9),
    "shoulder_lift": ((0, 0, 0.06), Y, 1.7),
    "elbow_flex": ((0, 0, 0.13), Y, 1.6),
    "wrist_flex": ((0.14, 0, 0), Y, 1.6),
    "wrist_roll": ((0.05, 0, 0), X, 2.7),
}
_FINGER, _JAW, _SPEED = 0.07, Joint("gripper", 0.0, 1.2, 4.0), 4.0
_MOST_S = 0.25  # that is caught up at once, as an arm at rest stays so


def _text(values: Any) -> str:
    return " ".join(map(str, values))


def _world(button: Point) -> str:
    bodies = f"""<geom fromto="0 -.01 0 {_FINGER} -.01 0" size=".006" rgba=".1 .3 .9 1"/>
        <body gravcomp="1"><joint name="gripper" axis="0 0 1" range="{_JAW.low} {_JAW.high}"/>
        <geom fromto="0 .01 0 {_FINGER} .01 0" size=".006" rgba=".1 .3 .9 1"/></body>"""
    for name, (place, axis, most) in reversed(_LINKS.items()):
        bodies = f"""<geom fromto="0 0 0 {_text(place)}"/><body pos="{_text(place)}" gravcomp="1">
            <joint name="{name}" axis="{_text(axis)}" range="{-most} {most}"/>{bodies}</body>"""
    servos = "".join(f'<position joint="{name}"/>' for name in (*_LINKS, _JAW.name))
    x, y, z = button
    return f"""<mujoco><compiler angle="radian"/><option timestep=".004" integrator="implicitfast"/>
        <visual><quality numslices="8" numstacks="4" numquads="1"/></visual>
        <default><geom type="capsule" size=".016" rgba=".9 .8 .2 1" conaffinity="0"/>
        <joint armature=".02"/><position kp="40" kv="1.6" forcerange="-3 3"/></default>
        <worldbody><light pos="0 0 1" directional="true"/>
        <geom type="plane" size="1 1 1" rgba=".5 .5 .5 1" conaffinity="1"/>
        <geom type="sphere" pos="{x} {y} {z}" size=".015" rgba=".9 .1 .1 1" contype="0"/>
        <body name="scene" pos="{x} {y} {z}"/>
        <camera name="front" pos=".5 -.2 .3" mode="targetbody" target="scene"/>
        <camera name="side" pos=".1 .42 .22" mode="targetbody" target="scene"/>
        {bodies}</worldbody><actuator>{servos}</actuator></mujoco>"""


class MujocoArm(Arm):
    class Config(config.Config):
        button: Point = (0.24, 0.08, 0.06)

    simulated = True
    joints = [Joint(name, -most, most, _SPEED) for name, (_, _, most) in _LINKS.items()]  # noqa: RUF012
    chain = Chain(
        [Link(frame(at), axis) for at, axis, _ in _LINKS.values()], frame((_FINGER, 0, 0))
    )

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gripper, self._lock = _Jaw(_JAW, self), threading.Lock()
        self.model: Any = None

    def connect(self) -> None:
        if self.model is None:
            self.mujoco = require("mujoco", "sim")
            self.model = self.mujoco.MjModel.from_xml_string(_world(self.config.button))
            self.data, self._time = self.mujoco.MjData(self.model), time.monotonic()

    def exchange(self, rows: Any = (), targets: Any = ()) -> np.ndarray:
        """Catch up with the clock, set some servos' targets, and return every position."""
        with self._lock:
            now, step = time.monotonic(), self.model.opt.timestep
            self._time = max(self._time, now - _MOST_S)
            if steps := int((now - self._time) / step):
                self.mujoco.mj_step(self.model, self.data, steps)
                self._time += steps * step
            self.data.ctrl[list(rows)] = targets
            return self.data.qpos.copy()

    def enable(self) -> None:
        pass

    def read(self) -> np.ndarray:
        return self.exchange()[:-1]

    def command(self, target: np.ndarray) -> None:
        self.exchange(range(len(target)), target)

    def close(self) -> None:
        pass


class _Jaw(OwnGripper):
    def read(self) -> float:
        return float(self._arm.exchange()[-1])

    def command(self, opening: float) -> None:
        self._arm.exchange([-1], opening)
