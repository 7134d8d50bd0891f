"""The adapter for lerobot's flow policies. A family gives its backbone and its velocity."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from etude.core.embodiment import Observation
from etude.core.rng import Rng
from etude.policies import checkpoints
from etude.policies.denoising import Steps, euler, sde_deviation
from etude.policies.embodied.families.lerobot.base import Lerobot, require_no_conventions
from etude.policies.embodied.flow import Flow
from etude.policies.embodied.network import Features, Percept

Denoiser = Callable[[Tensor, Tensor], Tensor]
"""Takes noisy chunks [B, T, D] and their times [B], and returns their velocity [B, T, D]."""


@dataclass(frozen=True, kw_only=True)
class Finished(Percept):
    finish: Callable[[Tensor], Tensor]
    """lerobot's postprocessing."""
    conventions: list[str]


class Expert(Flow):
    """A flow whose chunks go through lerobot's postprocessing, and whose loss is lerobot's."""

    def training_time(self, rng: Rng) -> tuple[Tensor, Tensor | float]:
        """Return times [B, 1], and the weights of their losses."""
        return rng.uniform(1) ** (1 / 1.5) * 0.999 + 0.001, 1.0

    def _source(self, rng: Rng) -> Rng:
        """Return what draws the noise at which the flow starts."""
        return rng

    def sample(self, percept: Any, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        chain, chunk, logprob = super().sample(percept, rng and self._source(rng))
        return chain, percept.finish(chunk), logprob

    def decode(self, percept: Any, noise: Tensor) -> Tensor:
        return percept.finish(super().decode(percept, noise))

    def guided(self, plain: Percept, told: Percept, weight: float) -> Percept:
        return replace(told, velocity=super().guided(plain, told, weight).velocity)

    def _clean(self, percept: Any, target: Tensor, noise: Tensor) -> Tensor:
        """Return where the flow should end, [B, 1, *padded], for the target [B, T, D]."""
        rows, columns = (a - b for a, b in zip(self.padded, target.shape[1:], strict=True))
        return nn.functional.pad(target, (0, columns, 0, rows))[:, None]

    def imitate(self, percept: Any, target: Tensor, rng: Rng) -> Tensor:
        """Padding adds nothing to the loss."""
        require_no_conventions(percept.conventions)
        (t, weight), noise = self.training_time(rng), self._source(rng).normal(1, *self.padded)
        clean = self._clean(percept, percept.finish(target), noise)  # some steps clip it
        velocity = percept.velocity(clean.lerp(noise, t[..., None, None]), t).float()
        error = (velocity - (noise - clean))[:, 0, : target.shape[1], : target.shape[2]]
        return weight * error.square().mean(2)


class UnevenExpert(Expert):
    grid: Tensor
    """[K + 1] the times from noise to 0."""

    def _steps(self, percept: Percept) -> Steps:
        grid = self.grid.to(percept.summary.device).expand(len(percept.summary), -1)
        times, rates = grid[:, :-1], -1 / grid.diff()
        if self.noise is not None:
            return Steps(times, rates, self._deviations(percept), self._scored, self._mean)
        deviations = sde_deviation(times, rates, self.noise_level, 1 - float(self.grid[1]))
        return Steps(times, rates, deviations[..., None, None], self._scored)

    def _mean(self, x: Tensor, velocity: Tensor, t: Tensor, deviation: Tensor) -> Tensor:
        """Return Flow-Noise's, for the steps that begin at `t`."""
        grid = self.grid.to(t.device)
        return euler(x, velocity, -1 / grid.diff()[(grid > t[..., None]).sum(2)])

    def decode(self, percept: Any, noise: Tensor) -> Tensor:
        start = noise[:, None].expand(-1, 1, *self.padded)
        chain, _ = self._steps(percept).sample(percept.velocity, start, None)
        return percept.finish(self._scored(chain[:, -1]))


class LerobotFlow(Lerobot):
    """`_encode` returns `pooled` [B, C] among its features.

    Attributes:
        steps_key: The key of its config.json that counts denoising steps.
        base_steps: If that may be null: the key that names its base model, the key in which that
            counts them, and their number in the published one.
        starts_at_zero: Whether its own time runs from 0 (noise) to 1, against Etude's.
        hides_padding: Whether the dimensions that the robot lacks are always 0 to it.
    """

    steps_key: ClassVar[str]
    base_steps: ClassVar[tuple[str, str, int] | None] = None
    starts_at_zero: ClassVar[bool] = False
    hides_padding: bool = False

    @classmethod
    def _stated(cls, stated: dict[str, Any]) -> dict[str, Any]:
        if not (steps := stated.get(cls.steps_key)) and cls.base_steps:
            base, key, usual = cls.base_steps
            below = checkpoints.read_json(Path(str(stated.get(base)), "config.json"))
            steps = (stated | below).get(key) or usual
        return super()._stated(stated) | {"flow_steps": steps}

    def _exported(self) -> dict[str, Any]:
        return super()._exported() | {self.steps_key: self.config.flow_steps}

    def _attach(self, pooled: int, padded: tuple[int, int], head: type[Expert] = Expert) -> Any:
        """Give it a head for a velocity that works on `padded`."""
        self.width, self.horizon = pooled + self.embodiment.state_size, padded[0]
        shape = self.config.chunk, self.embodiment.action_size
        self.head = head(self.width, shape, padded, self.config)
        return self.head

    @abstractmethod
    def _denoiser(self, features: Features) -> Denoiser:
        """Return its velocity, in its own direction of time."""

    def think(self, features: Features, obs: Observation) -> Finished:
        denoise, size = self._denoiser(features), self.embodiment.action_size

        def step(x: Tensor, t: Tensor) -> Tensor:
            real = torch.arange(x.shape[2], device=x.device) < size if self.hides_padding else 1
            return real * (
                -denoise(x * real, 1 - t) if self.starts_at_zero else denoise(x * real, t)
            )

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            return torch.stack(list(map(step, x.unbind(1), t.unbind(1))), 1)

        state = obs["state"].float()
        summary = torch.cat([features["pooled"], state], 1)
        return Finished(
            summary, velocity, finish=self._finisher(state), conventions=self.conventions
        )


def bucket(t: Tensor, count: int) -> Tensor:
    """Round `t * count` down, though a time on the grid may be a rounding error too small."""
    return (t * count + 1e-3).long()


def shifted(t: Tensor, shift: float) -> Tensor:
    """Move times towards the noise, as Wan does."""
    return shift * t / (1 + (shift - 1) * t)
