"""What a policy sees of the limbs, and what its actions mean."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment
from etude.core.errors import InputError, NonFiniteError
from etude.robots import kinematics
from etude.robots.config import RobotConfig
from etude.robots.rig import Rig, require_chain
from etude.robots.safety import Limb, Posture, sizes

_AXES = ("x", "y", "z", "rx", "ry", "rz")
_TURNING = 0.1  # metres that a radian of the tip's error counts for


def reach(limb: Limb, goal: np.ndarray, turns: bool = True) -> np.ndarray:
    """Return joints near the limb's target for a pose of its tip, which slides along the box."""
    assert limb.chain is not None
    if (box := limb.envelope.box) is not None:
        goal = goal.copy()
        goal[:3, 3] = np.clip(goal[:3, 3], box[0] + 1e-3, box[1] - 1e-3)
    return limb.chain.reach(limb.target.joints, goal, _TURNING * turns)


class Spaces:
    """A step counts from the last target, as a loaded arm would sag if it did from where it is.

    A gripper's action is always its opening.
    """

    def __init__(self, config: RobotConfig, rig: Rig) -> None:
        self.config, self.limbs = config, rig.limbs
        self._axes = {"tip_steps": 3, "pose_steps": 6}.get(config.control, 0)
        for limb in self.limbs:
            if self._axes:
                require_chain(limb, f"env.robot.control={config.control}")
            if {"tip", "pose"} & set(config.state):
                require_chain(limb, f"env.robot.state={config.state}")
        self.twist = np.repeat([config.tip_speed, config.turn_speed], 3) / config.rate
        parts = [list(self._dimensions(limb)) for limb in self.limbs]
        self._ends = np.cumsum(list(map(len, parts)))[:-1]
        names, units, low, high = map(list, zip(*(d for part in parts for d in part), strict=True))
        states = [
            name for kind in config.state for b in self.limbs for name in self._names(b, kind)
        ]
        if not (states or rig.cameras):
            raise InputError("The policy would see nothing. Set env.robot.state, or add a camera.")
        self.embodiment = Embodiment(
            cameras={name: list(camera.part.config.size) for name, camera in rig.cameras.items()},
            state_size=len(states),
            action_size=len(names),
            fps=config.rate,
            state_names=states,
            action_names=names,
            action_units=units,
            action_mode="absolute" if config.control == "joints" else "relative",
            action_low=list(map(float, low)),
            action_high=list(map(float, high)),
        )

    def _named(self, limb: Limb, name: str) -> str:
        return f"{limb.name}_{name}" if len(self.limbs) > 1 else name

    def _dimensions(self, limb: Limb) -> Iterator[tuple[str, str, float, float]]:
        config, joints, limits = self.config, limb.arm.joints, limb.envelope
        if self._axes:
            for index, (axis, most) in enumerate(
                zip(_AXES[: self._axes], self.twist, strict=False)
            ):
                yield self._named(limb, f"d{axis}"), "m" if index < 3 else "rad", -most, most
        elif config.control == "joints":
            for joint, low, high in zip(joints, limits.low, limits.high, strict=True):
                yield self._named(limb, f"{joint.name}.pos"), joint.unit, low, high
        else:
            steps = sizes(joints) * config.joint_speed / config.rate
            for joint, most in zip(joints, steps, strict=True):
                yield self._named(limb, f"{joint.name}.step"), joint.unit, -most, most
        if limb.gripper:
            jaw = limb.gripper.joint
            yield self._named(limb, f"{jaw.name}.pos"), jaw.unit, jaw.low, jaw.high

    def _names(self, limb: Limb, kind: str) -> list[str]:
        names = {
            "joints": [f"{joint.name}.pos" for joint in limb.joints],
            "velocities": [f"{joint.name}.vel" for joint in limb.arm.joints],
            "tip": ["x", "y", "z"],
            "pose": ["x", "y", "z", "xx", "xy", "xz", "yx", "yy", "yz"],
        }
        return [self._named(limb, name) for name in names[kind]]

    def begin(self) -> None:
        """Note how each tip is turned, which stays so under `tip_steps`."""
        self._upright = [limb.chain and limb.tip(limb.target)[:3, :3] for limb in self.limbs]

    def state(self, before: Sequence[Posture], seconds: float) -> np.ndarray:
        """Describe the limbs as last measured, which is `seconds` after they were at `before`."""
        parts = []
        for kind in self.config.state:
            for limb, earlier in zip(self.limbs, before, strict=True):
                if kind == "joints":
                    parts.append(limb.measured.flat())
                elif kind == "velocities":
                    parts.append((limb.measured.joints - earlier.joints) / seconds)
                else:
                    tip = limb.tip(limb.measured)[:3]
                    parts.append(tip[:, 3] if kind == "tip" else tip.T[[3, 0, 1]].ravel())
        return np.concatenate([[], *parts]).astype(np.float32)

    def require_sound(self, action: Any) -> None:
        size = self.embodiment.action_size
        if np.shape(action) != (size,) or np.asarray(action).dtype.kind != "f":
            raise InputError(f"The policy gave {action!r}. This robot takes {size} numbers.")
        if not np.isfinite(action).all():
            raise NonFiniteError(f"The policy gave {action}. Nothing was sent, and the arms hold.")

    def postures(self, action: np.ndarray) -> list[Posture]:
        self.require_sound(action)
        found, action = [], self.embodiment.clip(action).astype(float)
        parts = zip(self.limbs, np.split(action, self._ends), self._upright, strict=True)
        for limb, part, upright in parts:
            joints, opening = (part[:-1], part[-1]) if limb.gripper else (part, None)
            if self._axes:
                goal = kinematics.moved(limb.tip(limb.target), joints)
                if self._axes == 3:
                    goal[:3, :3] = upright
                joints = reach(limb, goal, self._axes == 6 or len(limb.arm.joints) >= 6)
            elif self.config.control == "joint_steps":
                joints = limb.target.joints + joints
            found.append(Posture(joints, opening))
        return found

    def action(self, before: Sequence[Posture], after: Sequence[Posture]) -> np.ndarray:
        """Return the action that leads from some targets to others."""
        parts = []
        for limb, old, new in zip(self.limbs, before, after, strict=True):
            joints = new.joints - (0 if self.config.control == "joints" else old.joints)
            if self._axes:
                joints = kinematics.difference(limb.tip(new), limb.tip(old))[: self._axes]
            parts.append(Posture(joints, new.opening).flat())
        return self.embodiment.clip(np.concatenate(parts))

    def within_reach(self, wanted: Sequence[Posture]) -> Sequence[Posture]:
        """Hold a person to what an action can say, so that the one that is stored is true."""
        if self.config.control == "joints":
            return wanted
        return self.postures(self.action([limb.target for limb in self.limbs], wanted))
