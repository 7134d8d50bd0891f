"""Batch renormalisation (arXiv:1702.03275), with the constants of CrossQ."""

import torch
from torch import Tensor, nn

_MOMENTUM, _EPSILON, _MOST_SCALE, _MOST_SHIFT = 0.01, 1e-3, 3.0, 5.0


class BatchRenorm(nn.Module):
    """Normalises [..., B, F] over B. It is plain batch normalisation for `warm_up` steps.

    Args:
        shape: [..., 1, F], where the leading axes are the members of an ensemble.
    """

    mean: Tensor
    variance: Tensor
    steps: Tensor

    def __init__(self, *shape: int, warm_up: int = 100_000) -> None:
        super().__init__()
        self.warm_up = warm_up
        self.weight, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        x, usual = x.float(), (self.variance + _EPSILON).sqrt()
        if not self.training:
            return (x - self.mean) * (self.weight / usual) + self.bias
        mean = x.mean(-2, keepdim=True)
        variance = (x - mean).square().mean(-2, keepdim=True)
        deviation = (variance + _EPSILON).sqrt()
        with torch.no_grad():
            warm = self.steps >= self.warm_up
            scale = torch.where(warm, (deviation / usual).clamp(1 / _MOST_SCALE, _MOST_SCALE), 1.0)
            shift = warm * ((mean - self.mean) / usual).clamp(-_MOST_SHIFT, _MOST_SHIFT)
            self.mean.lerp_(mean, _MOMENTUM)
            self.variance.lerp_(variance, _MOMENTUM)
            self.steps.add_(1)
        return (x - mean) * (scale * self.weight / deviation) + (shift * self.weight + self.bias)
