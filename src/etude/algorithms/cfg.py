"""Cloning with the advantage as a condition, for classifier-free guidance (arXiv:2505.23458).

One flow learns all actions without the condition, and the good ones with it. This is the last
stage of RECAP and of STEAM.
"""

from pydantic import Field

from etude.algorithms.imitation import SFT
from etude.core.batch import Batch
from etude.core.interfaces import Context
from etude.core.rng import Rng


class Cfg(SFT):
    class Config(SFT.Config):
        name: str = "cfg"
        condition_dropout: float = Field(0.1, ge=0, lt=1)
        """The chance that a positive frame is learned without the condition."""

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        draws = Rng(batch["key"] ^ 2**62).uniform()  # the key itself seeds the flow's noise
        conditioned = batch["positive"] & (draws >= self.config.condition_dropout)
        ctx.log("conditioned", ctx.sum(conditioned.float()) / ctx.sum(draws.new_ones(len(draws))))
        return super().prepare(batch | {"obs": batch["obs"] | {"positive": conditioned}}, ctx)
