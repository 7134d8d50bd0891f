"""The keys that every embodied policy has."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from etude.core.config import Config
from etude.policies.trainable import LoraConfig


class _Start(Config):
    name: str = "vla"
    """vla (a backbone and a head), or a published family such as pi0 or smolvla."""
    model: str | None = None
    """A run or model to start from, with its keys and normalisation. Or a published one."""
    chunk: PositiveInt = 4
    """Actions that are executed for each observation."""
    normalize: Literal["auto", "mean_std", "quantile", "min_max"] = "auto"
    """Which statistics of the data scale states and actions. auto follows the network."""
    relative_actions: NonNegativeInt = 0
    """The network predicts this many first dimensions as changes from those of the state."""
    value_head: bool | Literal["auto"] = "auto"
    """Add a critic on the network's features. auto does for PPO."""
    value_gradient: bool = False
    """Let the critic's loss train those features too."""
    freeze: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parts of the network that are not trained, by name, such as [backbone]."""
    cache_features: bool = True
    """Keep what a frozen backbone makes of an observation, instead of running it every epoch."""


class ChunkConfig(LoraConfig, _Start):
    free = ("cache_features",)
    added_keys: ClassVar[tuple[str, ...]] = (
        *("guidance", "noisy_steps", "top_k", "relative_actions", "value_gradient", "lora_from"),
    )
    needs: ClassVar[tuple[tuple[str, ...], ...]] = (("noise_range", "flow_noise", "learned"),)
    of_one_run: ClassVar[tuple[str, ...]] = (
        *("model", "freeze", "lora", "lora_alpha", "lora_targets", "value_head", "cache_features"),
        *("lora_from", "value_gradient"),
    )
    """The keys that a run does not take over from the model that it starts from."""

    lora_from: str | None = None
    """A folder of peft's, whose adapters these start as. It must have the rank policy.lora."""
    top_k: PositiveInt | None = None
    """A head of tokens draws and scores among this many likeliest ones; null among all."""
    flow_steps: PositiveInt = 4
    """Denoising steps of a flow head."""
    flow_noise: Literal["sde", "learned"] = "sde"
    """How a flow head explores: Flow-SDE, or Flow-Noise with its learned deviation."""
    noisy_steps: Literal["all", "averaged", "one"] = "all"
    """Whether each denoising step explores and is scored, or one at random, which costs less.
    averaged is all, with the mean over the chain's points for the sum: a ratio strays less."""
    noise_level: float = Field(0.5, ge=0)
    """Flow-SDE's η."""
    noise_range: tuple[PositiveFloat, PositiveFloat] = (0.08, 0.16)
    """The least and the most deviation of a step of Flow-Noise."""
    guidance: float | None = Field(None, ge=0)
    """For a flow that `cfg` trained: 0 acts like all of its data, and 1 like the positive part."""
