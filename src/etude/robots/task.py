"""What counts as a success, and the way to the start of an episode. It fits any arm."""

from collections.abc import Iterator, Sequence

import numpy as np

from etude.core.errors import InputError, suggest
from etude.robots import kinematics
from etude.robots.config import RobotConfig, sized
from etude.robots.rig import require_chain, require_within
from etude.robots.safety import Limb, Posture, sizes

_TRIES, _SETTLING_S, _SPARE_S, _FARTHEST = 100, 0.2, 2.0, 3.0


class Task:
    def __init__(self, config: RobotConfig, limbs: Sequence[Limb]) -> None:
        self.config, self.limbs, self._rate = config.task, limbs, config.rate
        self._stride = config.joint_speed / config.rate
        self._homes: list[Posture] = []
        by_name, key = {limb.name: limb for limb in limbs}, "env.robot.task"
        for name in (self.config.goal.keys() | self.config.via.keys()) - by_name.keys():
            raise InputError(
                f"{key} names the arm '{name}', which is not there. {suggest(name, by_name)}"
            )
        self.goals: dict[Limb, list[float]] = {}
        for name, goal in ((name, goal) for name, goal in self.config.goal.items() if goal):
            require_chain(by_name[name], f"{key}.goal")
            self.goals[by_name[name]] = sized(f"{key}.goal.{name}", goal, 3, 6)
            box = by_name[name].envelope.box
            beyond = 0 if box is None else np.linalg.norm(goal[:3] - np.clip(goal[:3], *box))
            if beyond > self.config.tolerance or np.abs(goal[:3]).max() > _FARTHEST:
                raise InputError(
                    f"{key}.goal.{name}={goal} is out of the arm's reach or its workspace. Give "
                    "metres from its base."
                )
        for name, postures in self.config.via.items():
            for posture in postures:
                require_within(by_name[name], posture, f"{key}.via.{name}")

    def error(self, limb: Limb, posture: Posture) -> np.ndarray:
        """Return [6], the shift and the turn from there to the limb's goal."""
        goal, tip = self.goals[limb], limb.tip(posture)
        if len(goal) == 3:
            return np.append(goal - tip[:3, 3], np.zeros(3))
        return kinematics.difference(kinematics.frame(goal[:3], goal[3:]), tip)

    def distance(self) -> float:
        """Return how many tolerances the farthest tip is from its goal."""
        allowed = [self.config.tolerance, self.config.turn_tolerance]
        errors = (self.error(limb, limb.measured).reshape(2, 3) for limb in self.goals)
        return max(((np.linalg.norm(e, axis=1) / allowed).max() for e in errors), default=np.inf)

    def _starts(self, seed: int) -> list[Posture]:
        """An arm without a `home` has it where it stood at first."""
        self._homes = self._homes or [
            _completed(limb, limb.arm.config.home, limb.target) for limb in self.limbs
        ]
        generator, starts = np.random.default_rng(seed), []
        for limb, home in zip(self.limbs, self._homes, strict=True):
            offsets = generator.uniform(-1, 1, (_TRIES, len(home.joints))) * self.config.spread
            drawn = filter(limb.envelope.contains, home.joints + offsets * sizes(limb.arm.joints))
            starts.append(Posture(next(drawn, home.joints), home.opening))
        return starts

    def way_home(self, seed: int) -> Iterator[list[Posture] | None]:
        """Yield the targets of one period after another, or None if they are not reached."""
        starts, via = self._starts(seed), [self.config.via.get(b.name, []) for b in self.limbs]
        for leg in range(max(map(len, via))):
            yield from self._toward(
                [
                    _completed(limb, own[leg] if leg < len(own) else None, limb.target)
                    for limb, own in zip(self.limbs, via, strict=True)
                ]
            )
        yield from self._toward(starts)
        yield from [starts] * round(_SETTLING_S * self._rate)

    def _toward(self, goals: list[Posture]) -> Iterator[list[Posture] | None]:
        def periods(limb: Limb, goal: Posture) -> float:
            stride = np.minimum(
                self._stride * sizes(limb.arm.joints), limb.envelope.speed / self._rate
            )
            return float((np.abs(goal.joints - limb.target.joints) / stride).max())

        pairs = list(zip(self.limbs, goals, strict=True))
        for _ in range(round(2 * max(periods(*p) for p in pairs) + _SPARE_S * self._rate)):
            left = max(periods(*pair) for pair in pairs)
            ways = (goal.joints - limb.target.joints for limb, goal in pairs)
            yield [  # a gripper changes only on arrival
                Posture(
                    b.target.joints + way / max(1, left), (b.target if left > 1 else to).opening
                )
                for (b, to), way in zip(pairs, ways, strict=True)
            ]
            if left < 0.01:
                return
        yield None


def _completed(limb: Limb, values: list[float] | None, usual: Posture) -> Posture:
    if values is None:
        return usual
    count = len(limb.arm.joints)
    return Posture(np.array(values[:count]), values[count] if values[count:] else usual.opening)
