"""What every generation engine takes and gives: tokens, never text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from pydantic import Field

from etude.core.config import Config


class SamplingConfig(Config):
    free = ("batch_size", "pipeline_stages")

    engine: Literal["builtin"] = "builtin"
    """Generates with the weights being trained, in this process."""
    max_new_tokens: int = Field(256, ge=1)
    """Where a completion is cut."""
    temperature: float = Field(1.0, ge=0)
    """Divides the logits, in sampling and in training alike."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this share. Log-probabilities ignore the cut."""
    batch_size: int = Field(64, ge=1)
    """Sequences that decode at once."""
    pipeline_stages: int = Field(1, ge=1)
    """Parts of a batch, of which one is scored while the next is generated."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    key: int
    """Decides the sample, whichever batch the request is in."""


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    """What was sampled, with the stop token if there was one."""
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False
    """Whether it stopped by itself rather than at the limit."""


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], config: SamplingConfig) -> list[Completion]: ...
