"""Finds a policy's inputs in a message, under Etude's names or openpi's, and checks them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from etude.core.errors import InputError, suggest
from etude.policies.contract import Part

MAX_ROWS, MAX_INSTRUCTION = 1024, 4096
_ON_THE_ARM = re.compile("wrist|hand|gripper")
_SCENE_KEYS = ("observation/image", "observation/exterior_image_1_left")
_WRIST_KEYS = ("observation/wrist_image", "observation/wrist_image_left")


@dataclass
class Request:
    arrays: list[np.ndarray]
    """One for each part, with a leading axis."""
    instructions: list[str]
    single: bool
    deterministic: bool = True
    memory: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.arrays[0])


def _find(node: Any, key: str) -> Any:
    """Return what is at `key`, in which a slash may be a letter or a step into a map or list."""
    if isinstance(node, list):
        step, _, rest = key.partition("/")
        found = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
        return _find(found, rest) if rest else found
    if not isinstance(node, dict):
        return None
    if key in node:
        return node[key]
    below = (_find(node.get(key[:i]), key[i + 1 :]) for i, c in enumerate(key) if c == "/")
    return next((found for found in below if found is not None), None)


def _short(part: Part) -> str:
    return part.name.removeprefix("observation/").removeprefix("images/")


def _usual_keys(part: Part, parts: Sequence[Part]) -> list[str]:
    name = part.name.removeprefix("observation/")
    keys = [part.name, name, f"observation/{name}", f"observation.{name.replace('/', '.')}"]
    cameras = [other for other in parts if "images/" in other.name]
    if name == "observation":
        alias = "image" if len(part.space.shape) > 1 else "state"
        return [name, f"observation/{alias}", alias]
    if part in cameras:
        keys.append(f"observation/{_short(part)}")
        on_the_arm = [bool(_ON_THE_ARM.search(_short(other))) for other in cameras]
        if on_the_arm.count(mine := on_the_arm[cameras.index(part)]) == 1:
            keys += _WRIST_KEYS if mine else _SCENE_KEYS
    return list(dict.fromkeys(keys))


def _numbers(value: Any, key: str) -> np.ndarray:
    try:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float64)
    except (ValueError, TypeError, OverflowError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise InputError(f"'{key}' is no array of numbers. Send one, with rows of one length.")
    return array


def _checked(array: np.ndarray, part: Part, key: str) -> np.ndarray:
    space, shape = part.space, part.space.shape
    channel_first = len(shape) == 3 and array.shape[-3:] == (shape[2], *shape[:2])
    if channel_first and array.shape[-3:] != shape:
        array = np.moveaxis(array, -3, -1)
    if shape not in (array.shape, array.shape[1:]):
        raise InputError(
            f"'{key}' has shape {array.shape}, and this policy was trained on {shape}. Send that, "
            "or a batch along the first axis."
        )
    with np.errstate(all="ignore"):
        cast = array.astype(part.dtype, copy=False)
    if part.dtype.kind == "f":
        if not np.isfinite(cast).all():
            raise InputError(f"'{key}' holds a NaN or an infinity. Send finite float32 values.")
    elif cast is not array and not np.array_equal(cast, array):
        wanted = "uint8, from 0 to 255" if part.dtype == np.uint8 else "whole numbers"
        raise InputError(f"'{key}' holds other values than it may. Send {wanted}.")
    if not isinstance(space, spaces.Box):
        choices = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        counted = cast - getattr(space, "start", 0)
        if ((counted < 0) | (counted >= (space.n if choices is None else choices))).any():
            raise InputError(f"'{key}' is out of range. Send values of {space}.")
    return cast


def _text(value: Any) -> str:
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(value, str) or len(value) > MAX_INSTRUCTION:
        raise InputError(f"Send the instruction as text of at most {MAX_INSTRUCTION} characters.")
    return value


def flag(message: Mapping[str, Any], key: str, default: bool) -> bool:
    if not isinstance(value := message.get(key, default), bool | np.bool_):
        raise InputError(f"Send '{key}' as true or false.")
    return bool(value)


class Reader:
    """Turns messages into requests. `keys` says where they have a part, by its short name."""

    def __init__(
        self, parts: Sequence[Part], metadata: Mapping[str, Any], keys: Mapping[str, list[str]]
    ) -> None:
        self._parts, self._memory_size = parts, metadata.get("memory_size", 0)
        self._reads = metadata["kind"] == "embodied"
        known = [*map(_short, parts), *(["instruction"] if self._reads else [])]
        for name, given in keys.items():
            if name not in known:
                raise InputError(
                    f"serve.keys.{name}: this policy takes no '{name}'. {suggest(name, known)}"
                )
            if not given:
                raise InputError(f"serve.keys.{name} is empty. Name a key of the requests.")
        self._keys, self._usual = keys, [_usual_keys(part, parts) for part in parts]
        self._text_keys = [*keys.get("instruction", ()), "instruction", "prompt", "task"]

    def read(self, message: dict[str, Any]) -> Request:
        pairs = zip(self._parts, self._usual, strict=True)
        arrays = [self._array(message, part, usual) for part, usual in pairs]
        ranks = (len(part.space.shape) for part in self._parts)
        counts = {x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks, strict=True)}
        if len(counts) > 1:
            raise InputError("Send one observation, or batches of one length for all its parts.")
        single = not (count := counts.pop())
        rows = 1 if single else count[0]
        if not 0 < rows <= MAX_ROWS:
            raise InputError(f"Send from 1 to {MAX_ROWS} observations at once, not {rows}.")
        return Request(
            [x[None] for x in arrays] if single else arrays,
            self._instructions(message, rows) if self._reads else [],
            single,
            flag(message, "deterministic", True),
            self._memory(message.get("memory"), rows) if self._memory_size else None,
        )

    def _array(self, message: dict[str, Any], part: Part, usual: list[str]) -> np.ndarray:
        mapped = self._keys.get(_short(part), [])
        pieces = [_find(message, key) for key in mapped]
        if pieces and all(piece is not None for piece in pieces):
            key, arrays = ",".join(mapped), list(map(_numbers, pieces, mapped))
            try:
                return _checked(np.hstack(arrays) if arrays[1:] else arrays[0], part, key)
            except InputError:
                raise
            except ValueError:
                raise InputError(f"'{key}' can't be put end to end. Send vectors.") from None
        for key in usual:
            if (found := _find(message, key)) is not None and not isinstance(found, dict):
                return _checked(_numbers(found, key), part, key)
        wanted = " and ".join(map(repr, mapped)) or " or ".join(map(repr, usual))
        raise InputError(
            f"The request lacks {part.name}. Send it as {wanted}, or start the server with "
            f"serve.keys.{_short(part)}=KEY."
        )

    def _instructions(self, message: dict[str, Any], rows: int) -> list[str]:
        found = (_find(message, key) for key in self._text_keys)
        text = next((each for each in found if each is not None), "")
        text = text.tolist() if isinstance(text, np.ndarray) else text
        if not isinstance(text, list):
            return [_text(text)] * rows
        if len(text) != rows:
            raise InputError("Send one instruction, or one for each observation.")
        return list(map(_text, text))

    def _memory(self, sent: Any, rows: int) -> np.ndarray | None:
        if sent is None:
            return None
        part = Part("memory", spaces.Box(-np.inf, np.inf, (self._memory_size,)))
        memory = np.atleast_2d(_checked(_numbers(sent, "memory"), part, "memory"))
        if len(memory) != rows:
            raise InputError(
                f"The memory is of {len(memory)} episodes, and there are {rows} observations. "
                "Reset it when episodes begin."
            )
        return memory
