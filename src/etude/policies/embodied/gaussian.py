"""Heads that predict a chunk in one pass, as the mean of independent normals."""

import math

import torch
from torch import Tensor, nn

from etude.core.rng import Rng
from etude.policies.embodied.network import Head, Percept

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


def normal_score(x: Tensor, mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-density and the entropy of each entry."""
    logprob = -0.5 * ((x - mean) * (-log_std).exp()).square() - log_std - _HALF_LOG_TAU
    return logprob, (log_std + _HALF_LOG_TAU + 0.5).expand_as(logprob)


class Gaussian(Head):
    """Is fine-tuned by likelihood, so its deviation comes from the demonstrations too."""

    def __init__(self, width: int, shape: tuple[int, int], log_std: float) -> None:
        super().__init__()
        self.shape, self.log_std = shape, log_std
        self.mean = nn.Linear(width, math.prod(shape))
        # Apart from `log_std`, so that a later stage can change how much it explores.
        self.log_std_change = nn.Parameter(torch.zeros(shape[1]))

    def _normal(self, percept: Percept) -> tuple[Tensor, Tensor]:
        mean = self.mean(percept.summary).float().unflatten(1, self.shape)
        return mean, self.log_std + self.log_std_change

    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_std = self._normal(percept)
        chunk = mean if rng is None else mean + log_std.exp() * rng.normal(*self.shape)
        return chunk, chunk, normal_score(chunk, mean, log_std)[0]

    def score(self, percept: Percept, drawn: Tensor) -> tuple[Tensor, Tensor]:
        return normal_score(drawn, *self._normal(percept))

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        return -self.score(percept, target)[0].mean(2)


class Regression(Gaussian):
    """Is fine-tuned by the L1 error, as OpenVLA-OFT is (arXiv:2502.19645)."""

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        return (self._normal(percept)[0] - target).abs().mean(2)
