"""The observation contract of every simulator, robot, data set and policy.

An observation is `{"images": {camera: uint8 [H, W, 3]}, "state": float32 [S], "instruction": str}`.
In a batch each part has a leading axis, and instructions are UTF-8 bytes, padded with 0.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from etude.core.errors import InputError, suggest

T = TypeVar("T")
Observation = dict[str, Any]
ActionMode = Literal["absolute", "relative"]


@dataclass(frozen=True)
class Embodiment:
    """What is seen and what is commanded. What nobody has stated is `None`."""

    cameras: dict[str, list[int]]
    """Each camera's [height, width]."""
    state_size: int
    action_size: int
    fps: float | None = None
    """Actions a second."""
    state_names: list[str] | None = None
    action_names: list[str] | None = None
    """The order of the joints."""
    action_units: list[str] | None = None
    """One for each dimension."""
    action_mode: ActionMode | None = None
    """Whether an action is a target, or a change from where the robot is."""
    action_low: list[float] | None = None
    action_high: list[float] | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def completed_by(self, other: "Embodiment") -> "Embodiment":
        return replace(self, **{k: v for k, v in vars(other).items() if getattr(self, k) is None})

    def clip(self, actions: np.ndarray) -> np.ndarray:
        if self.action_low is None or self.action_high is None:
            return actions
        return np.clip(actions, self.action_low, self.action_high).astype(np.float32)


def renamed(cameras: Mapping[str, T], names: Mapping[str, str | None], key: str) -> dict[str, T]:
    """Apply the recipe's `key`, which gives cameras new names, or drops them with null."""
    for name in names.keys() - cameras.keys():
        hint = suggest(name, cameras) or "There are no cameras."
        raise InputError(f"{key} names the camera '{name}', which is not there. {hint}")
    kept = [(names.get(name, name), value) for name, value in cameras.items()]
    kept = [(name, value) for name, value in kept if name is not None]
    if len(found := {str(name): value for name, value in kept}) < len(kept):
        raise InputError(f"{key} leaves two cameras with one name. Rename or drop the other too.")
    return dict(sorted(found.items()))


def _cameras(embodiment: Embodiment) -> str:
    listed = [f"{name} ({h}×{w})" for name, (h, w) in embodiment.cameras.items()]
    return f"the cameras {', '.join(listed)}" if listed else "no cameras"


def _differences(a: Embodiment, b: Embodiment, section: str) -> Iterator[tuple[str, str, str]]:
    if a.cameras.keys() != b.cameras.keys():
        fix = f"Rename one with {section}.cameras.OLD=NEW, or drop it with OLD=null."
        yield _cameras(a), _cameras(b), fix
    elif a.cameras != b.cameras:
        resize = "Resize with data.image_size=[HEIGHT,WIDTH]."
        yield _cameras(a), _cameras(b), resize if section == "data" else "Change env.kwargs."
    same_robot = "Use a data set, a policy and an environment of the same robot."
    for kind in ("action", "state"):
        sizes = [getattr(side, f"{kind}_size") for side in (a, b)]
        one, other = (getattr(side, f"{kind}_names") for side in (a, b))
        if sizes[0] != sizes[1]:
            yield f"{kind}s of size {sizes[0]}", f"{kind}s of size {sizes[1]}", same_robot
        elif one and other and one != other and sorted(one) == sorted(other):
            yield f"the {kind} order {one}", f"the order {other}", "Record them in one order."
    if a.fps and b.fps and abs(a.fps - b.fps) > 0.01 * a.fps:
        fix = "An action means something else at another rate, so record at the same one."
        yield f"a rate of {a.fps:g} steps a second", f"{b.fps:g}", fix
    if a.action_units and b.action_units and a.action_units != b.action_units:
        yield f"actions in {a.action_units}", f"them in {b.action_units}", "Convert one side."
    if a.action_mode and b.action_mode and a.action_mode != b.action_mode:
        yield f"{a.action_mode} actions", f"{b.action_mode} ones", "Convert one side."


def require_match(a: tuple[str, Embodiment], b: tuple[str, Embodiment], section: str) -> None:
    """Refuse two named sides that differ. `section` of the recipe can change the first."""
    lines = [
        f"\n  - It has {one}, and {b[0]} has {other}. {fix}"
        for one, other, fix in _differences(a[1], b[1], section)
    ]
    if lines:
        raise InputError(f"{a[0][0].upper()}{a[0][1:]} does not fit {b[0]}:{''.join(lines)}")


def pack_texts(texts: Iterable[str]) -> np.ndarray:
    """Return [B, L] uint8."""
    rows = np.array([text.encode(errors="replace") for text in texts], np.bytes_)
    return rows.view(np.uint8).reshape(len(rows), rows.itemsize)


def unpack_texts(rows: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct texts of [B, L] uint8, and which of them each row is."""
    seen: dict[bytes, int] = {}
    packed = np.ascontiguousarray(rows).view(f"S{rows.shape[1]}")[:, 0].tolist()
    index = np.array([seen.setdefault(text, len(seen)) for text in packed], np.int64)
    return [text.decode(errors="replace") for text in seen], index


def single_observation(batch: Observation, row: int) -> Observation:
    """Return one row as users see it, with its instruction as text."""
    return {
        "images": {name: images[row].copy() for name, images in batch["images"].items()},
        "state": batch["state"][row].copy(),
        "instruction": unpack_texts(batch["instruction"][row : row + 1])[0][0],
    }


def as_batch(obs: Observation, cameras: Iterable[str]) -> Observation:
    """The inverse of `single_observation`, with only some cameras."""
    return {
        "images": {name: obs["images"][name][None] for name in cameras},
        "state": obs["state"][None],
        "instruction": pack_texts([obs["instruction"]]),
    }


def join_rows(parts: list[Any]) -> Any:
    """Put trees of arrays end to end. Instructions are padded to the longest."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, dict):
        return {key: join_rows([part[key] for part in parts]) for key in first}
    if not isinstance(first, np.ndarray):  # images that a simulator left on its device
        return sys.modules["torch"].cat(parts)
    if first.ndim == 2 and len(widths := {part.shape[1] for part in parts}) > 1:
        parts = [np.pad(part, ((0, 0), (0, max(widths) - part.shape[1]))) for part in parts]
    return np.concatenate(parts)


@dataclass(frozen=True)
class Normalization:
    """A network sees `(state - shift) / scale`, and its actions are in the same form."""

    kind: str
    state_shift: list[float]
    state_scale: list[float]
    action_shift: list[float]
    action_scale: list[float]

    @classmethod
    def from_bounds(cls, embodiment: Embodiment, relative: int = 0) -> "Normalization":
        """Without data: leave the state as it is, and map bounded actions to [-1, 1].

        The first `relative` dimensions are changes from the state, and so lie around 0.
        """
        size, states = embodiment.action_size, embodiment.state_size
        low = np.array(embodiment.action_low or [-1.0] * size)
        high = np.array(embodiment.action_high or [1.0] * size)
        scale = np.where(high > low, (high - low) / 2, 1.0).tolist()
        shift = np.where(np.arange(size) < relative, 0.0, (high + low) / 2).tolist()
        return cls("bounds", [0.0] * states, [1.0] * states, shift, scale)
