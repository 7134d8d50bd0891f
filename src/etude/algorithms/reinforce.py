"""REINFORCE (Williams, 1992): each action is pushed in proportion to the return that followed."""

import torch
from pydantic import Field

from etude.algorithms.advantages import discounted_sum, whiten, with_values
from etude.core.batch import Batch
from etude.core.interfaces import Algorithm, Context, Outputs, RolloutConfig


class Reinforce(Algorithm):
    class Config(RolloutConfig):
        name: str = "reinforce"
        lr: float = Field(5e-3, ge=0)
        max_grad_norm: float | None = Field(None, gt=0)
        baseline: bool = True
        """Subtract the critic's value. Either way, it values what follows a time limit."""
        normalize_advantage: bool = True
        """Whiten the weights of the actions within each minibatch."""
        entropy_coef: float = Field(0.0, ge=0)
        """Weight of the entropy bonus."""

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        batch, gamma = with_values(batch, ctx), self.config.gamma
        # The critic learns in units of the returns' running mean and deviation.
        moments = ctx.models["policy"].returns
        value, following = (
            batch[k] / moments.scale + moments.mean for k in ("value", "next_value")
        )
        rest = torch.where(batch["last"] & ~batch["terminated"], following, 0.0)
        returns = discounted_sum(batch["reward"] + gamma * rest, ~batch["last"] * gamma)
        moments.update(returns, batch["weight"], ctx)
        advantage = returns - value if self.config.baseline else returns
        return batch | {"return": returns, "target": moments(returns), "advantage": advantage}

    def prepare_step(self, minibatch: Batch, ctx: Context) -> Batch:
        if self.config.normalize_advantage:
            minibatch["advantage"] = whiten(minibatch["advantage"], minibatch["weight"], ctx)
        return minibatch

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        entropy = outputs["entropy"] if "entropy" in outputs else -outputs["logprob"]
        value_loss = (outputs["value"] - minibatch["target"]).square()
        gain = minibatch["advantage"] * outputs["logprob"] + self.config.entropy_coef * entropy
        return {"loss": value_loss - gain, "value_loss": value_loss, "entropy": entropy}
