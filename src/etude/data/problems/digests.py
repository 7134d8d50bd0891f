"""Hashes of prompts, which decide the split, and of rows, which tell whether data has changed."""

import hashlib
import json
import re
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from etude.data.problems.cells import MISSING, cell, is_empty, number_text
from etude.data.problems.layout import Layout
from etude.data.problems.messages import SPEAKERS
from etude.data.problems.reader import Problem
from etude.data.rows.table import Chunk, Row

_dumps = json.JSONEncoder(sort_keys=True, default=str).encode


def digest(value: Any) -> str:
    return hashlib.sha256(_dumps(value).encode()).hexdigest()


def quick_digests(chunk: Chunk, layout: Layout) -> list[bytes | None]:
    """Return what `Question.digest` would for the plain rows, ten times sooner; None for others."""
    if layout.images or layout.choices:
        return [None] * len(chunk)
    beside = [key for key in (layout.input, layout.system, layout.history) if key]
    prompts, *others = chunk.columns([layout.prompt, *beside])
    for key, column in zip(beside, others, strict=True):
        prompts = [
            prompt
            if more in ("", [])
            else f"{prompt}\n{more}"
            if key == layout.input and type(prompt) is type(more) is str and more.strip()
            else None
            for prompt, more in zip(prompts, column, strict=True)
        ]
    sha256 = hashlib.sha256
    return [
        sha256(f'[{{"content": {quoted(prompt)}, "role": "user"}}]'.encode()).digest()
        if type(prompt) is str and prompt[:1] != "["
        else _of_messages(prompt)
        for prompt in prompts
    ]


def _of_messages(messages: Any) -> bytes | None:
    parts, role = [], None
    try:
        for message in messages:
            if len(message) != 2:
                return None
            if "role" in message:
                role, content = message["role"], message["content"]
            else:
                role, content = SPEAKERS[message["from"]], message["value"]
            parts.append(f'{{"content": {quoted(content)}, "role": {quoted(role)}}}')
    except (KeyError, TypeError):
        return None
    if role == "assistant":
        parts.pop()
    return hashlib.sha256(f"[{', '.join(parts)}]".encode()).digest() if parts else None


def as_stored(raw: Row, problem: Problem, layout: Layout) -> str:
    """Hash a row as it is spelt, which is what checkpoints hold under "the data"."""
    answer = cell(raw, layout.stored_answer)
    chosen = {"prompt": problem.row["prompt"]} | ({} if answer is MISSING else {"answer": answer})
    return digest(raw | chosen)


def as_meant(problem: Problem, question: bytes, layout: Layout) -> str:
    """Hash what a row says, in whichever format and spelling it was saved."""
    read = (layout.answer, *layout.images, *layout.choices)
    apart = {key.strip().lower() for key in read if key} - {"answer"}
    cells = {
        name: _plain(value)
        for name, value in problem.row.items()
        if name == name.strip().lower() and name not in apart and not is_empty(value)
    }
    return digest([question.hex(), cells])


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    text = number_text(value)
    if text in ("True", "TRUE", "False", "FALSE"):
        return text.lower()
    return text[:-2] if text.endswith(".0") and re.fullmatch(r"-?\d+\.0", text) else text
