"""Moves an averaged model toward the one that it follows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from etude.core import shards
from etude.core.interfaces import Model
from etude.core.store import slot, weights


class Average:
    def __init__(self, model: Model, followed: nn.Module) -> None:
        self.model = model
        slots = ([slot(each, name) for name in weights(each)] for each in (model.module, followed))
        self._pairs = list(zip(*slots, strict=True))

    def follow(self, trained: Sequence[str], steps: int) -> None:
        """Call it after an optimiser's step, with the models that it trains and its count."""
        if self.model.follows not in trained or steps % self.model.period:
            return
        moving: list[Any] = []
        with torch.no_grad():
            for (mine, key), (theirs, other) in self._pairs:
                pair = shards.local(mine[key]), shards.local(theirs[other])
                moving.append(pair) if pair[0].is_floating_point() else pair[0].copy_(pair[1])
            if moving:
                averages, sources = zip(*moving, strict=True)
                torch._foreach_lerp_(averages, sources, self.model.rate)
