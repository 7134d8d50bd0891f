"""Cloning, by whichever loss the policy's head has. The three differ in where labels come from."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt, field_validator
from torch import Tensor

from etude.core.batch import Batch
from etude.core.interfaces import Algorithm, Context, ImitationConfig, LabellingConfig, Outputs


class SFT(Algorithm):
    """Supervised fine-tuning on recorded episodes."""

    class Config(ImitationConfig):
        name: str = "sft"
        epochs: int = 1
        """Stays 1. train.epochs sets the passes over the data."""

        @field_validator("epochs")
        @classmethod
        def _is_one(cls, epochs: int) -> int:
            if epochs != 1:
                raise ValueError(
                    "that would repeat each batch on the spot. For passes over the data set, "
                    f"write train.epochs={epochs}."
                )
            return epochs

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        weight = batch["weight"][:, None] * batch["mask"]
        return batch | {"weight": weight, "skip": ~weight.any(1)}

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        obs, actions, keys = minibatch["obs"], minibatch["action"], minibatch["key"]
        return {"imitation": models["policy"].imitate(obs, actions, keys)}

    def loss(self, outputs: Outputs, minibatch: Batch) -> Tensor:
        return outputs["imitation"]


class RatingConfig(SFT.Config):
    """The settings of a model that learns how good recorded frames are."""

    head: ClassVar[str]
    longest: PositiveInt | Literal["auto"] = "auto"
    """The steps of the longest episode. auto reads them off the data."""


class TokenSFT(Algorithm):
    """Fine-tuning of a language model. Each of the assistant's tokens weighs the same."""

    class Config(SFT.Config):
        lr: float = Field(2e-5, ge=0)
        minibatch_size: int = Field(16, ge=1)
        examples: PositiveInt | Literal["auto"] = "auto"
        """Examples per iteration, over which the rate stays the same. auto: one minibatch."""

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        return {"loss": -outputs["logprob"], "entropy": outputs["entropy"]}


class DAgger(SFT):
    """The environment's expert labels every state that is visited (arXiv:1011.0686)."""

    class Config(LabellingConfig):
        name: str = "dagger"
        expert_share: float = Field(0.5, ge=0, le=1)
        """The chance that the expert acts for a chunk, in the first iteration."""
        expert_decay: float = Field(1.0, ge=0, le=1)
        """What each iteration multiplies that chance by. Lower it only for chunks of 1."""


class HGDAgger(SFT):
    """A teleoperator takes over at will, and only those steps are labels (arXiv:1810.02890)."""

    class Config(LabellingConfig):
        name: str = "hg-dagger"
