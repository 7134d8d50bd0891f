"""RECAP's value model, and the advantages that it gives (arXiv:2511.14759).

Each step costs 1. The last is free after a success, and costs a penalty after a failure. Returns
are divided by the worst that there can be, so that they lie between -1 and 0.
"""

from typing import Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from etude.algorithms.imitation import RatingConfig
from etude.core.batch import Batch
from etude.core.interfaces import Algorithm, Context, Outputs


def two_hot(returns: Tensor, bins: int) -> Tensor:
    """Share each return [B] between its two neighbours among `bins` values from -1 to 0."""
    place = (returns.clamp(-1, 0) + 1) * (bins - 1)
    return (1 - (place[:, None] - torch.arange(bins, device=place.device)).abs()).clamp(min=0)


def advantages(returns: Tensor, values: Tensor, lookahead: int) -> Tensor:
    """Return r_t + ... + r_{t+N-1} + V_{t+N} - V_t for one episode's [T] returns and values."""
    surprise = returns - values
    return surprise - torch.cat([surprise, surprise.new_zeros(lookahead)])[lookahead:]


class Recap(Algorithm):
    class Config(RatingConfig):
        head = "value"

        name: str = "recap"
        failure_penalty: NonNegativeInt | Literal["auto"] = "auto"
        """What a failure costs, in steps. auto is as much as the longest episode."""
        lookahead: int = Field(10, ge=1)
        """The steps over which an advantage is taken."""

    def returns(self, batch: Batch) -> Tensor:
        longest, penalty = self.config.longest, self.config.failure_penalty
        penalty = longest if penalty == "auto" else penalty
        cost = batch["steps_left"] - 1 + penalty * ~batch["won"]
        return (-cost / max(1, longest - 1 + penalty)).where(batch["steps_left"] > 0, 0.0)

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        return batch | {"weight": batch["weight"] * (batch["steps_left"] > 0)}

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        logits, returns = outputs["logits"], self.returns(minibatch)
        loss = -(two_hot(returns, logits.shape[1]) * logits.log_softmax(1)).sum(1)
        return {"loss": loss, "value_error": (outputs["value"] - returns).abs()}

    def advantages(self, outputs: Outputs, episode: Batch) -> Tensor:
        """Return one for each frame of a whole episode."""
        values = outputs["value"].where(episode["steps_left"] > 0, 0.0)
        return advantages(self.returns(episode), values, self.config.lookahead)
