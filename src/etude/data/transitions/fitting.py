"""Holds recorded observations and actions to the spaces in which they will be used."""

from typing import Any

import numpy as np
from gymnasium import spaces

from etude.core.console import warn
from etude.core.errors import InputError
from etude.core.spaces import is_image, network_dtype
from etude.core.tree import Path, spell

MEND = "Mend it, or leave it out with data.episodes."
_SAME_ENV = "Use the environment, and the wrappers, with which it was recorded."
_ROUNDING = 1e-3  # of a bound's size, which covers half precision


def parts_of(space: spaces.Space, path: Path = ()) -> dict[Path, spaces.Space]:
    """Return each space that is no Dict or Tuple, by the keys that lead to it."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {path: space}
    inner = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return {at: leaf for key, part in inner for at, leaf in parts_of(part, (*path, key)).items()}


def without_text(space: spaces.Space) -> spaces.Space:
    if not isinstance(space, spaces.Dict):
        return space
    kept = [(key, part) for key, part in space.spaces.items() if not isinstance(part, spaces.Text)]
    return spaces.Dict([(key, without_text(part)) for key, part in kept])


def _describe(path: Path, space: spaces.Space) -> str:
    told = f"{space.dtype} of shape {space.shape}" if isinstance(space, spaces.Box) else space
    return f"{spell('obs', path)} ({told})"


def _same_shape(one: Any, other: Any) -> bool:
    """A single number may be stored with an axis of its own, or without."""
    return one == other or {one, other} == {(), (1,)}


def _source(path: Path, wanted: dict[Path, Any], stored: dict[Path, Any]) -> Path | None:
    """Find the part of the data that serves a part of the environment's observation."""
    if path in stored:
        return path
    spare = [at for at in stored if at not in wanted]
    if path and isinstance(path[-1], str):  # the same name, at another depth
        found = [at for at in spare if at[-1:] == path[-1:]]
        if len(found) == 1 and sum(at[-1:] == path[-1:] for at in wanted) == 1:
            return found[0]
    if is_image(wanted[path]):
        found = [at for at in spare if is_image(stored[at]) and () in (at, path)]
    else:
        found = [at for at in spare if at in ((), ("state",))]
    alike = [at for at in wanted if is_image(wanted[at]) == is_image(wanted[path])]
    return found[0] if len(found) == len(alike) == 1 else None


def _differs(stored: spaces.Space, wanted: spaces.Space) -> bool:
    if not _same_shape(stored.shape, wanted.shape):
        return True
    if not isinstance(stored, spaces.Box):  # so it was stated, and not guessed from the arrays
        names = ("n", "nvec", "start")
        same = (np.array_equal(getattr(stored, n, 0), getattr(wanted, n, 0)) for n in names)
        return type(stored) is not type(wanted) or not all(same)
    return is_image(wanted) and network_dtype(stored) != network_dtype(wanted)


def match_observations(stored: spaces.Space, wanted: spaces.Space, name: str) -> dict[Path, Path]:
    """Return the part of `stored` for each part of `wanted`, or refuse with all that differs."""
    have, need, sources, problems = parts_of(stored), parts_of(wanted), {}, []
    for path, space in need.items():
        if (source := _source(path, need, have)) is None:
            listed = ", ".join(_describe(*part) for part in have.items())
            problems.append(f"The environment has {_describe(path, space)}, and it only {listed}.")
        elif _differs(have[source], space):
            problems.append(
                f"It has {_describe(source, have[source])}, and the environment "
                f"{_describe(path, space)}."
            )
        else:
            sources[path] = source
    if problems:
        fix = _SAME_ENV
        if any(is_image(need[path]) for path in need.keys() - sources.keys()):
            fix += " data.cameras renames a LeRobot set's cameras, and data.image_size scales them."
        lines = "".join(f"\n  - {problem}" for problem in problems)
        raise InputError(f"{name} does not fit the environment:{lines}\n{fix}")
    return sources


def match_actions(stored: spaces.Space, wanted: spaces.Space, name: str) -> None:
    both = f"{name} has the action space {stored}, and the environment {wanted}."
    if _differs(stored, wanted):
        raise InputError(f"{both} {_SAME_ENV}")
    if isinstance(stored, spaces.Box) and isinstance(wanted, spaces.Box):
        bounds = [np.append(space.low, space.high) for space in (stored, wanted)]
        if not np.allclose(bounds[0], bounds[1], _ROUNDING):
            warn(f"{both} Its actions are used as they are, and not rescaled.")


def _refuse(bad: np.ndarray, values: np.ndarray, what: str, where: str, why: str) -> None:
    if bad.any():
        at = np.unravel_index(bad.argmax(), bad.shape)
        index = str(list(map(int, at[1:]))) if at[1:] else ""
        raise InputError(f"{where}: {what}{index} is {values[at]} at step {at[0]}{why}")


def finite(values: np.ndarray, what: str, where: str) -> np.ndarray:
    """Return a float32 copy of [T, ...] numbers, which must all fit that type."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{where}: {what} does not hold numbers of one shape. {MEND}")
    with np.errstate(over="ignore"):
        single = np.array(values, np.float32, order="C")
    _refuse(~np.isfinite(single), values, what, where, f". {MEND}")
    return single


def _shaped(values: np.ndarray, space: Any, what: str, where: str) -> np.ndarray:
    if not _same_shape(values.shape[1:], space.shape):
        raise InputError(
            f"{where}: {what} has the shape {values.shape[1:]}, and its space is {space}. "
            f"{_SAME_ENV}"
        )
    return values.reshape(len(values), *space.shape)


def _whole(values: np.ndarray, space: Any, what: str, where: str) -> np.ndarray:
    """Refuse what a space of integers does not hold."""
    finite(values, what, where)
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.array([0, 1])
    else:
        low = space.start
        high = low + ((space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1)
    bad = (values < low) | (values > high) | (values % 1 != 0)
    _refuse(bad, values, what, where, f", which is not in {space}. {_SAME_ENV}")
    return values


def fit_observations(values: np.ndarray, space: Any, path: Path, where: str) -> np.ndarray:
    """A Box of floats is not held to its bounds, as many environments leave theirs."""
    what, dtype = spell("obs", path), network_dtype(space)
    values = _shaped(values, space, what, where)
    if dtype == np.float32:
        return finite(values, what, where)
    if not dtype == values.dtype == np.uint8:
        values = _whole(values, space, what, where)
    return np.require(values, dtype, ["C", "W"])


def fit_actions(values: np.ndarray, space: Any, where: str) -> np.ndarray:
    values = _shaped(values, space, "action", where)
    if space.dtype.kind != "f":
        return _whole(values, space, "action", where).astype(space.dtype)
    finite(values, "action", where)
    sizes = np.abs([space.low, space.high])
    slack = _ROUNDING * np.where(np.isfinite(sizes), sizes, 0).max(0)
    inside = np.clip(values, space.low, space.high)
    why = f", outside {space}. Clip or rescale the data's actions. Or: {_SAME_ENV}"
    _refuse(np.abs(values - inside) > slack, values, "action", where, why)
    return inside.astype(space.dtype)


class ActionRange:
    """Makes an action space for data that states none, or one without bounds."""

    def __init__(self, stated: spaces.Space | None) -> None:
        self._stated = stated
        self._low: Any = None
        self._high: Any = None

    def add(self, values: np.ndarray, where: str) -> None:
        finite(values, "action", where)
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
        if self._low is None:
            self._low = self._high = values[0]
        if values.shape[1:] != self._low.shape:
            raise InputError(
                f"{where}: action has the shape {values.shape[1:]}, and in earlier episodes "
                f"{self._low.shape}. {MEND}"
            )
        self._low = np.minimum(self._low, values.min(0))
        self._high = np.maximum(self._high, values.max(0))

    def space(self) -> spaces.Space:
        stated, (low, high) = self._stated, np.atleast_1d(self._low, self._high)
        if stated is not None and not (isinstance(stated, spaces.Box) and stated.dtype.kind == "f"):
            return stated
        if stated is None and low.dtype.kind != "f":
            start = np.minimum(low, 0)
            if low.shape == (1,):
                return spaces.Discrete(int(high[0] - start[0]) + 1, start=int(start[0]))
            return spaces.MultiDiscrete(high - start + 1, start=start)
        # A policy divides by the width, so a dimension that never moves still needs some.
        margin = np.where(high > low, 0, _ROUNDING * np.maximum(np.abs(high), 1))
        low, high = (low - margin).astype(np.float32), (high + margin).astype(np.float32)
        if not isinstance(stated, spaces.Box):
            return spaces.Box(low, high)
        low = np.where(np.isfinite(stated.low), stated.low, low.reshape(stated.shape))
        high = np.where(np.isfinite(stated.high), stated.high, high.reshape(stated.shape))
        return spaces.Box(
            low.astype(stated.dtype), high.astype(stated.dtype), dtype=stated.dtype.type
        )
