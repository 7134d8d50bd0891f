"""The sections of a language model's recipe."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from etude.core.config import Config
from etude.data.prompts import DataConfig
from etude.engines.interface import SamplingConfig
from etude.rewards.scorer import RewardConfig
from etude.run.settings import EvalConfig, Recipe


class ModelConfig(Config):
    added_keys = ("lora", "lora_alpha", "lora_targets", "max_pixels")
    needs = (("lora_alpha", "lora"), ("lora_targets", "lora"))

    name: str = "lm"
    """lm, or a subclass of etude.LanguagePolicy by its registered name or module:Class."""
    model: str | None = None
    """A Hugging Face name, a model folder or a run."""
    freeze: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parts of the model that are not trained, by name, such as [model.embed_tokens]."""
    lora: NonNegativeInt = 0
    """The rank of LoRA adapters, which are then all that is trained; 0 trains the weights."""
    lora_alpha: PositiveFloat | None = None
    """The adapters are scaled by this over the rank; null makes that 1."""
    lora_targets: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Endings of the adapted layers' names; [] is every linear layer of the language blocks."""
    max_pixels: PositiveInt | None = None
    """Larger images are scaled down to this area; null keeps the model's own limit."""


class AnswersConfig(EvalConfig):
    samples: PositiveInt = 1
    """Answers to each held-out prompt. More than 1 adds pass@k and the majority vote."""
    loss: bool = False
    """Measure the loss on the held-out rows' own replies, as fine-tuning does."""
    ablate: Literal["none", "images"] = "none"
    """Shuffle the images among the prompts, to see whether the model uses them."""


class LanguageRecipe(Recipe):
    policy: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    reward: RewardConfig = RewardConfig()
    rollout: SamplingConfig = SamplingConfig()
    eval: AnswersConfig = AnswersConfig()
