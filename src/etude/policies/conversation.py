"""Finds the assistant's tokens in a conversation, under any chat template."""

from collections.abc import Callable

from etude.core.errors import InputError
from etude.policies.language import LanguagePolicy, Messages
from etude.policies.packing import shared_length
from etude.policies.tool_calls import Message

_MARK = "\ue000"  # a character for private use, which no template treats specially


def _turn_end(policy: LanguagePolicy, text: str) -> int | None:
    """Return where the first stop token ends."""
    stops = filter(None, policy.tokenizer.convert_ids_to_tokens(list(policy.stop_tokens)))
    return min((text.find(stop) + len(stop) for stop in stops if stop in text), default=None)


def following(
    policy: LanguagePolicy,
    render: Callable[[Messages], str],
    before: Messages,
    after: Messages,
    *,
    closed: bool,
) -> str:
    """Return the text from the end of a sampled turn to the start of the next one.

    Args:
        closed: Whether the turn ended with a stop token of its own.
    """
    whole = render([*before, {"role": "assistant", "content": _MARK * 2}, *after])
    others = sum(str(message.get("content")).count(_MARK * 2) for message in after)
    text = whole.rsplit(_MARK * 2, others + 1)[0]
    text = whole[len(text) + 2 :]
    end = _turn_end(policy, text) if closed else None
    return text[end:] if end and len(text[:end].split()) == 1 else text


def _called(message: Message) -> list[str]:
    return [call.get("function", call)["name"] for call in message.get("tool_calls") or ()]


def _require_calls(message: Message, text: str) -> None:
    for name in (name for name in _called(message) if name not in text):
        raise InputError(
            f"the model's chat template leaves out the call of '{name}'. Use a model whose "
            "template writes such calls, or write the call into the message's content."
        )


def _calls(policy: LanguagePolicy, prompt: Messages, reply: Message) -> str:
    """Return what a turn's calls add after its content."""
    text = policy.render([*prompt, reply | {"content": _MARK}], reply=False).partition(_MARK)[2]
    return text[: _turn_end(policy, text)]


def _reply_text(policy: LanguagePolicy, prompt: Messages, reply: Message, content: str) -> str:
    opening, whole = policy.render(prompt), policy.render([*prompt, reply], reply=False)
    rest = whole[len(opening) :] if whole.startswith(opening) else ""
    before, said, after = rest.partition(content.strip()) if content.strip() else ("", "", rest)
    if (end := _turn_end(policy, after)) and all(name in after[:end] for name in _called(reply)):
        return before + said + after[:end]
    # Templates of reasoning models open a thought that they leave out of a finished turn.
    if opening.rstrip().endswith("<think>"):
        if "</think>" not in content:
            content = f"{reply.get('reasoning_content') or ''}\n</think>\n\n{content}"
        content = content.removeprefix("<think>").removeprefix("\n")
    return content + (_calls(policy, prompt, reply) if _called(reply) else "")


def reply_tokens(policy: LanguagePolicy, prompt: str | Messages, reply: Message) -> list[int]:
    """Return what the model should sample after `prompt`, up to and with a stop token."""
    text = reply.get("content") or ""
    if not isinstance(text, str):  # parts, as in a conversation with images
        text = "".join(part.get("text", "") for part in text)
    if not isinstance(prompt, str):
        text = _reply_text(policy, prompt, reply, text)
    _require_calls(reply, text)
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
        start = shared_length(text, marked)
        after = marked.partition(_MARK)[2]
        end = len(text) - shared_length(text[start:][::-1], after[::-1])
        _require_calls(messages[index], text[start:end])
        closes = _turn_end(policy, text[end:])
        # The stop token is the assistant's, unless it is that of a later turn.
        owns = closes and len(text[end : end + closes].split()) == 1
        spans.append((start, end + closes if closes and owns else end))
    encoded = policy.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    own = [any(a < high and low < b for a, b in spans) for low, high in encoded["offset_mapping"]]
    return [False] * (count - len(own)) + own[:count]  # plain text may have gained a first token
