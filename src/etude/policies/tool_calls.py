"""Calls of tools as text, in the form `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from etude.core.errors import InputError

Message = dict[str, Any]
_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_OFFER = (
    "You may call these tools:\n{}\nTo call one, write "
    '<tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


def read_calls(text: str) -> tuple[str, list[dict[str, str]]]:
    """Return the text beside the calls, and each one's `name` and JSON `arguments`.

    One that can't be read has no name, and what was written as its arguments.
    """
    calls = []
    for written in _CALL.findall(text):
        try:
            call = json.loads(written, strict=False)
            name, given = call["name"] + "", call.get("arguments", {})
            name.encode()  # JSON can spell half of a character
            calls.append({"name": name, "arguments": _as_json(given)})
        except (ValueError, LookupError, TypeError, RecursionError):
            calls.append({"name": "", "arguments": written.strip()})
    return _CALL.sub("", text).strip(), calls


def _as_json(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()


def spelt_out(messages: Sequence[Message]) -> list[Message]:
    """Put the first message's `tools`, calls and results into the text of plain turns."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        role, parts = message["role"], [message.get("content") or ""]
        for call in (each.get("function", each) for each in message.get("tool_calls") or ()):
            name, given = json.dumps(call["name"]), _as_json(call.get("arguments", {}))
            parts.append(f'<tool_call>{{"name": {name}, "arguments": {given}}}</tool_call>')
        if role == "tool":
            role, parts = "user", [f"<tool_response>{parts[0]}</tool_response>"]
            if index and messages[index - 1]["role"] == "tool":
                parts.insert(0, plain.pop()["content"])
        plain.append({"role": role, "content": "\n".join(filter(None, parts))})
    if tools := messages[0].get("tools"):
        offer = _OFFER.format("\n".join(_as_json(tool.get("function", tool)) for tool in tools))
        own = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": own + offer})
    return plain


def written_call(render: Callable[[list[Message]], str]) -> str:
    """Say how a chat template writes calls: as `tagged` here, in an `other` way, or `never`."""
    call = {"name": "probe_tool", "arguments": {"x": 1}}
    made = [{"id": "123456789", "type": "function", "function": call}]
    try:
        text = render(
            [
                {"role": "user", "content": "?"},
                {"role": "assistant", "content": "", "tool_calls": made},
                {"role": "tool", "tool_call_id": "123456789", "content": "1"},
            ]
        )
    except InputError:
        return "never"
    if any(found["name"] == "probe_tool" for found in read_calls(text)[1]):
        return "tagged"
    return "other" if "probe_tool" in text else "never"
