"""CrossQ (arXiv:1902.05605): SAC without target networks, kept stable by batch renormalisation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from etude.algorithms.sac import SAC, Models, SoftConfig
from etude.core.batch import Batch, concat
from etude.core.interfaces import Model, Outputs
from etude.policies.critics import Critics


@contextmanager
def _with_batch_statistics(module: nn.Module) -> Iterator[None]:
    """Only the network that an update trains has them. The other uses its running ones."""
    module.train()
    try:
        yield
    finally:
        module.eval()


class CrossQ(SAC):
    class Config(SoftConfig):
        name: str = "crossq"
        lr: float = Field(1e-3, ge=0)
        adam_beta1: float = Field(0.5, ge=0, lt=1)
        critic_hidden: list[PositiveInt] = [1024, 1024]  # noqa: RUF012 - pydantic copies it
        actor_delay: PositiveInt = 3

    policy_keys = {"name": "squashed", "batch_norm": True}  # noqa: RUF012
    uses_batch_statistics = True

    def build_critics(self, policy: Any) -> Critics:
        config, spaces = self.config, (policy.observation_space, policy.action_space)
        norm = "layer" if config.critic_layer_norm else "batch"
        return Critics(*spaces, config.critics, config.critic_hidden, norm)

    def targets(self, critics: nn.Module) -> dict[str, Model]:
        return {}

    def values(
        self, models: Models, seen: Any, later: Any, minibatch: Batch
    ) -> tuple[Tensor, Tensor]:
        # In one pass, so that the statistics are those of both kinds of action together.
        with _with_batch_statistics(models["critics"]):
            q, next_q = torch.chunk(models["critics"](*concat([seen, later])), 2, 1)
        return q, next_q.amin(0)

    def propose(self, models: Models, minibatch: Batch) -> Outputs:
        with _with_batch_statistics(models["policy"]):
            return super().propose(models, minibatch)
