"""What every generation engine takes and gives: tokens, never text."""

import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, field_validator, model_validator

from etude.core.config import Config


def _from_anywhere(path: str | None) -> str | None:
    """A cluster's workers run elsewhere. Links stay, as a venv's Python is one."""
    return path and os.path.abspath(os.path.expanduser(path))


def _unless_on_path(program: str | None) -> str | None:
    return _from_anywhere(program) if program and os.sep in program else program


Program = Annotated[str | None, AfterValidator(_unless_on_path)]


class ServerConfig(Config):
    free = "all"

    python: Program = None
    """The Python that has vLLM or SGLang installed; null is this one."""
    args: str = ""
    """More of the server's own arguments, as in a shell. They override Etude's."""
    devices: list[NonNegativeInt] = []  # noqa: RUF012 - pydantic copies it
    """The accelerators that it splits the model over; empty is the policy's own."""
    memory: float = Field(0.4, gt=0, le=1)
    """The share of each accelerator's memory that it takes."""
    sleep: bool = False
    """Have it give that memory back while the policy learns."""
    merge_lora: bool = False
    """Send merged weights instead of the adapter, for layers that it can't adapt."""
    folder: Annotated[str | None, AfterValidator(_from_anywhere)] = None
    """Where weights are handed over and the log is kept; null is the temporary folder."""
    start_timeout: float = Field(900.0, gt=0)
    """Seconds that it may take to start, or the one at rollout.url to come back."""
    timeout: float = Field(3600.0, gt=0)
    """Seconds without an answer to a request, after which it counts as dead."""
    max_restarts: NonNegativeInt = 3
    """How often it may be lost during one batch or evaluation."""

    @field_validator("args")
    @classmethod
    def _splits(cls, args: str) -> str:
        try:
            shlex.split(args)
        except ValueError:
            raise ValueError("close its quotes, as in a shell.") from None
        return args


class SamplingConfig(Config):
    free = ("batch_size", "pipeline_stages", "url")
    added_keys = ("stop",)

    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    """builtin generates with the weights being trained, in this process. The others are servers."""
    url: str | None = None
    """A running server to use, such as http://localhost:8000; null starts one."""
    max_new_tokens: int = Field(256, ge=1)
    """Where a completion is cut."""
    stop: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Texts that end a completion, besides the model's end tokens. They are trained, not scored."""
    temperature: float = Field(1.0, ge=0)
    """Divides the logits, in sampling and in training alike."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this share. Log-probabilities ignore the cut."""
    batch_size: int = Field(64, ge=1)
    """Sequences that decode at once."""
    pipeline_stages: int = Field(1, ge=1)
    """Parts of a batch, of which one is scored while the next is generated."""
    server: ServerConfig = ServerConfig()

    @field_validator("stop")
    @classmethod
    def _is_text(cls, stop: list[str]) -> list[str]:
        if not all(stop):
            raise ValueError('one is empty. Write white space in quotes, as in ["\\n"].')
        return stop

    @field_validator("url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        found = re.fullmatch(r"(http://(?:[\w.-]+|\[[\da-fA-F:]+\])(?::(\d+))?)(?:/v1)?/?", url)
        if not found or int(found[2] or 0) > 65535:
            raise ValueError("write it as http://HOST:PORT, such as http://localhost:8000.")
        return found[1]

    @model_validator(mode="after")
    def _url_has_a_server(self) -> Self:
        if self.url and self.engine == "builtin":
            raise ValueError("rollout.url needs rollout.engine=vllm or rollout.engine=sglang.")
        return self


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    """As the model reads it, with each image's placeholder repeated for all of its patches."""
    key: int
    """Decides the sample, whichever batch the request is in."""
    images: tuple[bytes, ...] = ()
    """Image files, in the order of their placeholders."""
    ends: Callable[[list[int]], bool] | None = None
    """Says whether a completion stops at these tokens, short of a stop token."""
    remember: bool = False
    """Asks for the completion's `memory`, as another request may continue it."""
    memory: Any = None
    """That of a completion which this prompt continues, with or without its last token."""
    stop: tuple[str, ...] = ()
    """Texts at which `ends` holds, for a server, which can't call that."""


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    """What was sampled, with the stop token if there was one."""
    logprobs: list[float] = field(default_factory=list)
    """After temperature, and before the cut of top_p."""
    finished: bool = False
    """Whether it stopped by itself rather than at the limit."""
    aborted: bool = False
    memory: Any = field(default=None, compare=False, repr=False)
    """What spares the engine reading it all again. A server keeps that itself."""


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

    def advance(self) -> bool:
        """Do a little of the work that is left to waiting threads. Say whether there was any."""
        return False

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
