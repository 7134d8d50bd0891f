"""Reads conversations in OpenAI's and ShareGPT's forms."""

import json
import re
from typing import Any

from etude.core.errors import InputError
from etude.data.problems.cells import cell, is_empty
from etude.data.rows.csv_files import parse_literal

Message = dict[str, Any]
Prompt = str | list[Message]
IMAGE = "<image>"
SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


def as_messages(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def read_turns(value: Any, key: str, images: list[Any]) -> Prompt:
    """Return text, or messages whose content is text with a marker for each image part.

    What those parts hold is added to `images`, and None for one that only keeps a place.
    """
    if is_empty(value):
        raise InputError(f"'{key}' is missing or empty. Fill it in, or remove the row.")
    if isinstance(value, str):
        return valid_text(value)
    if not isinstance(value, list):
        raise _wrong_shape(key)
    return [_read_message(message, key, images) for message in value]


def _wrong_shape(key: str) -> InputError:
    return InputError(
        f"""'{key}' must be text, or a list of {{"role": ..., "content": TEXT}} messages."""
    )


def _read_message(message: Any, key: str, images: list[Any]) -> Message:
    if not isinstance(message, dict):
        raise _wrong_shape(key)
    message = {name: item for name, item in message.items() if item is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message["from"], message.get("value"), key)
    if "content" not in message and "function_call" in message:
        message["tool_calls"] = [message.pop("function_call")]
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        content = "".join(_read_part(part, key, images) for part in content)
    if not isinstance(content, str) or not isinstance(message.get("role"), str):
        raise _wrong_shape(key)
    role = SPEAKERS.get(message["role"].strip().lower(), message["role"])
    return message | {"role": role, "content": valid_text(content)}


def _from_sharegpt(speaker: Any, value: Any, key: str) -> Message:
    if speaker == "function_call":
        calls = parse_literal(value)
        return {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if (role := SPEAKERS.get(str(speaker).strip().lower())) is None:
        raise InputError(
            f"'{key}' has a turn from {speaker!r}. Use human, gpt, system, function_call or "
            "observation."
        )
    return {"role": role, "content": value}


def _read_part(part: Any, key: str, images: list[Any]) -> str:
    kind, text = cell(part, "type"), cell(part, "text")
    if kind in ("image", "image_url", "input_image"):
        held = (part.get(name) for name in ("image", "image_url", "url", "path"))
        images.append(next((image for image in held if image is not None), None))
        return IMAGE
    if not isinstance(text, str):
        raise InputError(f"'{key}' must be text and images, but has the part {part!r:.60}.")
    return text


def valid_text(text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError("the prompt holds half of a character (a lone surrogate). Remove it.")
    return text


def with_parsed_calls(message: Message, padded: bool) -> Message:
    """Give tool calls the form that chat templates take, with their arguments as dicts."""
    if not (calls := parse_literal(message.get("tool_calls"))):
        return message
    parsed = []
    for call in calls if isinstance(calls, list) else [calls]:
        call = without_nulls(call) if padded else call
        if not isinstance(call, dict) or not isinstance(call.get("function", call), dict):
            raise InputError(f"the tool call {call!r:.60} must be an object with a name.")
        call = call if "function" in call else {"type": "function", "function": call}
        arguments = call["function"].get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise InputError(f"the arguments of the tool call {call!r:.120} must be a JSON object.")
        parsed.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": parsed}


def read_tools(value: Any, padded: bool) -> list[dict[str, Any]] | None:
    """Return tool schemas in OpenAI's form, or None if the cell holds something else."""
    tools = parse_literal(without_nulls(value) if padded else value)
    tools = list(map(parse_literal, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) and tool.keys() & {"function", "name"} for tool in tools):
        return None
    return [t if "function" in t else {"type": "function", "function": t} for t in tools]


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def text_of(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "".join(IMAGE if part["type"] == "image" else part["text"] for part in content)


def parts_of(text: str) -> list[dict[str, Any]]:
    return [
        {"type": "image"} if piece == IMAGE else {"type": "text", "text": piece}
        for piece in re.split(f"({IMAGE})", text)
        if piece
    ]


def with_image_parts(prompt: Prompt, count: int) -> list[Message]:
    """Put images where their markers are, or else before the first user message."""
    messages = as_messages(prompt)
    texts = [message["content"] for message in messages]
    if not (markers := sum(text.count(IMAGE) for text in texts)):
        first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
        texts[first] = IMAGE * count + texts[first]
    elif markers != count:
        raise InputError(
            f"the prompt has places for {markers} images ({IMAGE}), and the row has {count}. Give "
            "one for each, or remove them all."
        )
    return [m | {"content": parts_of(text)} for m, text in zip(messages, texts, strict=True)]
