"""Between the robot's SI units and those in which a policy was trained."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment
from etude.core.errors import InputError, suggest

_FACTORS = {"rad": ("rad", 1.0), "deg": ("rad", 180 / math.pi), "m": ("m", 1.0), "mm": ("m", 1e3)}
_SPANS = {"-100..100": (-100, 100), "0..100": (0, 100), "-1..1": (-1, 1), "0..1": (0, 1)}
"""These run over the range that a joint's calibration or its maker gives."""
_SPELLINGS = {"radian": "rad", "radians": "rad", "degree": "deg", "degrees": "deg", "°": "deg"}
_SPELLINGS |= {"±100": "-100..100", "%": "0..100", "percent": "0..100"}


def _line(unit: str, own: str, low: float, high: float, name: str) -> tuple[float, float]:
    unit = _SPELLINGS.get(unit.strip().lower(), unit.strip().lower())
    if unit in _SPANS:
        first, last = _SPANS[unit]
        return (scale := (last - first) / (high - low)), first - scale * low
    if unit not in _FACTORS or _FACTORS[unit][0] != own:
        fitting = [*(u for u, (base, _) in _FACTORS.items() if base == own), *_SPANS]
        raise InputError(
            f"The robot does not move, as '{unit}' is no unit for its {name}. "
            f"{suggest(unit, fitting)} Correct data.action_units, or env.robot.units."
        )
    return _FACTORS[unit][1], 0.0


class Units:
    """A policy sees `value * scale + shift`, for actions and for the joints in the state.

    Args:
        ranges: The lowest and highest position of each joint.
    """

    def __init__(self, body: Embodiment, ranges: list[list[float]], units: list[str]) -> None:
        own, names, size = body.action_units or [], body.action_names or [], body.action_size
        units = own if units == ["si"] else units * size if len(units) == 1 else units
        if len(units) != size:
            raise InputError(
                f"The policy has {len(units)} units, and an action of this robot has {size} "
                f"numbers: {', '.join(names)}. Use a policy of this robot, or set env.robot.units."
            )
        self._scale, self._shift = np.ones(size), np.zeros(size)
        if units != own:
            if body.action_mode != "absolute":
                raise InputError(
                    f"The policy acts in {units}, and this robot takes steps in {own}. Only "
                    "positions are converted. Use the parts and the env.robot.control that it was "
                    "trained with."
                )
            rows = zip(units, own, *zip(*ranges, strict=True), names, strict=True)
            self._scale, self._shift = np.array([_line(*row) for row in rows]).T
        known = dict(zip(names, zip(self._scale, self._shift, strict=True), strict=True))
        lines = [known.get(name, (1.0, 0.0)) for name in body.state_names or ()]
        self._state = np.reshape(lines, (-1, 2)).T
        low, high = (self.action(ends).tolist() for ends in (body.action_low, body.action_high))
        self.embodiment = replace(body, action_units=list(units), action_low=low, action_high=high)

    def action(self, si: Any) -> np.ndarray:
        return (si * self._scale + self._shift).astype(np.float32)

    def state(self, si: np.ndarray) -> np.ndarray:
        return (si * self._state[0] + self._state[1]).astype(np.float32)

    def to_si(self, action: Any) -> np.ndarray:
        action = np.asarray(action, float)
        return (action - self._shift) / self._scale if action.shape == self._scale.shape else action
