"""The Gymnasium spaces that Etude supports, and how they are stored."""

from typing import Any

import numpy as np
from gymnasium import spaces

from etude.core.errors import InputError
from etude.core.tree import tree_map

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def space_tree(space: spaces.Space) -> Any:
    """Return `space` as plain dicts and tuples whose leaves are spaces of single arrays."""
    if isinstance(space, spaces.Dict):
        return {key: space_tree(space[key]) for key in sorted(space.spaces, key=str)}
    if isinstance(space, spaces.Tuple):
        return tuple(space_tree(part) for part in space.spaces)
    if isinstance(space, ARRAY_SPACES):
        return space
    raise InputError(
        f"The observation space {space} is not supported. Wrap the environment so that it gives "
        "Box, Discrete, MultiDiscrete or MultiBinary values, or a Dict or Tuple of them."
    )


def require_supported(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    space_tree(observation_space)
    if not isinstance(action_space, ARRAY_SPACES):
        raise InputError(
            f"The action space {action_space} is not supported. Use a gymnasium.ActionWrapper to "
            "present it as one Box, Discrete, MultiDiscrete or MultiBinary space."
        )


def network_dtype(space: spaces.Space) -> np.dtype:
    """Return the type in which a batch holds observations of a leaf space."""
    if not isinstance(space, spaces.Box):
        return np.dtype(np.int64)
    return np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)


def to_network(layout: Any, obs: Any) -> Any:
    """Copy `obs` into the types of a batch. `layout` comes from `space_tree`."""
    return tree_map(lambda space, x: np.array(x, network_dtype(space), order="C"), layout, obs)


def is_image(space: spaces.Space) -> bool:
    """Say whether `space` holds pictures: HWC, CHW, or uint8 HW, at least 8 pixels a side."""
    if not isinstance(space, spaces.Box):
        return False
    shape = space.shape
    if len(shape) == 2:
        return space.dtype == np.uint8 and min(shape) >= 8 and bool(space.high.max() == 255)
    if len(shape) != 3:
        return False
    channels, width = sorted((shape[0], shape[2]))
    return channels <= 16 and min(shape[1], width) >= 8


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        parts = [[key, space_to_json(space[key])] for key in space.spaces]
        return {"type": "Dict", "parts": parts}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    fields: dict[str, Any]
    if isinstance(space, spaces.Box):
        fields = {"type": "Box", "shape": list(space.shape)}
        for name, bound in (("low", space.low), ("high", space.high)):
            same = (bound == bound.flat[0]).all()  # one number for all, as images have
            fields[name] = [str(x) for x in bound.flat[: 1 if same else None]]  # JSON has no inf
    elif isinstance(space, spaces.Discrete):
        fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    else:
        fields = {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    return fields | {"dtype": str(space.dtype)}


def space_from_json(data: dict[str, Any]) -> spaces.Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict([(key, space_from_json(part)) for key, part in data["parts"]])
    if kind == "Tuple":
        return spaces.Tuple([space_from_json(part) for part in data["parts"]])
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    dtype = np.dtype(data["dtype"]).type
    if kind == "Discrete":
        return spaces.Discrete(data["n"], start=data["start"], dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(data["n"], start=data["start"], dtype=dtype)
    low, high = (
        np.resize([x == "True" if dtype is np.bool_ else dtype(x) for x in data[k]], data["shape"])
        for k in ("low", "high")
    )
    return spaces.Box(low, high, dtype=dtype)
