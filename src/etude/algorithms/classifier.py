"""Trains a success classifier on recorded frames, to serve as a reward."""

from pydantic import Field
from torch.nn.functional import binary_cross_entropy_with_logits

from etude.algorithms.imitation import SFT
from etude.core.batch import Batch
from etude.core.interfaces import Algorithm, Context, Outputs


class Classifier(Algorithm):
    class Config(SFT.Config):
        name: str = "classifier"
        lr: float = Field(1e-3, ge=0)
        success_share: float = Field(0.25, gt=0, lt=1)
        """The share of a batch's weight that its successful frames get, however few they are."""

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        success, wanted = batch["success"], self.config.success_share
        found = ctx.sum(success.float()) / ctx.sum(success.new_ones(len(success)).float())
        return batch | {"weight": (wanted / found).where(success, (1 - wanted) / (1 - found))}

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        logit, success = outputs["logit"], minibatch["success"]
        loss = binary_cross_entropy_with_logits(logit, success.float(), reduction="none")
        return {"loss": loss, "accuracy": ((logit > 0) == success).float()}
