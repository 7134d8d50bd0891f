"""Diffusion steering (arXiv:2506.15799): SAC whose action is a frozen flow's starting noise."""

from typing import Any, Literal

from pydantic import Field, PositiveInt
from torch import Tensor

from etude.algorithms.sac import SAC, Models
from etude.core.batch import Batch


class DSRL(SAC):
    class Config(SAC.Config):
        name: str = "dsrl"
        rollout_steps: PositiveInt = 256
        cycle_steps: PositiveInt = 16
        updates_per_step: float = Field(0.25, gt=0)
        random_start: Literal[False] = False
        critic_layer_norm: bool = True
        temperature: float = Field(0.01, gt=0)
        target_entropy: float | Literal["auto", "none"] = 0.0
        backup_entropy: bool = False

    steering = "dsrl"

    def actor(self, policy: Any) -> Any:
        return policy.actor

    def values(
        self, models: Models, seen: Any, later: Any, minibatch: Batch
    ) -> tuple[Tensor, Tensor]:
        # Any noise gives an action of the base policy, so there is little to be pessimistic about.
        return models["critics"](*seen), models["targets"](*later).mean(0)

    def consensus(self, q: Tensor) -> Tensor:
        return q.mean(0)
