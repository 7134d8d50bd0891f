"""A policy's `predict` as a module from tensors to tensors, which can be traced."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from etude.core.embodiment import Observation
from etude.core.errors import InputError
from etude.policies import contract
from etude.policies.control import ControlPolicy
from etude.policies.embodied.condition import POSITIVE
from etude.policies.embodied.pixels import Pixels
from etude.policies.embodied.policy import EmbodiedPolicy
from etude.policies.embodied.steering import Refined
from etude.policies.embodied.vla import Vla
from etude.policies.onnx.pixels import ScaledPixels
from etude.policies.onnx.words import HashedWords
from etude.policies.worlds.model import CANNOT_ACT, WorldModel

INSTRUCTION_BYTES = 256


def _clipped(values: Tensor, low: Any, high: Any) -> Tensor:
    low, high = (torch.tensor(np.array(x), dtype=values.dtype) for x in (low, high))
    return values.maximum(low).minimum(high)


class ControlGraph(nn.Module):
    """Takes the observation's parts, and then the memory if there is one."""

    def __init__(self, policy: ControlPolicy) -> None:
        super().__init__()
        self.policy = policy
        self.dtype = torch.from_numpy(np.zeros(1, policy.action_space.dtype)).dtype

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        policy, space = self.policy, self.policy.action_space
        state = inputs[-1] if policy.remembers else None
        outputs, state = policy.act(contract.observation(policy, inputs), state, None)
        action = outputs["action"]
        if isinstance(space, spaces.Box):
            action = action.float() if space.dtype.kind == "f" else action.float().round()
            action = _clipped(action, space.low, space.high)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            action = action + torch.tensor(space.start)
        return (action.to(self.dtype), state) if policy.remembers else (action.to(self.dtype),)


class EmbodiedGraph(nn.Module):
    """Takes the observation's parts, and then the instruction's bytes."""

    def __init__(self, policy: EmbodiedPolicy) -> None:
        super().__init__()
        if isinstance(policy, WorldModel):
            raise InputError(CANNOT_ACT)
        if not isinstance(policy.network, Vla) or policy.network.backbone.size:
            raise InputError(
                "This policy has a language model, whose tokenizer and image processor have no "
                "place in an ONNX graph. Run it with `etude serve`."
            )
        self.output = contract.output_name(policy)
        traced: Any = copy.deepcopy(policy)
        network, sizes = traced.network, list(policy.embodiment.cameras.values())
        network.words = HashedWords(network.words.embedding, INSTRUCTION_BYTES + len(POSITIVE))
        if isinstance(pixels := getattr(network.backbone, "pixels", None), Pixels):
            network.backbone.pixels = ScaledPixels(pixels, sizes, network.backbone.side)
        if isinstance(policy, Refined):  # a graph can't branch on a tensor
            del traced.refines
            traced.refines = bool(policy.refines)
        if policy.config.guidance:
            traced._percept = self._guided
        self.policy = traced

    def _guided(self, obs: Observation) -> Any:
        """As the policy's own, but with the added line after the padding, which parts words too."""
        text, weight = obs["instruction"], self.policy.config.guidance
        line = torch.tensor(list(POSITIVE.encode()), dtype=torch.uint8).expand(text.shape[0], -1)
        told = self.policy._plain_percept(obs | {"instruction": torch.cat([text, line], 1)})
        flow = self.policy.network.head
        return told if weight == 1 else flow.guided(self.policy._plain_percept(obs), told, weight)

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        policy, body, text = self.policy, self.policy.embodiment, inputs[-1]
        obs = {"state": text[:, :0].float(), "instruction": text}
        obs |= contract.observation(policy, inputs[:-1])
        if self.output != "actions":
            rated = policy.network.head(policy._percept(obs))
            return (rated["value"] if self.output == "value" else rated.sigmoid(),)
        chunk = policy.act(obs, None, None)[0]["chunk"]
        bounded = body.action_low is not None and body.action_high is not None
        return (_clipped(chunk, body.action_low, body.action_high) if bounded else chunk,)
