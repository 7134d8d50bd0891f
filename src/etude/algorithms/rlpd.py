"""RL with prior data (arXiv:2302.02948): SAC on half demonstrations, with a normalised ensemble."""

from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from etude.algorithms.sac import SAC, Models
from etude.core.batch import Batch
from etude.core.rng import Rng


class EnsembleSAC(SAC):
    """A target is the least of a few critics, drawn anew each time. The actor climbs their mean."""

    class Config(SAC.Config):
        critics: PositiveInt = 10
        critic_layer_norm: bool = True
        target_critics: PositiveInt = 2
        """How many of the critics are drawn for each minibatch's target."""

        @model_validator(mode="after")
        def _has_enough_critics(self) -> Self:
            if self.target_critics > self.critics:
                raise ValueError(
                    f"algorithm.target_critics={self.target_critics} can't be drawn from "
                    f"algorithm.critics={self.critics}. Lower it."
                )
            return self

    def values(
        self, models: Models, seen: Any, later: Any, minibatch: Batch
    ) -> tuple[Tensor, Tensor]:
        lots = Rng(minibatch["minibatch_key"][:1]).uniform(self.config.critics)[0]
        drawn = lots.argsort()[: self.config.target_critics]
        return models["critics"](*seen), models["targets"](*later, members=drawn).amin(0)

    def consensus(self, q: Tensor) -> Tensor:
        return q.mean(0)


class RLPD(EnsembleSAC):
    class Config(EnsembleSAC.Config):
        needs_recordings = True

        name: str = "rlpd"
        updates_per_step: float = Field(20.0, gt=0)
        actor_delay: PositiveInt = 20
