"""The parts that a recipe puts together. Building it touches no hardware."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from etude.core.errors import InputError, first_line
from etude.robots import catalog
from etude.robots.config import ArmEntry, RobotConfig, sized
from etude.robots.kinematics import Chain
from etude.robots.parts import Arm, Camera, DeviceError, Gripper, Teleoperator
from etude.robots.safety import Envelope, Limb

_RETRY_S, _FIRST_SAMPLE_S = 1.0, 30.0


class Latest:
    """Reads a camera or a teleoperator on a thread, and opens it again whenever it fails."""

    def __init__(self, part: Any, name: str, convert: Callable[[Any], Any] = lambda x: x) -> None:
        self.part, self.name, self._convert = part, name, convert
        self.error: Exception | None = None
        self._sample: tuple[float, Any] = -np.inf, None
        self._closing, self._answered = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()
        if not self._answered.wait(_FIRST_SAMPLE_S):
            raise DeviceError(f"{self.trouble()} Check its cable, and its keys.")
        if self.error:
            raise self.error

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                with contextlib.closing(self.part):
                    self.part.connect()
                    while not self._closing.is_set():
                        sample = self.part.read()
                        self._sample, self.error = (time.monotonic(), self._convert(sample)), None
                        self._answered.set()
            except Exception as error:
                self.error = error
                self._answered.set()
                self._closing.wait(_RETRY_S)

    def get(self, patience: float) -> Any:
        """Return the newest sample, or None if it is older than that."""
        taken, sample = self._sample
        return sample if time.monotonic() - taken <= patience else None

    def trouble(self) -> str:
        return f"The {self.name} is silent{f' ({first_line(self.error)})' if self.error else ''}."

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(2)


def _scaling(size: tuple[int, int]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda image: np.asarray(
        Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR)
    )


def _limb(name: str, arm: Arm, key: str) -> Limb:
    entry: ArmEntry = arm.config
    gripper, chain = arm.gripper if entry.gripper else None, arm.chain
    if isinstance(entry.gripper, dict):
        gripper = catalog.build(Gripper, entry.gripper, f"{key}.gripper")
    if entry.urdf:
        chain = Chain.from_urdf(Path(entry.urdf).expanduser(), entry.tip)
        if len(chain.links) != len(arm.joints):
            raise InputError(
                f"{entry.urdf} has {len(chain.links)} joints up to '{entry.tip}', and the arm has "
                f"{len(arm.joints)}. Choose another {key}.tip."
            )
    elif entry.tip:
        raise InputError(f"{key}.tip names a link of a URDF file. Set {key}.urdf too.")
    chain = chain and chain.extended(entry.tool)
    limb = Limb(
        name, arm, gripper, chain, Envelope(arm.joints, chain, entry.limits, f"{key}.limits")
    )
    if entry.limits.workspace:
        require_chain(limb, f"{key}.limits.workspace")
    require_within(limb, entry.home, f"{key}.home")
    return limb


def require_chain(limb: Limb, why: str) -> None:
    if limb.chain is None:
        raise InputError(
            f"{why} needs to know where the tip of the arm '{limb.name}' is. Set its `urdf` to a "
            "file, and its `tip` to a link there."
        )


def require_within(limb: Limb, posture: list[float] | None, key: str) -> None:
    count = len(limb.arm.joints)
    sized(key, posture, count, len(limb.joints))
    if not posture:
        return
    jaws = zip(limb.joints[count:], posture[count:], strict=False)
    opens = all(jaw.low <= opening <= jaw.high for jaw, opening in jaws)
    if not (opens and limb.envelope.contains(np.array(posture[:count]))):
        raise InputError(
            f"{key}={posture} is beyond the arm's limits or its workspace. Give radians and "
            "metres within them."
        )


class Rig:
    def __init__(self, config: RobotConfig) -> None:
        self.limbs: list[Limb] = []
        self.teleop: dict[str, Latest] = {}
        self.cameras: dict[str, Latest] = {}
        for name, keys in sorted(config.arms.items()):
            if keys is not None:
                arm = catalog.build(Arm, keys, key := f"env.robot.arms.{name}")
                self.limbs.append(_limb(name, arm, key))
                if arm.config.teleop:
                    device = catalog.build(Teleoperator, arm.config.teleop, f"{key}.teleop")
                    self.teleop[name] = Latest(device, f"teleoperator of '{name}'")
        if not self.limbs:
            raise InputError(
                "The robot has no arm. Give it one, as in env.robot.arms.arm.driver=mujoco."
            )
        arms = {limb.name: limb.arm for limb in self.limbs}
        moving = [p for b in self.limbs for p in b.parts if p is not b.arm.gripper]
        if config.operator == "scripted" and not all(part.simulated for part in moving):
            raise InputError(
                "env.robot.operator=scripted is for the MuJoCo arm. A real part needs a person to "
                "approve it: set env.robot.operator=person."
            )
        for name, keys in sorted(config.cameras.items()):
            if keys is not None:
                camera = catalog.build(Camera, keys, f"env.robot.cameras.{name}")
                camera.look_at(arms)
                scale = _scaling(camera.config.size)
                self.cameras[name] = Latest(camera, f"camera '{name}'", scale)

    def open(self) -> None:
        self.connect()
        for sensor in (*self.cameras.values(), *self.teleop.values()):
            sensor.start()

    def connect(self) -> None:
        for limb in self.limbs:
            for part in limb.parts:
                part.connect()
            limb.settle()

    def disconnect(self) -> None:
        for part in (part for limb in self.limbs for part in reversed(limb.parts)):
            with contextlib.suppress(Exception):  # it may be gone already
                part.close()

    def close(self) -> None:
        self.disconnect()
        for sensor in (*self.cameras.values(), *self.teleop.values()):
            sensor.close()
