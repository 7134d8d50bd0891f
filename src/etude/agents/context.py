"""Turns what an agent says into tokens, and finds the earlier turn that it continues.

A continued turn keeps its tokens, so only the text after it is tokenised.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from etude.agents.trace import Turn
from etude.core.errors import InputError
from etude.data.problems.messages import with_parsed_calls
from etude.policies.conversation import following
from etude.policies.language import LanguagePolicy, Messages
from etude.policies.tool_calls import Message, spelt_out, written_call
from etude.rewards.grader import text_of


class BadMessages(ValueError):
    """What an agent sent is no conversation."""


class Wording:
    """How one model reads conversations."""

    def __init__(self, policy: LanguagePolicy) -> None:
        self.policy = policy

    @functools.cached_property
    def _is_native(self) -> bool:
        return written_call(self.policy.render) == "tagged"

    def render(self, messages: Messages) -> str:
        if self.policy.tokenizer.chat_template is None:
            raise InputError(
                "This agent chats, and policy.model has no chat template. Use an instruction-tuned "
                "model, or an agent that completes text, such as search-r1."
            )
        messages = list(map(_parsed, messages)) if self._is_native else spelt_out(messages)
        try:
            return self.policy.render(messages)
        except InputError as error:  # it is about this one conversation
            raise BadMessages(str(error)) from None

    def call_opening(self, name: str) -> str:
        """Return how a call of this tool begins, or of any if the name is empty."""
        gap = "\n" if self._is_native else ""
        return "<tool_call>" + (name and f'{gap}{{"name": {json.dumps(name)}, "arguments":')

    @functools.cached_property
    def _special(self) -> list[str]:
        added = self.policy.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special and len(token.content) > 1]

    def defused(self, text: str) -> str:
        """Break up special tokens, so that a tool's result can't end its turn or open another."""
        for token in self._special:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def tokens(self, text: str) -> list[int]:
        valid = text.encode(errors="replace").decode()
        return list(self.policy.tokenizer(valid, add_special_tokens=False, verbose=False).input_ids)


def _parsed(message: Message) -> Message:
    try:
        return with_parsed_calls(message, padded=False)
    except InputError:  # a malformed call stays as it was written
        return spelt_out([message])[0]


def as_messages(given: Any, tools: Sequence[dict[str, Any]]) -> Messages:
    """Return plain messages with text, from dicts or the `openai` package's objects."""
    try:
        dicts = [m.model_dump() if hasattr(m, "model_dump") else dict(m) for m in given]
        for part in (p for m in dicts if isinstance(m.get("content"), list) for p in m["content"]):
            if part["type"] != "text":
                raise BadMessages(f"An agent can send only text, and this is {part['type']}.")
        messages = [
            {key: value for key, value in m.items() if value is not None}
            | {"role": m["role"].replace("developer", "system"), "content": text_of(m)}
            for m in dicts
        ]
        _identity(messages)
        return [messages[0] | ({"tools": list(tools)} if tools else {}), *messages[1:]]
    except (AttributeError, LookupError, TypeError):
        raise BadMessages("Send a list of messages, each with a role and text.") from None


def _identity(messages: Messages) -> list[Any]:
    """What stays of messages that have been through a client or a framework."""

    def arguments(given: Any) -> Any:
        try:
            return json.loads(given, strict=False) if isinstance(given, str) else given
        except (ValueError, RecursionError):
            return given

    return [
        (
            message["role"],
            (message.get("content") or "").strip(),
            message.get("tools"),
            [
                (call["function"]["name"], arguments(call["function"].get("arguments")))
                for call in message.get("tool_calls") or ()
            ],
        )
        for message in messages
    ]


@dataclass(frozen=True)
class _Said:
    turn: Turn
    histories: list[Any]
    """The forms in which a later request may begin with it: texts, or one list of messages."""
    closed: bool


class Context:
    """The turns of one agent."""

    def __init__(self, wording: Wording) -> None:
        self._wording = wording
        self._said: list[_Said] = []
        self._remembered: tuple[Sequence[_Said], Sequence[_Said]] = (), ()

    def _continued(self, whole: Any) -> tuple[_Said, int] | None:
        """Find the longest history that `whole` goes on from, and one that none has extended."""
        found = [
            (len(history), said.turn.is_last, number)
            for number, said in enumerate(self._said)
            for history in said.histories
            if type(history) is type(whole) and whole[: len(history)] == history
        ]
        return (self._said[max(found)[2]], max(found)[0]) if found else None

    def of_chat(self, messages: Messages) -> tuple[Turn | None, list[int]]:
        wording = self._wording
        if (found := self._continued(_identity(messages))) is None:
            return None, wording.tokens(wording.render(messages))
        said, count = found
        before, after = messages[: count - 1], messages[count:]
        text = following(wording.policy, wording.render, before, after, closed=said.closed)
        return said.turn, said.turn.tokens + wording.tokens(text)

    def of_text(self, text: str) -> tuple[Turn | None, list[int]]:
        if (found := self._continued(text)) is None:
            return None, self._wording.policy.encode(text.encode(errors="replace").decode())
        said, count = found
        return said.turn, said.turn.tokens + self._wording.tokens(text[count:])

    def _is_closed(self, turn: Turn) -> bool:
        return turn.thread.tokens[turn.end - 1] in self._wording.policy.stop_tokens

    def _add(self, *said: _Said) -> None:
        """Only the last two turns keep the engine's memory, which would otherwise pile up."""
        for earlier in self._remembered[0]:
            earlier.turn.memory = None
        self._remembered = self._remembered[1], said
        self._said += said

    def add_chat(self, turn: Turn, messages: Messages) -> None:
        self._add(_Said(turn, [_identity(messages)], self._is_closed(turn)))

    def add_text(self, turn: Turn, *texts: str) -> None:
        """The agent never sees a stop token, so text goes on after one only if it writes it."""
        if not self._is_closed(turn):
            return self._add(_Said(turn, list(texts), closed=False))
        stop = self._wording.policy.tokenizer.decode(turn.thread.tokens[turn.end - 1])
        before = Turn(turn.thread, turn.end - 1, turn.memory)
        return self._add(_Said(turn, [texts[-1] + stop], True), _Said(before, list(texts), False))

    def release(self) -> None:
        self._said, self._remembered = [], ((), ())
