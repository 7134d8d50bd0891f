"""Running statistics that are saved with a policy, and what a network sees of an observation."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from etude.core.batch import per_row
from etude.core.interfaces import Context
from etude.core.spaces import is_image, space_tree
from etude.core.tree import fill, pick, walk


class RunningMoments(nn.Module):
    """The mean and variance of everything seen so far. Only `update` changes them."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("scale", torch.ones(shape))

    def update(self, values: Tensor, weight: Tensor, ctx: Context) -> None:
        """Merge in the rows whose weight is not 0, by Chan's formula."""
        counted = weight != 0
        added = ctx.sum(counted.long())
        if not added:
            return
        mask, values = per_row(counted, values), values.float()
        # Measuring from the old mean keeps float32 exact where the spread is small beside it.
        offsets = (values - self.mean) * mask
        shift = ctx.sum(offsets) / added
        variance = ctx.sum(((offsets - shift) * mask).square()) / added
        self.count += added
        share = added / self.count
        self.mean += share * shift
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())
        self.scale.copy_((self.variance + 1e-8).rsqrt())

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-10, 10)


class ObservationEncoder(nn.Module):
    """Keeps an observation's structure, and makes each part of it fit for a network.

    An image is divided by its space's bound, any other Box is normalised, and discrete values
    count from 0.
    """

    def __init__(self, space: spaces.Space, normalize: bool) -> None:
        super().__init__()
        self.layout = space_tree(space)
        self.paths = [path for path, _ in walk(self.layout)]
        self.parts = nn.ModuleList(_encoder(leaf, normalize) for _, leaf in walk(self.layout))

    def forward(self, obs: Any) -> Any:
        pairs = zip(self.parts, self.paths, strict=True)
        return fill(self.layout, (part(pick(obs, path)) for part, path in pairs))

    def update(self, obs: Any, weight: Tensor, ctx: Context) -> None:
        for part, path in zip(self.parts, self.paths, strict=True):
            if isinstance(part, RunningMoments):
                part.update(pick(obs, path), weight, ctx)


class _Floats(nn.Module):
    def __init__(self, divisor: float) -> None:
        super().__init__()
        self.divisor = divisor

    def forward(self, values: Tensor) -> Tensor:
        return values.float() / self.divisor


class _FromZero(nn.Module):
    start: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        start = torch.tensor(getattr(space, "start", 0), dtype=torch.int64)
        self.register_buffer("start", start, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return values - self.start


def _encoder(space: Any, normalize: bool) -> nn.Module:
    if not isinstance(space, spaces.Box):
        return _FromZero(space)
    if is_image(space) and space.is_bounded():
        return _Floats(max(abs(float(space.low.min())), abs(float(space.high.max()))) or 1)
    return RunningMoments(space.shape) if normalize else _Floats(1)
