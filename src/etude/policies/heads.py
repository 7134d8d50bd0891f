"""Action distributions. Each reads [B, size] network outputs and scores whole actions."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from etude.core.rng import Rng

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class Gaussian(nn.Module):
    """Independent normals with a learned width, measured in half-ranges where bounds are usable.

    A sample may leave the bounds. It is scored as drawn, and clipped only for the environment.
    """

    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box, log_std: float) -> None:
        super().__init__()
        self.shape, self.size = space.shape, math.prod(space.shape)
        low, high = (bound.astype(np.float64).reshape(-1) for bound in (space.low, space.high))
        # Huge bounds are a way to say "unbounded".
        usable = (np.abs(low) < 1e6) & (np.abs(high) < 1e6) & (low < high)
        low, high = np.where(usable, low, -1), np.where(usable, high, 1)
        self.register_buffer("centre", torch.tensor((high + low) / 2).float(), persistent=False)
        self.register_buffer("radius", torch.tensor((high - low) / 2).float(), persistent=False)
        self.log_std = nn.Parameter(torch.full((self.size,), float(log_std)))

    def sample(self, mean: Tensor, rng: Rng | None) -> Tensor:
        unit = mean if rng is None else mean + self.log_std.exp() * rng.normal(self.size)
        return (self.centre + self.radius * unit).reshape(-1, *self.shape)

    def score(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability and the entropy."""
        unit = (action.reshape(-1, self.size) - self.centre) / self.radius
        distance = (unit - mean) * (-self.log_std).exp()
        log_width = (self.log_std + self.radius.log() + _HALF_LOG_TAU).sum()
        logprob = -0.5 * distance.square().sum(1) - log_width
        return logprob, (log_width + 0.5 * self.size).expand_as(logprob)


class Categorical(nn.Module):
    """One independent choice for each entry of a Discrete or MultiDiscrete action."""

    def __init__(self, choices: Any) -> None:
        super().__init__()
        self.shape, self.sizes = np.shape(choices), np.reshape(choices, -1).tolist()
        self.size = sum(self.sizes)

    def sample(self, logits: Tensor, rng: Rng | None) -> Tensor:
        parts = logits.split(self.sizes, 1)
        picks = [part.argmax(1) if rng is None else rng.categorical(part) for part in parts]
        return torch.stack(picks, 1).reshape(-1, *self.shape)

    def score(self, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, entropies = [], []
        picks = action.reshape(-1, len(self.sizes)).split(1, 1)
        for part, pick in zip(logits.split(self.sizes, 1), picks, strict=True):
            log_p = part.log_softmax(1)
            # Unlike a gather, a comparison has a backward pass that fuses when compiled.
            chosen = torch.arange(part.shape[1], device=part.device) == pick
            logprobs.append(torch.where(chosen, log_p, 0.0).sum(1))
            entropies.append(-(log_p.exp() * log_p).sum(1))
        return sum(logprobs[1:], logprobs[0]), sum(entropies[1:], entropies[0])


class Bernoulli(nn.Module):
    """One independent switch for each entry of a MultiBinary action."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.size = shape, math.prod(shape)

    def sample(self, logits: Tensor, rng: Rng | None) -> Tensor:
        on = logits > 0 if rng is None else rng.uniform(self.size) < logits.sigmoid()
        return on.long().reshape(-1, *self.shape)

    def score(self, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_off = -functional.softplus(logits)
        logprob = log_off + logits * action.reshape(-1, self.size)
        return logprob.sum(1), -(log_off + logits * logits.sigmoid()).sum(1)


def make_head(space: Any, log_std: float = 0.0) -> Gaussian | Categorical | Bernoulli:
    if isinstance(space, spaces.Box):
        return Gaussian(space, log_std)
    if isinstance(space, spaces.MultiBinary):
        return Bernoulli(space.shape)
    return Categorical(space.n if isinstance(space, spaces.Discrete) else space.nvec)
