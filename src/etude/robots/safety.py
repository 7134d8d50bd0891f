"""The one place that every command passes through. Nothing else enables or moves a part."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from etude.core.errors import InputError, NonFiniteError
from etude.robots.config import Limits, sized
from etude.robots.kinematics import Chain
from etude.robots.parts import Arm, DeviceError, Gripper, Joint

_HALVINGS = 6


def sizes(joints: Sequence[Joint]) -> np.ndarray:
    """Return what a setting in radians is multiplied by: a radian counts as a quarter metre."""
    return np.array([0.25 if joint.unit == "m" else 1.0 for joint in joints])


class Envelope:
    """The limits of one arm: its maker's, narrowed by the recipe's."""

    def __init__(self, joints: list[Joint], chain: Chain | None, limits: Limits, key: str) -> None:
        low, high, speed = np.array([(j.low, j.high, j.speed) for j in joints]).T
        self.low = np.maximum(low, sized(f"{key}.low", limits.low, len(joints)) or low)
        self.high = np.minimum(high, sized(f"{key}.high", limits.high, len(joints)) or high)
        self.speed = np.minimum(speed, limits.speed * sizes(joints))
        self.step, self._chain = limits.step * sizes(joints), chain
        self.box = None if limits.workspace is None else np.array(limits.workspace)
        for joint in (j for j, wrong in zip(joints, self.low > self.high, strict=True) if wrong):
            raise InputError(
                f"{key} leaves {joint.name} no room within {joint.low:.3g} to {joint.high:.3g}. "
                "Give low below high, in radians or metres."
            )
        if self.box is not None and (self.box[0] >= self.box[1]).any():
            raise InputError(
                f"{key}.workspace is empty. Give the lowest x, y, z, then the highest."
            )

    def outside(self, positions: np.ndarray) -> float:
        """Return how many metres the tip is from the workspace."""
        if self.box is None or self._chain is None:
            return 0.0
        tip = self._chain.tip(positions)[:3, 3]
        return float(np.linalg.norm(tip - np.clip(tip, *self.box)))

    def contains(self, positions: np.ndarray) -> bool:
        within = (self.low <= positions) & (positions <= self.high)
        return bool(within.all()) and not self.outside(positions)

    def admit(
        self, wanted: np.ndarray, previous: np.ndarray, measured: np.ndarray, seconds: float
    ) -> np.ndarray:
        """Return the target that is allowed, on the straight way from the previous one.

        It yields to an arm that was pushed or is blocked. One that is beyond a limit is not pulled
        back, and can only be moved toward the inside.
        """
        start = np.clip(previous, measured - self.step, measured + self.step)
        change = np.clip(wanted, np.minimum(self.low, start), np.maximum(self.high, start)) - start
        if (needed := (np.abs(change) / self.speed).max()) > seconds:
            change *= seconds / needed
        change = np.clip(start + change, measured - self.step, measured + self.step) - start
        if (end := self.outside(start + change)) and end > (allowed := self.outside(start)):
            share = 0.0
            for part in 0.5 ** np.arange(1, _HALVINGS + 1):
                share += part * (self.outside(start + (share + part) * change) <= allowed)
            change *= share
        return start + change


@dataclass(frozen=True)
class Posture:
    joints: np.ndarray
    opening: float | None = None
    """The gripper's, if there is one."""

    def flat(self) -> np.ndarray:
        return self.joints if self.opening is None else np.append(self.joints, self.opening)


class Limb:
    """An arm with its gripper and its limits.

    Attributes:
        measured: Where it was when it was last read.
        target: Where it was last sent.
        grasp: The opening that the gripper was last sent to.
    """

    measured: Posture
    target: Posture
    grasp: float | None = None

    def __init__(
        self, name: str, arm: Arm, gripper: Gripper | None, chain: Chain | None, envelope: Envelope
    ) -> None:
        self.name, self.arm, self.gripper = name, arm, gripper
        self.chain, self.envelope = chain, envelope
        self.parts: list[Arm | Gripper] = [arm, gripper] if gripper else [arm]
        self.joints = [*arm.joints, gripper.joint] if gripper else arm.joints

    def read(self) -> Posture:
        joints = np.array(self.arm.read(), float)
        found = Posture(joints, self.gripper.read() if self.gripper else None)
        if found.flat().shape != (len(self.joints),) or not np.isfinite(found.flat()).all():
            raise DeviceError(f"The arm '{self.name}' reports {found.flat()}. Check its driver.")
        self.measured = found
        return found

    def settle(self) -> None:
        """Take where the arm is for its target. A grasp keeps its own, or it would slacken."""
        found = self.read()
        self.target = Posture(found.joints, found.opening if self.grasp is None else self.grasp)

    def tip(self, posture: Posture) -> np.ndarray:
        assert self.chain is not None
        return self.chain.tip(posture.joints)

    def admit(self, wanted: Posture, seconds: float) -> Posture:
        if wanted.flat().shape != (len(self.joints),) or not np.isfinite(wanted.flat()).all():
            raise NonFiniteError(f"The arm '{self.name}' was told {wanted.flat()}, and holds.")
        joints = self.envelope.admit(wanted.joints, self.target.joints, self.read().joints, seconds)
        if self.gripper is None or wanted.opening is None:
            return Posture(joints)
        jaw = self.gripper.joint
        return Posture(joints, min(max(wanted.opening, jaw.low), jaw.high))


class Stopped(Exception):
    """The guard lets nothing through, until the operator approves."""


class Guard:
    """It begins stopped.

    Args:
        show: In a dry run, gets the commands in place of the drivers.

    Attributes:
        stopped: Why nothing may move, or nothing.
    """

    def __init__(
        self,
        limbs: Sequence[Limb],
        period: float,
        show: Callable[[str], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.limbs, self._period, self._show, self._clock = limbs, period, show, clock
        self.stopped = "Nothing has been approved yet."
        self._unheld, self._moved_at = list[Limb](), -np.inf

    def approve(self, unless: Callable[[], bool] = bool) -> None:
        """Only the operator's word leads here. Enabling takes long, so they may take it back."""
        for part in () if self._show else [part for limb in self.limbs for part in limb.parts]:
            if unless():
                raise Stopped
            part.enable()
        for limb in self.limbs:
            limb.settle()
        self.stopped, self._unheld = "", []

    def stop(self, reason: str) -> None:
        self.stopped = reason
        with contextlib.suppress(Exception):  # the parts that can hold have done so
            self.hold()

    def hold(self) -> None:
        """Grippers keep their targets, so nothing is dropped. Holding twice would let arms sag."""
        with contextlib.ExitStack() as each_despite_failures:
            for limb in self._unheld:
                each_despite_failures.callback(self._hold, limb)

    def _hold(self, limb: Limb) -> None:
        try:
            if not self._show:
                limb.arm.hold()
        except Exception:  # it may still listen, though it can't be read. The next call tries again
            with contextlib.suppress(Exception):
                limb.arm.command(limb.measured.joints)
            raise
        self._unheld.remove(limb)
        limb.settle()

    def move(self, wanted: Sequence[Posture]) -> list[Posture]:
        """Send each limb as far toward its posture as is allowed, or none. Return where to."""
        if self.stopped:
            raise Stopped
        now = self._clock()
        seconds = min(now - self._moved_at, self._period)
        targets = [limb.admit(to, seconds) for limb, to in zip(self.limbs, wanted, strict=True)]
        self._unheld, self._moved_at = list(self.limbs), now
        for limb, target in zip(self.limbs, targets, strict=True):
            limb.target, limb.grasp = target, target.opening
            if self._show:
                self._show(
                    f"Would send {limb.name}: {' '.join(map('{:+.4f}'.format, target.flat()))}"
                )
                continue
            limb.arm.command(target.joints.copy())
            if limb.gripper and target.opening is not None:
                limb.gripper.command(target.opening)
        return targets
