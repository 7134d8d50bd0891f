"""Denoising steps that are normals, on any time grid (Flow-SDE, arXiv:2505.05470, eq. 9).

Time runs from 1 (noise) to 0: x_t = (1 - t) x_0 + t ε, and the velocity is ε - x_0. Points are
[B, K, ...], for K steps. A step's `rate` is 1 over its length, so an even grid has its count.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from etude.core.batch import per_row
from etude.core.rng import Rng
from etude.policies.embodied.gaussian import normal_score

Field = Callable[[Tensor, Tensor], Tensor]
"""From points and their times [B, K] to velocities."""
Rate = Tensor | int


def euler(x: Tensor, velocity: Tensor, rate: Rate) -> Tensor:
    return x - velocity / (per_row(rate, x) if isinstance(rate, Tensor) else rate)


def sde_deviation(t: Tensor, rate: Rate, level: float, first: float) -> Tensor:
    """At t = 1 the formula divides by 0, so the time after the step of length `first` stands in."""
    return level * (t / (1 - t).clamp(min=first)).sqrt() * (1 / rate) ** 0.5


def sde_mean(x: Tensor, velocity: Tensor, t: Tensor, rate: Rate, deviation: Tensor) -> Tensor:
    """Take out as much of the estimated noise as the step puts in."""
    t = per_row(t, x)
    return euler(x, velocity, rate) - deviation.square() / (2 * t) * (x + (1 - t) * velocity)


def _whole(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Steps:
    """Some steps of a grid, for each row."""

    times: Tensor
    """[B, K] where each begins."""
    rates: Rate
    """[B, K], or one for all."""
    deviations: Tensor
    """[B, K, ...], to broadcast against the scored entries."""
    scored: Callable[[Tensor], Tensor] = _whole
    """Gives a view of the entries that are drawn. The others follow the ODE."""
    own_mean: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None
    """From points, velocities, times and deviations, in place of Flow-SDE's."""

    def _each(self) -> Iterator["Steps"]:
        for k in range(self.times.shape[1]):
            rate = self.rates[:, k : k + 1] if isinstance(self.rates, Tensor) else self.rates
            t, deviation = self.times[:, k : k + 1], self.deviations[:, k : k + 1]
            yield replace(self, times=t, rates=rate, deviations=deviation)

    def at(self, index: Tensor) -> "Steps":
        """Return step `index` [B, 1] of each row."""
        rows = torch.arange(len(index), device=index.device)[:, None]
        rate = self.rates[rows, index] if isinstance(self.rates, Tensor) else self.rates
        t, deviation = self.times[rows, index], self.deviations[rows, index]
        return replace(self, times=t, rates=rate, deviations=deviation)

    def mean(self, x: Tensor, velocity: Tensor) -> Tensor:
        """Return the mean of the next point's scored entries."""
        x, velocity = self.scored(x), self.scored(velocity)
        if self.own_mean is not None:
            return self.own_mean(x, velocity, self.times, self.deviations)
        return sde_mean(x, velocity, self.times, self.rates, self.deviations)

    def score(self, following: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-density and the entropy of each scored entry of the next points."""
        return normal_score(self.scored(following), mean, self.deviations.log())

    def sample(self, field: Field, start: Tensor, rng: Rng | None) -> tuple[Tensor, list[Tensor]]:
        """Return the chain [B, K + 1, ...] from `start` [B, 1, ...], and each step's log-density.

        Without `rng` it follows the ODE, and there are none of those.
        """
        chain, logprobs = [start], []
        for step in self._each():
            velocity = field(x := chain[-1], step.times).float()
            chain.append(euler(x, velocity, step.rates))
            if rng is not None:
                mean = step.mean(x, velocity)
                self.scored(chain[-1]).copy_(mean + step.deviations * rng.normal(*mean.shape[1:]))
                logprobs.append(step.score(chain[-1], mean)[0])
        return torch.cat(chain, 1), logprobs
