"""The sections of a language model's recipe."""

from typing import Literal

from pydantic import PositiveInt

from etude.core.config import Config
from etude.data.prompts import DataConfig
from etude.engines.interface import SamplingConfig
from etude.policies.trainable import LoraConfig
from etude.rewards.scorer import RewardConfig
from etude.run.settings import EvalConfig, Recipe


class _Start(Config):
    name: str = "lm"
    """lm, or a subclass of etude.LanguagePolicy by its registered name or module:Class."""
    model: str | None = None
    """A Hugging Face name, a model folder or a run."""
    freeze: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parts of the model that are not trained, by name, such as [model.embed_tokens]."""


class ModelConfig(LoraConfig, _Start):
    added_keys = ("lora", "lora_alpha", "lora_targets", "max_pixels")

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
