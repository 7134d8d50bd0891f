"""What every generation engine takes and gives: tokens, never text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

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
    """As the model reads it, with each image's placeholder repeated for all of its patches."""
    key: int
    """Decides the sample, whichever batch the request is in."""
    images: tuple[bytes, ...] = ()
    """Image files, in the order of their placeholders."""


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    """What was sampled, with the stop token if there was one."""
    logprobs: list[float] = field(default_factory=list)
    """After temperature, and before the cut of top_p."""
    finished: bool = False
    """Whether it stopped by itself rather than at the limit."""
    aborted: bool = False


Pending = Future[Completion]


class Engine(ABC):
    """Any thread may submit and abort, also while others wait."""

    @abstractmethod
    def submit(self, requests: Sequence[Request], config: SamplingConfig) -> list[Pending]:
        """Queue requests, and return at once. Wait for them with `completed`."""

    @abstractmethod
    def abort(self, pending: Iterable[Pending]) -> None:
        """End requests early. Each then completes as `aborted`, with whatever it has."""

    def completed(self, pending: Iterable[Pending]) -> Iterator[Pending]:
        """Yield each request as it ends. An engine may do its work on the thread that waits."""
        return as_completed(pending)

    def generate(self, requests: Sequence[Request], config: SamplingConfig) -> list[Completion]:
        pending = self.submit(requests, config)
        try:
            for each in self.completed(pending):
                each.result()
        finally:
            self.abort(pending)
        return [each.result() for each in pending]

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Generate inside this block, with the weights that the policy has as it begins."""
        yield

    def close(self) -> None:  # noqa: B027 - not every engine holds anything
        """Stop what it started."""
