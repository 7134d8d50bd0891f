"""Hashes of prompts, which decide the split, and of rows, which tell whether data has changed."""

import hashlib
import itertools
import json
import operator
import re
from json.encoder import encode_basestring_ascii
from typing import Any

from pydantic_core import to_json

from etude.data.problems.cells import MISSING, cell, is_empty, number_text
from etude.data.problems.layout import Layout
from etude.data.problems.messages import SPEAKERS
from etude.data.problems.reader import Problem
from etude.data.rows.table import Chunk, Row

_dumps = json.JSONEncoder(sort_keys=True, default=str).encode
_ENDS = {role: f' "role": "{role}"}}'.encode() for role in SPEAKERS.values()}
_SHAREGPT = {speaker: role for speaker, role in SPEAKERS.items() if speaker != "assistant"}


def digest(value: Any) -> str:
    return hashlib.sha256(_dumps(value).encode()).hexdigest()


def quick_digests(chunk: Chunk, layout: Layout) -> list[bytes] | None:
    """Return what `Question.digest` would, ten times sooner, if all the rows are plain."""
    if layout.images or layout.choices:
        return None
    beside = [key for key in (layout.system, layout.history, layout.input) if key]
    prompts, *others = chunk.columns([layout.prompt, *beside])
    added = others.pop() if layout.input else []
    if not all(prompts) or any(None in column or any(column) for column in others):
        return None
    sha256, kinds = hashlib.sha256, set(map(type, prompts + added))
    try:
        if kinds == {list}:
            return [sha256(b"[" + body + b"]").digest() for body in _conversations(prompts)]
        if kinds != {str} or layout.is_sharegpt:
            return None
        if added:
            prompts = [f"{a}\n{b}" if b.strip() else a for a, b in zip(prompts, added, strict=True)]
        end = _ENDS["user"] + b"]"
        return [sha256(b'[{"content": ' + text + end).digest() for text in _quoted(prompts)]
    except (KeyError, TypeError, ValueError):
        return None


def _conversations(prompts: list[Any]) -> list[bytes]:
    """Return each prompt's messages as JSON. Anything unusual raises an error."""
    who, what, model = (
        ("role", "content", "assistant") if "role" in prompts[0][0] else ("from", "value", "gpt")
    )
    asked = [prompt[:-1] if prompt[-1][who] == model else prompt for prompt in prompts]
    turns = list(itertools.chain.from_iterable(asked))
    texts, roles = (list(map(operator.itemgetter(key), turns)) for key in (what, who))
    if who == "from":
        roles = list(map(_SHAREGPT.__getitem__, roles))
    more = set(map(len, turns)) != {2} and any(
        value is not None and key not in (who, what) for t in turns for key, value in t.items()
    )
    if more or not all(asked) or set(map(type, texts)) != {str}:
        raise ValueError
    pairs = zip(_quoted(texts), roles, strict=True)
    parts = [b'{"content": ' + text + _ENDS[role] for text, role in pairs]
    if len(parts) == len(asked):
        return parts
    rest = iter(parts)
    return [b", ".join(itertools.islice(rest, len(prompt))) for prompt in asked]


def _quoted(texts: list[str]) -> list[bytes]:
    """Return each text as `json` writes it, and a comma. Pydantic does so sooner for ASCII."""
    if (joined := to_json(texts, indent=0)).isascii() and b"\x7f" not in joined:
        return (joined[2:-2] + b",").split(b"\n")
    return [f"{encode_basestring_ascii(text)},".encode() for text in texts]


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
