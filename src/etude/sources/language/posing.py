"""Turns problems into tokens, and deals them out in a new order each epoch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from etude.core import seeds
from etude.core.console import warn
from etude.core.errors import InputError
from etude.data.prompts import DataConfig, Problem, Prompt, as_text, for_model, is_templated
from etude.policies.conversation import earlier_replies, reply_tokens
from etude.policies.language import LanguagePolicy, Messages
from etude.policies.tool_calls import spelt_out, written_call

_MEASURED, _MEASURED_WITH_IMAGES = 20_000, 2_000  # more would hold up the start
_TRIES = 1000


@dataclass(frozen=True)
class Posed:
    """A problem with the tokens of its prompt, or of its whole conversation."""

    problem: Problem
    tokens: list[int]
    taught: Sequence[bool] = ()
    """In a conversation, which tokens are the assistant's."""


@dataclass(frozen=True)
class Poser:
    policy: LanguagePolicy
    data: DataConfig

    def _is_chat(self, problem: Problem) -> bool:
        """Say whether the problem goes through the model's chat template."""
        data = self.data
        if not data.chat or self.policy.tokenizer.chat_template is None:
            return False
        templated = data.layouts and is_templated(problem.row.get("prompt"))
        if templated and (data.system_prompt or data.template):
            raise InputError(
                "the prompt has a chat template's turns in it already, so data.system_prompt and "
                "data.template would land outside them. Unset those, or take the turns out."
            )
        return not templated

    @functools.cached_property
    def _omits_tools(self) -> bool:
        return written_call(self.policy.render) == "never"

    def _spells_tools_out(self, problem: Problem) -> bool:
        """Say whether a row's tools go into its text, as they do for an agent."""
        return bool(self._tools(problem)) and not problem.images and self._omits_tools

    def _tools(self, problem: Problem) -> Any:
        tools = problem.row.get("tools") if self.data.layouts else None
        offered = isinstance(tools, list) and tools and all(isinstance(t, dict) for t in tools)
        return tools if offered else None

    def _messages(self, problem: Problem) -> Messages:
        messages: Any = for_model(problem.prompt, self.data.system_prompt, chat=True)
        if tools := self._tools(problem):
            messages = [messages[0] | {"tools": tools}, *messages[1:]]
        return spelt_out(messages) if self._spells_tools_out(problem) else messages

    def text(self, problem: Problem) -> str:
        spoken = self._spoken(problem)
        return spoken if isinstance(spoken, str) else self.policy.render(spoken)

    def _spoken(self, problem: Problem) -> Prompt:
        messages = self._messages(problem)
        return messages if self._is_chat(problem) else as_text(messages)

    def _tokens(self, problem: Problem) -> list[int]:
        if problem.images and not self.policy.sight:
            raise InputError(
                "it has an image, and the model reads only text. Use a vision-language model, "
                "such as Qwen/Qwen2.5-VL-3B-Instruct."
            )
        if not (tokens := self.policy.encode(self._spoken(problem))):
            raise InputError("the prompt has no tokens. Give it some text.")
        return tokens

    def prompt(self, problem: Problem) -> Posed:
        tokens, sight = self._tokens(problem), self.policy.sight
        return Posed(problem, sight.expand(tokens, problem.images) if sight else tokens)

    def conversation(self, problem: Problem) -> Posed:
        """Return the prompt as it is posed in sampling, followed by the row's reply."""
        assert problem.reply is not None
        policy, tokens, messages = self.policy, self._tokens(problem), self._messages(problem)
        render = policy.render if self._is_chat(problem) else as_text
        taught = earlier_replies(policy, messages, render, len(tokens))
        if policy.sight:
            repeats = policy.sight.repeats(tokens, problem.images)
            tokens, taught = (np.repeat(x, repeats).tolist() for x in (tokens, taught))
        said = spelt_out([problem.reply])[0] if self._spells_tools_out(problem) else problem.reply
        reply = reply_tokens(policy, self._spoken(problem), said)
        return Posed(problem, tokens + reply, [False, *taught[1:], *[True] * len(reply)])


@functools.lru_cache(maxsize=16)
def _order(key: int, size: int) -> np.ndarray:
    return np.argsort(seeds.keys(key, np.arange(size)))


class Deck(Sequence[Posed]):
    """The problems of one split that fit the limit. The others are dropped and counted, never cut.

    A large training split is not measured beforehand. Its long problems go as they are drawn.

    Attributes:
        longest: How many tokens a problem can have.
        dropped: How many were dropped in drawing.
    """

    def __init__(
        self, problems: Sequence[Problem], pose: Callable[[Problem], Posed], limit: int, split: str
    ) -> None:
        self.problems, self.pose, self.limit, self.split = problems, pose, limit, split
        self._fitting: Sequence[int] = range(len(problems))
        self.longest, self.dropped = limit, 0
        most = _MEASURED_WITH_IMAGES if problems and problems[0].images else _MEASURED
        self.measured = split != "train" or len(problems) <= most
        lengths = [len(posed.tokens) for posed in itertools.islice(self, self._measures())]
        self.longest = min(limit, max(lengths, default=0))
        if self.measured and (long := [i for i, length in enumerate(lengths) if length > limit]):
            message = self._dropping(f"{len(long)} of {len(problems)}", self[long[0]])
            if len(long) == len(problems):
                raise InputError(message)
            warn(message)
            self._fitting = [i for i, length in enumerate(lengths) if length <= limit]

    def _measures(self) -> int:
        return len(self.problems) if self.measured else 100

    def _dropping(self, count: str, example: Posed) -> str:
        what = "examples" if example.taught else "prompts"
        return (
            f"{count} {self.split} {what} are over {self.limit} tokens and are dropped; "
            f"{example.problem.where} has {len(example.tokens)}. The limit comes from "
            "data.max_prompt_tokens, or from the model's length"
            + ("." if example.taught else " less rollout.max_new_tokens.")
        )

    def __len__(self) -> int:
        return len(self._fitting)

    def __getitem__(self, index: int) -> Posed:  # type: ignore[override]
        problem = self.problems[self._fitting[index]]
        try:
            return self.pose(problem)
        except InputError as error:
            raise InputError(f"{problem.where}: {error}") from None

    def draw(self, seed: int, number: int, refill: int = 0) -> Posed:
        """Return the `number`-th problem of a run. Each `refill` has an order of its own."""
        epoch, place = divmod(number, len(self))
        key = seeds.key(seed, "prompts", epoch, *([refill] if refill else []))
        index = int(_order(key, len(self))[place])
        for attempt in range(_TRIES):
            if len((posed := self[index]).tokens) <= self.limit:
                return posed
            if not self.dropped:
                warn(self._dropping("Some", posed) + " The metric `dropped` counts them.")
            self.dropped += 1
            index = seeds.key(key, place, attempt) % len(self)
        raise InputError(self._dropping("Nearly all", posed))


def with_images_of(posed: Posed, other: Posed, pose: Callable[[Problem], Posed]) -> Posed:
    """Return a problem that shows another's images, as many as it had."""
    images = itertools.cycle(other.problem.images or posed.problem.images)
    shown = tuple(itertools.islice(images, len(posed.problem.images)))
    return pose(replace(posed.problem, images=shown))
