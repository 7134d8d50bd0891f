"""A moving average of the trained weights, with which DiffusionNFT samples."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from etude.core import shards


class Trail(nn.Module):
    """Holds buffers of the policy, so they are saved with it and reach whoever acts.

    After batch n, it keeps min(n × `ramp`, `most`) of itself.
    """

    batches: Tensor

    def __init__(self, policy: nn.Module, most: float, ramp: float) -> None:
        super().__init__()
        self.most, self.ramp = most, ramp
        trained = {name: p for name, p in policy.named_parameters() if p.requires_grad}
        self._names = {name: name.replace(".", "-") for name in trained}
        for name, p in trained.items():
            start = torch.zeros(p.shape) if p.is_meta else p.detach().clone()
            self.register_buffer(self._names[name], start)
        self.register_buffer("batches", torch.tensor(0))

    def _pairs(self, policy: nn.Module) -> list[tuple[Tensor, Tensor]]:
        return [(self.get_buffer(own), policy.get_parameter(n)) for n, own in self._names.items()]

    def follow(self, policy: nn.Module) -> None:
        self.batches += 1
        kept = min(int(self.batches) * self.ramp, self.most)
        for average, parameter in self._pairs(policy):
            average.lerp_(shards.whole(parameter).to(average.device), 1 - kept)

    @contextmanager
    def in_place_of(self, policy: nn.Module) -> Iterator[None]:
        pairs = self._pairs(policy)
        present = [parameter.data for _, parameter in pairs]
        try:
            for average, parameter in pairs:
                parameter.data = average
            yield
        finally:
            for values, (_, parameter) in zip(present, pairs, strict=True):
                parameter.data = values
