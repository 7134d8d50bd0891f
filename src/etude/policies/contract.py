"""What a deployed policy takes and gives, for those who have neither its recipe nor Etude."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from etude.core.errors import InputError
from etude.core.spaces import network_dtype, space_to_json
from etude.core.tree import fill, walk
from etude.core.wire import part_name
from etude.policies.control import ControlPolicy
from etude.policies.embodied.policy import EmbodiedPolicy
from etude.policies.embodied.raters import Rater, Value
from etude.policies.embodied.success import Success

Deployable = ControlPolicy | EmbodiedPolicy


@dataclass(frozen=True)
class Part:
    """One array of an observation."""

    name: str
    space: Any

    @property
    def dtype(self) -> np.dtype:
        return network_dtype(self.space)

    def blank(self, rows: int) -> np.ndarray:
        least = getattr(self.space, "start", 0)
        return np.full((rows, *self.space.shape), least, self.dtype)


def parts(policy: Deployable) -> list[Part]:
    if isinstance(policy, ControlPolicy):
        return [Part(part_name(path), space) for path, space in walk(policy.encoder.layout)]
    body = policy.embodiment
    found = [
        Part(f"images/{name}", spaces.Box(0, 255, (*size, 3), np.uint8))
        for name, size in body.cameras.items()
    ]
    state = Part("state", spaces.Box(-np.inf, np.inf, (body.state_size,)))
    return [*found, state] if body.state_size else found


def observation(policy: Deployable, arrays: Any) -> Any:
    """Return an array for each of `parts`, arranged as the policy takes them."""
    if isinstance(policy, ControlPolicy):
        return fill(policy.encoder.layout, arrays)
    images = dict(zip(policy.embodiment.cameras, arrays, strict=False))
    return {"images": images} | ({"state": arrays[-1]} if policy.embodiment.state_size else {})


def output_name(policy: Deployable) -> str:
    """Return the name of what `predict` gives."""
    if isinstance(policy, ControlPolicy):
        return "action"
    head = policy.network.head
    if isinstance(head, Rater) and not isinstance(head, Value):
        raise InputError(
            "This model compares two recorded frames, so it has no answer for one observation. "
            "Give a policy, a success classifier or a value model."
        )
    return {Success: "probability", Value: "value"}.get(type(head), "actions")


def weights_version(policy: nn.Module) -> str:
    """Return a name that equal weights and statistics share, wherever they are stored."""
    digest = hashlib.sha256()
    for tensor in (*policy.parameters(), *policy.buffers()):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def describe(policy: Deployable, card: Mapping[str, Any]) -> dict[str, Any]:
    common = {"version": weights_version(policy), "output": output_name(policy)}
    if isinstance(policy, EmbodiedPolicy):
        body = policy.embodiment.to_json()
        return {"kind": "embodied", **common, "horizon": policy.chunk, "embodiment": body}
    memory: Any = getattr(policy, "initial_states", None)
    return {
        "kind": "control",
        **common,
        "horizon": 1,
        "embodiment": card.get("robot"),
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "memory_size": memory(1).shape[1] if memory else 0,
    }
