"""Twin delayed DDPG (arXiv:1802.09477): two critics, a slower actor, and noise in the target."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor

from etude.algorithms.ddpg import DDPG
from etude.algorithms.off_policy import noise
from etude.core.batch import Batch


class TD3(DDPG):
    class Config(DDPG.Config):
        name: str = "td3"
        critics: PositiveInt = 2
        actor_delay: PositiveInt = 2
        target_noise: float = Field(0.2, ge=0)
        """The deviation of what is added to a target's action, in half-ranges."""
        target_noise_clip: float = Field(0.5, ge=0)
        """The most that is added, in half-ranges."""

    def next_action(self, models: Mapping[str, Any], minibatch: Batch) -> Tensor:
        bounds, most = models["targets"].bounds, self.config.target_noise_clip
        unit = bounds.to_unit(super().next_action(models, minibatch))
        added = (self.config.target_noise * noise(minibatch, 1).normal(bounds.size)).clamp(
            -most, most
        )
        action: Tensor = bounds.from_unit((unit + added).clamp(-1, 1))
        return action
