"""On-policy distillation (arXiv:2603.26666): the student samples, and a teacher scores its tokens.

A token's advantage is how much likelier the teacher finds it. That descends KL(student || teacher)
at the student's own states, and needs no reward. It is never whitened.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from etude.algorithms import chunked
from etude.algorithms.losses import corrected, log_ratio
from etude.algorithms.tokens import TokenAlgorithm, TokenConfig
from etude.core.batch import Batch
from etude.core.config import Config
from etude.core.interfaces import Algorithm, Context, GroupConfig, Model, Outputs, Policy


class TeacherSettings(Config):
    name: str = "opd"
    teacher: str | None = None
    """The model to learn from. Its tokens must mean what the student's do."""


def distillation_loss(outputs: Outputs, minibatch: Batch, config: Any) -> Outputs:
    """-A log π, as a ratio, so that it stays right once the student has moved."""
    ratio = log_ratio(outputs["logprob"], minibatch["logprob"], minibatch["weight"]).exp()
    return {"loss": -minibatch["advantage"] * ratio, "teacher_kl": -minibatch["advantage"]}


class Distilling(Algorithm):
    def models(self, policy: Policy) -> dict[str, Model]:
        teacher = self.open_model(self.config.teacher, "algorithm.teacher")
        return super().models(policy) | {"teacher": Model(teacher, "frozen")}


class OPD(Distilling, TokenAlgorithm):
    class Config(TeacherSettings, TokenConfig):
        name: str = "opd"
        prompts: int = Field(64, ge=1)
        group_size: int = Field(1, ge=1)
        loss: str = "distillation"

    def needs_old_logprobs(self) -> bool:
        return True

    def estimate(self, batch: Batch, ctx: Context) -> Batch:
        taught = ctx.score("teacher", batch)["logprob"]
        advantage = log_ratio(taught, batch["logprob"], batch["weight"])
        return batch | {"advantage": advantage - batch["penalty"]}


class ChunkOPD(Distilling):
    """For a policy whose chunks are action tokens. A group is episodes from one initial state."""

    class Config(chunked.LevelSettings, TeacherSettings, GroupConfig):
        name: str = "opd"
        lr: float = Field(1e-4, ge=0)
        minibatch_size: int | None = Field(256, ge=1)
        prompts: int = Field(64, ge=1)
        group_size: int = Field(1, ge=1)
        logprob_level: chunked.Level = "dimension"
        """What has an advantage of its own: a chunk, each action, or each dimension's token."""
        importance_cap: float = Field(2.0, gt=1)
        """With train.max_staleness: a token whose probability has grown by more is dropped."""

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        taught = ctx.score("teacher", batch)["logprob"]
        taught = chunked.at_level(taught, batch["mask"], self.config.logprob_level)
        batch = chunked.leveled(batch | {"advantage": taught}, self.config, ctx)
        return batch | {"advantage": log_ratio(taught, batch["logprob"], batch["weight"])}

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        return chunked.forward(models, minibatch, self.config)

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        return corrected(distillation_loss(outputs, minibatch, self.config), minibatch)
