"""Flow matching (π0, arXiv:2410.24164), with the likelihoods of πRL (arXiv:2510.25889).

To explore, each denoising step is a normal, as `etude.policies.denoising` has it. What is drawn is
the whole chain, whose steps are then scored. If only one step explores, it is that step's two
points and, filling a third, its number.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from etude.core.batch import per_row
from etude.core.rng import Rng
from etude.policies.denoising import Steps, euler, sde_deviation, sde_mean
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.layers import perceptron
from etude.policies.embodied.network import Head, Percept, Velocity


class Flow(Head):
    """Follows the velocity that comes with a percept.

    Args:
        shape: The executed actions and the robot's dimensions. Only these are scored.
        padded: What the velocity works on, which may be longer and wider.
    """

    def __init__(
        self, width: int, shape: tuple[int, int], padded: tuple[int, int], config: ChunkConfig
    ) -> None:
        super().__init__()
        self.shape, self.padded, self.steps = shape, padded, config.flow_steps
        self.noise_level, self.noise_range = config.noise_level, config.noise_range
        self.one_step = config.noisy_steps == "one"
        # The chain's first point counts too, though its density depends on no weight.
        self.averaged_over = self.steps + 1 if config.noisy_steps == "averaged" else 1
        learned = config.flow_noise == "learned"
        self.noise = nn.Linear(width, self.steps * math.prod(shape)) if learned else None

    def _velocity(self, percept: Percept) -> Velocity:
        assert percept.velocity is not None
        return percept.velocity

    def _times(self, like: Tensor) -> Tensor:
        times = 1 - torch.arange(self.steps, device=like.device) / self.steps
        return times.expand(like.shape[0], -1)

    def _deviations(self, percept: Percept) -> Tensor:
        """Return [B, K, H, D]."""
        if self.noise is not None:
            low, high = self.noise_range
            share = self.noise(percept.summary).float().sigmoid()
            return (low + (high - low) * share).unflatten(1, (self.steps, *self.shape))
        t = self._times(percept.summary)
        deviations = sde_deviation(t, self.steps, self.noise_level, 1 / self.steps)
        return deviations[..., None, None].expand(-1, -1, *self.shape)

    def _mean(self, x: Tensor, velocity: Tensor, t: Tensor, deviation: Tensor) -> Tensor:
        """Return the mean of the next point for the scored entries, all [B, K, H, D]."""
        if self.noise is not None:
            return euler(x, velocity, self.steps)
        return sde_mean(x, velocity, t, self.steps, deviation)

    def _scored(self, x: Tensor) -> Tensor:
        return x[..., : self.shape[0], : self.shape[1]]

    def _steps(self, percept: Percept) -> Steps:
        times, deviations = self._times(percept.summary), self._deviations(percept)
        return Steps(times, self.steps, deviations, self._scored, self._mean)

    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        """Without `rng`, follow the ODE from the likeliest noise, which is 0."""
        field, steps = self._velocity(percept), self._steps(percept)
        zeros = percept.summary.new_zeros(steps.times.shape[0], 1, *self.padded)
        start = zeros if rng is None else rng.normal(1, *self.padded)
        noisy = self.noise is not None or self.noise_level > 0
        if self.one_step and noisy and rng is not None:
            return self._sample_one(field, steps, start, rng)
        chain, logprobs = steps.sample(field, start, rng if noisy else None)
        logprob = torch.zeros_like(self._scored(zeros))
        for step in logprobs:
            logprob += step
        return chain, self._scored(chain[:, -1]), logprob[:, 0] / self.averaged_over

    def _sample_one(
        self, field: Velocity, steps: Steps, start: Tensor, rng: Rng
    ) -> tuple[Tensor, Tensor, Tensor]:
        """πRL's mixed sampling. A step without deviation is the ODE's."""
        index = (rng.uniform(1) * self.steps).long().clamp(max=self.steps - 1)
        chosen = per_row(index == torch.arange(self.steps, device=index.device), steps.deviations)
        mixed = replace(steps, deviations=steps.deviations * chosen)
        chain, logprobs = mixed.sample(field, start, rng)
        rows = torch.arange(len(index), device=index.device)[:, None]
        number = per_row(index, start).expand_as(start).to(chain.dtype)
        drawn = torch.cat([chain[rows, index], chain[rows, index + 1], number], 1)
        return drawn, self._scored(chain[:, -1]), torch.cat(logprobs, 1)[rows, index][:, 0]

    def decode(self, percept: Percept, noise: Tensor) -> Tensor:
        """Return the chunk to which the ODE takes `noise`: [B, T, D], or [B, 1, D] for all."""
        field, x = self._velocity(percept), noise[:, None].expand(-1, 1, *self.padded)
        for t in self._times(noise).split(1, 1):
            x = euler(x, field(x, t).float(), self.steps)
        return self._scored(x)[:, 0]

    def guided(self, plain: Percept, told: Percept, weight: float) -> Percept:
        """Go `weight` of the way from one velocity to the other, or beyond it."""
        without, given = self._velocity(plain), self._velocity(told)
        return Percept(told.summary, lambda x, t: without(x, t).lerp(given(x, t), weight))

    def score(self, percept: Percept, drawn: Tensor) -> tuple[Tensor, Tensor]:
        steps = self._steps(percept)
        if self.one_step:
            drawn, steps = drawn[:, :2], steps.at(drawn[:, 2:, 0, 0].long())
        x = drawn[:, :-1]
        velocity = self._velocity(percept)(x, steps.times).float()
        logprob, entropy = steps.score(drawn[:, 1:], steps.mean(x, velocity))
        return logprob.sum(1) / self.averaged_over, entropy.sum(1) / self.averaged_over

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        target = nn.functional.pad(target, (0, self.padded[1] - target.shape[2]))[:, None]
        t = rng.uniform(1) ** (1 / 1.5) * 0.999 + 0.001  # π0's Beta(1.5, 1)
        noise = rng.normal(1, *self.padded)
        velocity = self._velocity(percept)(target.lerp(noise, t[..., None, None]), t)
        return (velocity.float() - (noise - target)).square().mean(3)[:, 0]


class MlpFlow(Flow):
    """A flow head with a velocity of its own, for any backbone."""

    def __init__(self, width: int, shape: tuple[int, int], config: ChunkConfig) -> None:
        super().__init__(width, shape, shape, config)
        size = math.prod(shape)
        self.seen, self.noisy = nn.Linear(width, width), nn.Linear(size + 3, width)
        self.clean = nn.Sequential(nn.SiLU(), perceptron([width, width, 2 * size]))

    def _velocity(self, percept: Percept) -> Velocity:
        if percept.velocity is not None:
            return percept.velocity
        seen = self.seen(percept.summary)[:, None]

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            clock = torch.stack([t, (math.pi * t).sin(), (math.pi * t).cos()], 2)
            hidden = seen + self.noisy(torch.cat([x.flatten(2), clock], 2))
            gain, rest = self.clean(hidden).float().unflatten(2, (2, *self.shape)).unbind(2)
            # Where one action is right, the velocity is (x - x_0) / t: a multiple of x and a rest.
            return (1 + gain) * x + rest

        return velocity
