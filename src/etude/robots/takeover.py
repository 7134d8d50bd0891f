"""Turns what the operator does into targets, whenever they are in control."""

from collections import deque
from typing import Any, Literal

import numpy as np

from etude.core.errors import InputError
from etude.robots import kinematics
from etude.robots.parts import DeviceError, Intent
from etude.robots.rig import Rig
from etude.robots.safety import Limb, Posture, sizes
from etude.robots.spaces import Spaces, reach
from etude.robots.task import Task

Role = Literal["alone", "assists", "watches"]
"""What is asked of the operator in an episode. A person can take over in any."""
_NEAR, _SQUEEZE, _SAMPLE_S = 0.15, 0.1, 0.25


class Hands:
    """Taking over never makes an arm jump: a device that is elsewhere moves it by its changes."""

    def __init__(self, rig: Rig, spaces: Spaces) -> None:
        self.rig, self.spaces = rig, spaces
        self.let_go()

    def let_go(self) -> None:
        self._by_key = self._by_role = False
        self._anchors: dict[str, Any] = {}
        self._triggers: dict[str, float] = {}

    def begin(self, role: Role, seed: int) -> None:
        """Whoever has taken over by key stays in control."""
        self._by_role = role == "alone"
        self._anchors.clear()

    def toggle(self) -> bool:
        """Engage or release the devices that have no clutch of their own."""
        self._by_key, self._by_role = not (self._by_key or self._by_role), False
        return self._by_key

    def problem(self, limb: Limb) -> str:
        """Say why the limb's teleoperator could not move it."""
        if (device := self.rig.teleop.get(limb.name)) is None:
            return ""
        if (intent := device.get(_SAMPLE_S)) is None:
            return device.trouble()
        if intent.joints is None and limb.chain is None:
            return f"The {device.name} moves the tip. Give that arm a `urdf` and a `tip`."
        if intent.joints is not None and len(intent.joints) != len(limb.arm.joints):
            return f"The {device.name} has {len(intent.joints)} joints, unlike the arm."
        return ""

    def _intent(self, limb: Limb) -> Intent | None:
        if (device := self.rig.teleop.get(limb.name)) is None:
            return None
        intent: Intent | None = device.get(_SAMPLE_S)
        engaged = self._by_key or self._by_role
        if intent is None:
            engaged |= limb.name in self._anchors
        elif intent.engaged is not None:
            engaged = intent.engaged
        if engaged and (problem := self.problem(limb)):
            raise DeviceError(problem)  # or the policy would act under their hands
        return intent if engaged else None

    def wanted(self) -> list[Posture] | None:
        """Return nothing while the policy is left to act. An arm that they don't move stays."""
        found = []
        for limb in self.rig.limbs:
            if intent := self._intent(limb):
                opening = self._opening(limb, intent)
                found.append(Posture(self._joints(limb, intent), opening))
            else:
                self._anchors.pop(limb.name, None)
                found.append(limb.target)
        return found if self._anchors else None

    def _opening(self, limb: Limb, intent: Intent) -> float | None:
        """A trigger counts once it has moved, or taking over would drop what is held."""
        if limb.gripper is None or intent.grip is None:
            return limb.target.opening
        if limb.name not in self._anchors and intent.twist is None:
            self._triggers[limb.name] = intent.grip
        if abs(intent.grip - self._triggers.get(limb.name, np.inf)) < _SQUEEZE:
            return limb.target.opening
        self._triggers.pop(limb.name, None)
        jaw = limb.gripper.joint
        return jaw.low + intent.grip * (jaw.high - jaw.low)

    def in_step(self) -> list[Posture] | None:
        return self.wanted()

    def _joints(self, limb: Limb, intent: Intent) -> np.ndarray:
        now, name = limb.target.joints, limb.name
        if intent.joints is not None:
            apart = now - intent.joints
            is_far = (np.abs(apart) > _NEAR * sizes(limb.arm.joints)).any()
            return intent.joints + self._anchors.setdefault(name, apart * is_far)
        tip, turns = limb.tip(limb.target), len(now) >= 6
        if intent.pose is not None:
            hand, start = self._anchors.setdefault(name, (intent.pose, tip))
            return reach(
                limb, kinematics.moved(start, kinematics.difference(intent.pose, hand)), turns
            )
        self._anchors[name] = None
        twist = np.zeros(6) if intent.twist is None else np.clip(intent.twist, -1, 1)
        return reach(
            limb, kinematics.moved(tip, twist * self.spaces.twist), turns or any(twist[3:])
        )


class ScriptedHands(Hands):
    """Stands in for a person who sees the goal, and steps in when the arm does not come nearer.

    In an episode that lingers, they stray and come back by turns, to show a classifier both sides.
    """

    _acts = False

    def __init__(self, rig: Rig, spaces: Spaces, task: Task) -> None:
        super().__init__(rig, spaces)
        self.task, self._moment = task, max(2, round(spaces.config.rate / 2))
        self.begin("watches", 0)

    def begin(self, role: Role, seed: int) -> None:
        super().begin("watches", seed)
        if role != "watches" and not self.task.goals:
            raise InputError("A scripted operator needs to know the goal. Set env.robot.task.goal.")
        self._role, self._left, self._generator = role, 0, np.random.default_rng(seed)
        self._strays, self._headings = 0, dict[str, np.ndarray]()
        self._distances: deque[float] = deque(maxlen=self._moment)

    def _intent(self, limb: Limb) -> Intent | None:
        if limb not in self.task.goals or not self._acts:
            return super()._intent(limb)
        twist = self.task.error(limb, limb.target) / self.spaces.twist / 3
        twist *= 0.8 / max(1.0, np.abs(twist).max())
        twist[:3] += self._generator.normal(0, 0.25, 3)
        return Intent(True, twist=twist)

    def _joints(self, limb: Limb, intent: Intent) -> np.ndarray:
        joints, config = super()._joints(limb, intent), self.spaces.config
        if not (self._acts and self._strays):
            return joints
        heading = self._headings.setdefault(limb.name, self._generator.uniform(-1, 1, len(joints)))
        return limb.target.joints + heading * config.joint_speed / config.rate

    def in_step(self) -> list[Posture] | None:
        self._left, self._strays = max(0, self._left - 1), max(0, self._strays - 1)
        may_stray = self._role == "alone" and self.task.config.linger and not self._strays
        if may_stray and self.task.distance() < 0.5 and self._generator.random() < 0.3:
            self._strays, self._headings = int(self._generator.integers(2, self._moment + 1)), {}
        if self._role == "assists" and not self._left:
            self._distances.append(self.task.distance())
            gain = (self._distances[0] - self._distances[-1]) * self.task.config.tolerance
            if (
                len(self._distances) == self._moment
                and gain < 0.1 * self._moment * self.spaces.twist[0]
            ):
                self._left = self._moment
                self._distances.clear()
        self._acts = self._role == "alone" or self._left > 0
        try:
            return self.wanted()
        finally:
            self._acts = False
