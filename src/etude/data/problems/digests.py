"""Hashes of prompts, which decide the split, and of rows, which tell whether data has changed."""

import hashlib
import itertools
import json
import operator
import re
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import Any

from pydantic_core import to_json

from etude.data.problems import choices
from etude.data.problems.cells import MISSING, cell, is_empty, number_text
from etude.data.problems.layout import Layout
from etude.data.problems.messages import SPEAKERS
from etude.data.problems.reader import Problem
from etude.data.rows.csv_files import parse_literal
from etude.data.rows.table import Chunk, Row

_dumps = json.JSONEncoder(sort_keys=True, default=str).encode
_ENDS = {role: f' "role": "{role}"}}'.encode() for role in SPEAKERS.values()}
_SHAREGPT = {speaker: role for speaker, role in SPEAKERS.items() if speaker != "assistant"}


def digest(value: Any) -> str:
    return hashlib.sha256(_dumps(value).encode()).hexdigest()


def quick_digests(chunk: Chunk, layout: Layout) -> list[bytes] | None:
    """Return what `Question.digest` would, ten times sooner, if all the rows are plain."""
    if layout.images:
        return None
    keys = [key for key in (layout.prompt, layout.input, layout.system, layout.history) if key]
    names = [*keys, *layout.choices]
    columns = dict(zip(names, chunk.columns(names), strict=True))
    try:
        found = _of_prompts(columns, layout)
        if layout.choices:
            options = _choices([columns[key] for key in layout.choices])
            return list(map(choices.digest_with, found, map(choices.tidied, options)))
    except (KeyError, TypeError, ValueError):
        return None
    return found


def _require(plain: object) -> None:
    if not plain:
        raise ValueError


def _of_prompts(columns: dict[Any, list[Any]], layout: Layout) -> list[bytes]:
    prompts, added, systems, histories = (
        columns.get(key, []) for key in (layout.prompt, layout.input, layout.system, layout.history)
    )
    _require(all(prompts) and all(history in ("", "[]", []) for history in histories))
    sha256, kinds = hashlib.sha256, set(map(type, prompts + added))
    if kinds == {list}:
        bodies = _conversations(prompts)
    else:
        _require(kinds == {str} and not layout.is_sharegpt)
        if added:
            prompts = [f"{a}\n{b}" if b.strip() else a for a, b in zip(prompts, added, strict=True)]
        if not systems:  # the usual case, in one pass
            end = _ENDS["user"] + b"]"
            return [sha256(b'[{"content": ' + text + end).digest() for text in _quoted(prompts)]
        bodies = _turns(prompts, itertools.repeat("user"))
    if systems:
        _require(_ENDS["system"] not in b"".join(bodies))
        turns = _turns(systems, itertools.repeat("system"))
        triples = zip(map(str.strip, systems), turns, bodies, strict=True)
        bodies = [turn + b", " + body if said else body for said, turn, body in triples]
    return [sha256(b"[" + body + b"]").digest() for body in bodies]


def _choices(columns: list[list[Any]]) -> list[Any]:
    if len(columns) > 1:
        _require(all(map(str.strip, columns[-1])))
        return list(zip(*columns, strict=True))
    lists = list(map(parse_literal, columns[0]))
    _require(set(map(type, lists)) == {list} and max(map(len, lists)) <= choices.MOST)
    return lists


def _conversations(prompts: list[Any]) -> list[bytes]:
    """Return each prompt's messages as JSON."""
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
    _require(not more and all(asked) and set(map(type, texts)) == {str})
    parts = _turns(texts, roles)
    if len(parts) == len(asked):
        return parts
    rest = iter(parts)
    return [b", ".join(itertools.islice(rest, len(prompt))) for prompt in asked]


def _turns(texts: list[str], roles: Iterable[str]) -> list[bytes]:
    pairs = zip(_quoted(texts), roles, strict=False)
    return [b'{"content": ' + text + _ENDS[role] for text, role in pairs]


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
