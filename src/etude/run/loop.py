"""The training loop. There is only this one."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from etude.core import seeds
from etude.core.interfaces import Algorithm, AlgorithmConfig, Backend, Source
from etude.core.rng import seed_globals

Metrics = dict[str, Any]


@dataclass
class Position:
    """How far a run has come."""

    iteration: int = 0
    steps: int = 0
    elapsed_s: float = 0.0


@dataclass(frozen=True)
class Budget:
    steps: int | None
    iterations: int | None

    def spent(self, position: Position) -> float:
        """Return the share of the budget that is used. Only a server may have none."""
        if self.iterations:
            return position.iteration / self.iterations
        return position.steps / self.steps if self.steps else 0.0


def learning_rate(config: AlgorithmConfig, progress: float, iteration: int) -> float:
    decay = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    share = decay[config.lr_schedule] + config.lr_floor * (1 - decay[config.lr_schedule])
    return config.lr * share * min(1.0, (iteration + 1) / (config.warmup + 1))


def train_loop(
    source: Source,
    algorithm: Algorithm,
    backend: Backend,
    *,
    budget: Budget,
    position: Position,
    seed: int,
    device: torch.device,
) -> Iterator[Metrics]:
    """Collect and learn until the budget is spent, and yield the metrics of each iteration.

    While the source has nothing, it yields no metrics, so that the caller can save or stop.
    """
    origin = time.monotonic() - position.elapsed_s
    while (progress := budget.spent(position)) < 1:
        if not source.poll(backend.version):
            yield {}
            continue
        # Code that draws from a global generator repeats too, whatever ran between iterations.
        seed_globals(seeds.key(seed, "iteration", position.iteration), device)
        lr = learning_rate(algorithm.config, progress, position.iteration)
        for _ in range(algorithm.cycles):
            if batch := source.collect(backend.version):
                backend.learn(batch, progress=progress, lr=lr)
            del batch  # or it would lie in memory beside the next

        position.iteration += 1
        position.steps = source.steps
        position.elapsed_s = time.monotonic() - origin
        yield vars(position) | source.metrics() | backend.metrics() | {"lr": lr}
