"""Flow-GRPO (arXiv:2505.05470): GRPO on the steps of a sampler that is made stochastic."""

from pydantic import Field

from etude.algorithms.generation import GenerationAlgorithm, GenerationConfig, mean_square
from etude.algorithms.losses import clipped_policy_loss, corrected, decoupled
from etude.core.batch import Batch
from etude.core.interfaces import Context, Outputs


class FlowGRPO(GenerationAlgorithm):
    class Config(GenerationConfig):
        learns_from = "chains"

        name: str = "flow-grpo"
        clip: float = Field(1e-4, gt=0)
        """How far the ratio may leave 1 and still gain. It is a geometric mean over all entries."""
        importance_cap: float = Field(2.0, gt=1)
        """With train.max_staleness: a step whose probability has grown by more is dropped."""

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        batch = super().prepare(batch, ctx)
        if "staleness" in batch and ctx.sum(batch["staleness"]):
            present = ctx.score("policy", batch)["logprob"]
            batch = decoupled(batch, present, self.config.importance_cap, ctx)
        return batch

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        terms = corrected(clipped_policy_loss(outputs, minibatch, self.config), minibatch)
        if not self.config.kl_coef:
            return terms
        # Between two normals of one deviation, for each entry.
        distance = mean_square(outputs["mean"] - outputs["reference_mean"])
        kl = distance / (2 * minibatch["obs"]["deviation"].square())
        return terms | {"loss": terms["loss"] + self.config.kl_coef * kl, "kl": kl}
