"""Finds the assistant's tokens in a conversation, under any chat template."""

from collections.abc import Callable
from typing import Any

from etude.core.errors import InputError
from etude.policies.language import LanguagePolicy, Messages

_MARK = "\ue000"  # a character for private use, which no template treats specially


def _shared(first: str, second: str) -> int:
    """Return the length of the start that both have."""
    differ = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differ, min(len(first), len(second)))


def _turn_end(policy: LanguagePolicy, text: str) -> int | None:
    """Return where the first stop token ends."""
    stops = filter(None, policy.tokenizer.convert_ids_to_tokens(list(policy.stop_tokens)))
    return min((text.find(stop) + len(stop) for stop in stops if stop in text), default=None)


def reply_tokens(
    policy: LanguagePolicy, prompt: str | Messages, reply: dict[str, Any]
) -> list[int]:
    """Return what the model should sample after `prompt`, up to and with a stop token."""
    content = reply.get("content") or ""
    if not isinstance(content, str):  # parts, as in a conversation with images
        content = "".join(part.get("text", "") for part in content)
    text = content
    if not isinstance(prompt, str):
        opening, whole = policy.render(prompt), policy.render([*prompt, reply], reply=False)
        # Templates of reasoning models open a thought, or leave a written one out.
        if whole.startswith(opening) and content.strip() in whole[len(opening) :]:
            rest = whole[len(opening) :]
            text = rest[:end] if (end := _turn_end(policy, rest)) else content
        elif opening.rstrip().endswith("<think>"):
            text = content.lstrip().removeprefix("<think>").lstrip()
        if reply.get("tool_calls") and text == content:
            calls = whole[_shared(opening, whole) :]
            text = calls[: _turn_end(policy, calls)]
    tokens = list(policy.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if tokens and tokens[-1] in policy.stop_tokens:
        return tokens
    if (stop := policy.tokenizer.eos_token_id) is None:
        raise InputError("the tokenizer has no end token to close a reply with. Give it one.")
    return [*tokens, stop]


def earlier_replies(
    policy: LanguagePolicy, messages: Messages, render: Callable[[Messages], str], count: int
) -> list[bool]:
    """Say which of the `count` tokens of a prompt are the assistant's.

    A turn starts where the text changes if that turn alone is replaced by a mark.
    """
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not turns:
        return [False] * count
    text, spans = render(messages), []
    for index in turns:
        mark = {"role": "assistant", "content": _MARK}
        marked = render([*messages[:index], mark, *messages[index + 1 :]])
        start = _shared(text, marked)
        after = marked.partition(_MARK)[2]
        end = len(text) - _shared(text[start:][::-1], after[::-1])
        closes = _turn_end(policy, text[end:])
        # The stop token is the assistant's, unless it is that of a later turn.
        owns = closes and len(text[end : end + closes].split()) == 1
        spans.append((start, end + closes if closes and owns else end))
    encoded = policy.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    own = [any(a < high and low < b for a, b in spans) for low, high in encoded["offset_mapping"]]
    return [False] * (count - len(own)) + own[:count]  # plain text may have gained a first token
