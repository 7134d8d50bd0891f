"""An ensemble of value networks whose layers are stacked, so that each is one product."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from etude.policies.backbones import Features
from etude.policies.bounds import Bounds
from etude.policies.renorm import BatchRenorm

Members = Tensor | slice


class _Linear(nn.Module):
    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        most = inputs**-0.5  # as torch's own layers start
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-most, most))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-most, most))

    def forward(self, x: Tensor, members: Members) -> Tensor:
        weight = self.weight[members]
        return torch.bmm(x.expand(len(weight), -1, -1), weight) + self.bias[members]


class _LayerNorm(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count, 1, width))
        self.bias = nn.Parameter(torch.zeros(count, 1, width))

    def forward(self, x: Tensor, members: Members) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:]) * self.weight[members] + self.bias[members]


class Critics(nn.Module):
    """Values encoded observations, with an action if it has a space. Members share convolutions.

    Args:
        norm: `layer` normalises before each activation, and `batch` before each product.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space | None,
        count: int,
        hidden: Sequence[int],
        norm: str | None = None,
    ) -> None:
        super().__init__()
        self.features, self.count = Features(observation_space), count
        continuous = isinstance(action_space, spaces.Box)
        self.bounds = Bounds(action_space) if action_space is not None and continuous else None
        self.choices = None if action_space is None or continuous else Features(action_space)
        inputs = self.features.size + getattr(self.bounds or self.choices, "size", 0)
        widths = [inputs, *hidden, 1]
        self.layers = nn.ModuleList(_Linear(count, *pair) for pair in pairwise(widths))
        self.before = nn.ModuleList(
            BatchRenorm(count, 1, w) for w in widths[:-1] if norm == "batch"
        )
        self.after = nn.ModuleList(_LayerNorm(count, w) for w in hidden if norm == "layer")

    def forward(
        self, obs: Any, action: Tensor | None = None, members: Members = slice(None)
    ) -> Tensor:
        """Return [N, B], for all members or for some."""
        x = self.features(obs)
        if self.bounds is not None and action is not None:
            x = torch.cat([x, self.bounds.to_unit(action)], 1)
        elif self.choices is not None:
            x = torch.cat([x, self.choices(action)], 1)
        for index, layer in enumerate(self.layers):
            if index:
                x = (self.after[index - 1](x, members) if self.after else x).relu()
            if self.before:
                x = self.before[index](x.expand(self.count, -1, -1))
            x = layer(x, members)
        return x[..., 0].float()
