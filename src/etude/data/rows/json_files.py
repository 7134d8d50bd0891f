"""Reads JSON Lines, and JSON that holds a list of rows."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from etude.core.errors import InputError, first_line
from etude.data.rows.table import Chunk, Listed, Row
from etude.data.rows.text import LONGEST, too_long, whole_lines

DEEPEST = 200
"""The most levels of nesting, which is where pydantic's parser stops."""
_EXAMPLE = '{"prompt": "1 + 1?", "answer": "2"}'
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_OPENING = re.compile(r'\{\s*"[^"]*"')
_BATCH = 500


@dataclass
class JsonRows(Chunk):
    text: str
    """One row on each line, or rows with commas between them."""

    def parsed_at_once(self) -> list[Row] | None:
        rows = _quickly(self.text.replace("\n", ",") if self.unit == "line" else self.text)
        return rows if rows and len(rows) == len(self) else None

    @functools.cached_property
    def parsed(self) -> list[Row]:
        if rows := self.parsed_at_once():
            return rows
        if self.unit != "line":
            return json.loads(f"[{self.text}]")
        # Not splitlines(): JSON text may hold U+2028 and its kin unescaped.
        return [_parse_line(line, self.where(i)) for i, line in enumerate(self.text.split("\n"))]

    def rows(self) -> list[Row]:
        return self.parsed

    def content(self) -> bytes:
        return self.text.encode()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "parsed"}


def _quickly(text: str) -> list[Row] | None:
    """Parse objects with commas between them. None leaves it to the parser that explains."""
    try:
        rows = from_json(f"[{text}]", cache_strings="keys")
    except ValueError:
        return None
    return rows if set(map(type, rows)) == {dict} else None


def _parse_line(line: str, where: str) -> Row:
    fix = f"Each line must be one object, such as {_EXAMPLE}."
    try:
        return _as_row(json.loads(line), where)
    except RecursionError:
        raise _too_deep(where) from None
    except InputError:
        raise
    except ValueError as error:
        reason = f"{getattr(error, 'msg', first_line(error))}, column {getattr(error, 'colno', 1)}"
        raise InputError(f"{where} is not valid JSON ({reason}). {fix}") from None


def _too_deep(where: str) -> InputError:
    return InputError(
        f"{where} is not valid JSON for a row: it nests deeper than the limit of {DEEPEST} levels. "
        "Flatten it."
    )


def _as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(
            f"{where} holds a {type(value).__name__}. Write each row as one object, such as "
            f"{_EXAMPLE}."
        )
    level: list[Any] = [value]
    for _ in range(DEEPEST):
        inner = (x for item in level for x in (item.values() if isinstance(item, dict) else item))
        if not (level := [x for x in inner if isinstance(x, dict | list)]):
            return value
    raise _too_deep(where)


def read_lines(path: Path, pieces: Iterator[str]) -> Iterator[Chunk]:
    for span, block in whole_lines(path, pieces):
        chunk = JsonRows(str(path), "line", span, len(block), block[:-1])
        if rows := chunk.parsed_at_once():
            chunk.parsed = rows
            yield chunk
            continue
        # Files that were joined with `cat` have byte-order marks in the middle.
        lines = [line.strip().strip("\ufeff\x1a") for line in block.split("\n")]
        if numbers := [number for number, line in enumerate(lines, span.start) if line]:
            yield JsonRows(str(path), "line", numbers, len(block), "\n".join(filter(None, lines)))


class _Stream:
    """The text of a JSON file from some point on, read only as far as needed."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self.path, self.pieces = path, pieces
        self.text, self.at, self._line = "", 0, 1

    def where(self, at: int) -> str:
        line = self._line + self.text.count("\n", 0, at)
        return f"{self.path}, line {line}"

    def extend(self) -> bool:
        """Drop what is used, and at least double the rest. Return whether there was more."""
        parts, added = [self.text[self.at :]], 0
        while added <= len(parts[0]) and (piece := next(self.pieces, "")):
            parts.append(piece)
            added += len(piece)
        if added:
            self._line += self.text.count("\n", 0, self.at)
            self.text, self.at = "".join(parts), 0
        return added > 0

    def peek(self) -> str:
        """Skip white space, and return the next character, if any."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.extend():
                return self.text[self.at : self.at + 1]

    def take(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            raise self.invalid(f"Expecting {' or '.join(map(repr, allowed))}", self.at)
        self.at += 1
        return found

    def value(self) -> tuple[Any, str]:
        """Return the next value, and its text."""
        self.peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except RecursionError:
                raise _too_deep(self.where(self.at)) from None
            except json.JSONDecodeError as error:
                cut = error.pos > len(self.text) - 20 or error.msg.startswith("Unterminated")
                if cut and len(self.text) - self.at > LONGEST:
                    raise too_long(self.where(self.at)) from None
                if not (cut and self.extend()):
                    raise self.invalid(error.msg, error.pos) from None
            except ValueError as error:
                raise self.invalid(first_line(error), self.at) from None
            else:
                if end - self.at > LONGEST:
                    raise too_long(self.where(self.at))
                if end < len(self.text) - 20 or not self.extend():  # a number may go on
                    text, self.at = self.text[self.at : end], end
                    return value, text

    def invalid(self, reason: str, at: int) -> InputError:
        return InputError(
            f"{self.where(at)} is not valid JSON ({reason}). The file must be a list of objects, "
            f"such as [{_EXAMPLE}], or have one object on each line."
        )


def read_list(path: Path, pieces: Iterator[str]) -> Iterator[Chunk]:
    stream = _Stream(path, pieces)
    yield from _list(stream)
    if stream.peek():
        raise stream.invalid("Extra data", stream.at)


def _list(stream: _Stream) -> Iterator[Chunk]:
    stream.take("[")
    count, more = 0, stream.peek() != "]" or not stream.take("]")
    while more:
        stream.peek()
        # Rows tend to start alike. If the text up to the last such start parses, it is whole rows.
        opening = _OPENING.match(stream.text, stream.at)
        end = stream.text.rfind(opening[0], stream.at) if opening else stream.at
        text = stream.text[stream.at : end].rstrip()
        if text.endswith(",") and (rows := _quickly(text := text[:-1])):
            stream.at = end
            stream.extend()
        else:
            rows, texts, before = [], [], stream.text
            while more and stream.text is before:
                value, text = stream.value()
                rows.append(_as_row(value, f"{stream.path}, row {count + len(rows) + 1}"))
                texts.append(text)
                more = stream.take(",]") == ","
            text = ",".join(texts)
        numbers = range(count + 1, count + len(rows) + 1)
        chunk = JsonRows(str(stream.path), "row", numbers, len(text), text)
        chunk.parsed, count = rows, count + len(rows)
        yield chunk


def read_objects(path: Path, pieces: Iterator[str]) -> Iterator[Chunk]:
    """Read objects that span lines: rows one after another, or one that holds all the rows."""
    stream, count = _Stream(path, pieces), 0
    while stream.peek():
        where = stream.where(stream.at)
        value, text = stream.value()
        rows = [_as_row(value, where)]
        if not count and not stream.peek():
            rows = _rows_within(value, where) or rows
        for start in range(0, len(rows), _BATCH):
            part = rows[start : start + _BATCH]
            numbers = range(count + 1, count + len(part) + 1)
            yield Listed(str(path), "row", numbers, len(text) * len(part) // len(rows), part)
            count += len(part)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def _rows_within(whole: Row, where: str) -> list[Row] | None:
    """Return the rows of {"data": [...]}, of an object of columns, or of one of rows by id."""
    lists = [
        name
        for name, value in whole.items()
        if isinstance(value, list)
        and value
        and name not in ("tools", "images")
        and all(isinstance(row, dict) and not row.keys() & {"role", "from"} for row in value)
    ]
    if len(lists) > 1:
        raise InputError(
            f"{where} holds several lists of rows: {', '.join(lists)}. Save each as a file of its "
            "own, and give them as data.path and data.test_path."
        )
    if lists:
        return whole[lists[0]]
    values = list(whole.values())
    if values and all(_is_column(value) and len(value) == len(values[0]) for value in values):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not values or not all(isinstance(value, dict) for value in values):
        return None
    if all(key.isdigit() for key in values[0]):
        return [{name: cells.get(key) for name, cells in whole.items()} for key in values[0]]
    return values
