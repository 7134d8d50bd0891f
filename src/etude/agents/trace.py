"""The tokens of an episode, exactly as the model read and sampled them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from etude.engines.interface import Completion


@dataclass
class Thread:
    """One sequence of tokens, which later turns may extend. It ends with a sampled token."""

    agent: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    """None at a token that the model was given."""
    left_out: int = 0
    """How many of its first tokens are not to be trained, though they may have been sampled."""

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: next(i for i, x in enumerate(self.logprobs) if x is not None)]


@dataclass
class Turn:
    thread: Thread
    end: int
    """How long the thread was after it."""
    memory: Any = None

    @property
    def tokens(self) -> list[int]:
        return self.thread.tokens[: self.end]

    @property
    def is_last(self) -> bool:
        return self.end == len(self.thread.tokens)


def record(
    threads: list[Thread], agent: int, after: Turn | None, prompt: Sequence[int], reply: Completion
) -> Turn:
    """Extend the thread of the turn that `prompt` continues, if no other has, or begin one."""
    if after is not None and after.is_last:
        thread, after.memory = after.thread, None
    else:
        threads.append(thread := Thread(agent))
    given = prompt[len(thread.tokens) :]
    thread.tokens += [*given, *reply.tokens]
    thread.logprobs += [*[None] * len(given), *reply.logprobs]
    return Turn(thread, len(thread.tokens), reply.memory)


@dataclass(frozen=True)
class Trace:
    """A finished episode."""

    threads: list[Thread]
    """The lead agent's first."""
    ending: str
    """done; turns, tokens, context, time or agents for a budget; or error."""
    turns: int
    version: int
    """That of the weights with which it began."""
    calls: list[bool]
    """For each call of a tool, whether it failed."""
    notes: dict[str, float]

    @property
    def sampled(self) -> list[int]:
        pairs = (pair for t in self.threads for pair in zip(t.tokens, t.logprobs, strict=True))
        return [token for token, logprob in pairs if logprob is not None]
