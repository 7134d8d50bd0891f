"""Reinforce++ (arXiv:2501.03262): no critic, and advantages that are whitened over the batch."""

from pydantic import Field

from etude.algorithms.advantages import centred, whiten_tokens
from etude.algorithms.losses import Estimator
from etude.algorithms.tokens import Place, TokenAlgorithm, TokenConfig
from etude.core.batch import Batch
from etude.core.interfaces import Context


class ReinforcePlus(TokenAlgorithm):
    class Config(TokenConfig):
        name: str = "reinforce++"
        prompts: int = Field(64, ge=1)
        group_size: int = Field(1, ge=1)
        kl_coef: float = Field(0.001, ge=0)
        kl_estimator: Estimator = "k1"
        kl_in: Place = "reward"

    def estimate(self, batch: Batch, ctx: Context) -> Batch:
        yet_to_pay = batch["penalty"].flip(1).cumsum(1).flip(1)
        returns = batch["reward"][:, None] - yet_to_pay
        return batch | {"advantage": whiten_tokens(returns, batch["weight"], ctx)}


class ReinforcePlusBaseline(ReinforcePlus):
    """Takes each group's mean off first, so that a prompt's difficulty is no advantage."""

    class Config(ReinforcePlus.Config):
        name: str = "reinforce++-baseline"
        prompts: int = Field(8, ge=1)
        group_size: int = Field(8, ge=2)
        kl_estimator: Estimator = "k2"
        kl_in: Place = "loss"

    def estimate(self, batch: Batch, ctx: Context) -> Batch:
        return super().estimate(batch | {"reward": centred(batch, self.config)}, ctx)
