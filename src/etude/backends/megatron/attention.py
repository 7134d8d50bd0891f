"""Lets Megatron's layers read a tree of sequences, with the positions of `transformers`."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from etude.policies.packing import Tree


@dataclass(frozen=True)
class Reading:
    """Goes through the layers in place of a mask. `cos` and `sin` are [tokens, 1, width]."""

    tree: Tree
    cos: Tensor
    sin: Tensor
    scale: float
    interleaved: bool

    def rotated(self, x: Tensor) -> Tensor:
        """Rotate the end of [tokens, heads, width]: all of it, unless the attention is latent."""
        width = self.cos.shape[-1]
        still, turning = x.split([x.shape[-1] - width, width], -1)
        a, b = (
            turning.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else turning.chunk(2, -1)
        )
        turned = torch.cat([a, b], -1) * self.cos + torch.cat([-b, a], -1) * self.sin
        return torch.cat([still, turned.to(x.dtype)], -1)


class TreeAttention(nn.Module):
    """Megatron's `core_attention`, for one tensor-parallel rank's heads."""

    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.layer, self.latent = layer_number, config.multi_latent_attention

    def forward(self, q: Tensor, k: Tensor, v: Tensor, reading: Reading, **_: Any) -> Tensor:
        if self.latent:
            # All heads have one rotary key, whose gradient Megatron does not sum over the ranks.
            width = reading.cos.shape[-1]
            common = copy_to_tensor_model_parallel_region(k[:, :, :1, -width:].contiguous())
            k = torch.cat([k[..., :-width], common.expand(*k.shape[:-1], -1)], -1)
        q, k = reading.rotated(q[:, 0]), reading.rotated(k[:, 0])
        return reading.tree.attend(self.layer, q, k, v[:, 0], reading.scale).flatten(1)[:, None]
