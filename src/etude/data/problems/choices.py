"""Multiple choice: lists the choices, and turns an answer into its letter."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from etude.core.errors import InputError
from etude.data.problems.cells import cell, is_empty, number_text
from etude.data.rows.csv_files import parse_literal

MOST = len(LETTERS)
_READINGS = ("letter", "text", "from_0")
_MARKS = [re.compile(rf"\(?{letter}[.):]\s+") for letter in LETTERS]


def _text(value: Any) -> str:
    return (number_text(value) if isinstance(value, float) else str(value)).strip()


def read_choices(row: dict[str, Any], keys: Sequence[str]) -> list[str]:
    if len(keys) == 1:
        if is_empty(value := parse_literal(cell(row, keys[0]))):
            return []
        if isinstance(value, dict):  # ARC's {"text": [...], "label": [...]}, or by letter
            value = value.get("text") or [item for item in value.values() if item is not None]
        if not isinstance(value, list) or any(isinstance(item, dict | list) for item in value):
            raise InputError(
                f"""'{keys[0]}' must be a list of texts, such as ["red", "green"]. If it """
                "holds no choices, set data.choice_keys=[]."
            )
    else:
        value = [cell(row, key) for key in keys]
        while value and is_empty(value[-1]):
            value.pop()
    if len(value) > MOST:
        raise InputError(f"there are {len(value)} choices, and only {MOST} letters. Remove some.")
    return tidied(["" if is_empty(item) else _text(item) for item in value])


def tidied(choices: Iterable[str]) -> list[str]:
    """Take off spaces, and the letters if all the choices start with theirs."""
    texts = list(map(str.strip, choices))
    if not texts or not _MARKS[0].match(texts[0]):
        return texts
    marks = list(map(re.match, _MARKS, texts))
    return [mark.string[mark.end() :] for mark in marks if mark] if all(marks) else texts


def digest_with(prompt: bytes, choices: list[str]) -> bytes:
    text = "\0".join(choices).encode(errors="surrogatepass")
    return hashlib.sha256(prompt + text).digest() if choices else prompt


def listed(choices: list[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, choices, strict=False))


def are_listed_in(prompt: str, choices: list[str]) -> bool:
    return all(
        any(f"{letter}{mark}{text}" in prompt for mark in (". ", ") ", ": ", ".", ")", ":"))
        for letter, text in zip(LETTERS, choices, strict=False)
    )


def _place(answer: str, choices: list[str], reading: str) -> int | None:
    if reading == "text":
        same = [i for i, text in enumerate(choices) if text == answer]
        same = same or [i for i, text in enumerate(choices) if text.lower() == answer.lower()]
        return same[0] if same else None
    if reading == "letter":
        match = re.fullmatch(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", answer)
        place = LETTERS.index(match[1].upper()) if match else -1
        if match and match[2] and choices[place : place + 1] != [match[2]]:
            return None
    else:
        place = int(answer) - (reading == "from_1") if re.fullmatch("[0-9]{1,2}", answer) else -1
    return place if 0 <= place < len(choices) else None


def readings_of(examples: list[tuple[Any, list[str]]]) -> tuple[str, ...]:
    """Return the ways to read an answer that fit all the examples, or else leave it to each row."""
    pairs = [(_text(a), choices) for a, choices in examples if choices and not is_empty(a)]
    for readings in (_READINGS, ("from_1",)):
        if fit := [r for r in readings if all(_place(a, c, r) is not None for a, c in pairs)]:
            return tuple(fit)
    return _READINGS


def letter_of(answer: Any, choices: list[str], readings: Sequence[str]) -> str:
    places = {reading: _place(_text(answer), choices, reading) for reading in readings}
    letters = {reading: LETTERS[place] for reading, place in places.items() if place is not None}
    if not letters:
        raise InputError(
            f"the answer {answer!r:.60} names none of the {len(choices)} choices. Give a letter, a "
            "choice's text or its place, and the same kind in every row. If these are no "
            "choices, set data.choice_keys=[]."
        )
    if len(set(letters.values())) > 1:
        ways = " or ".join(
            f"{letter} (data.choice_answer={way})" for way, letter in letters.items()
        )
        raise InputError(f"the answer {answer!r:.60} is ambiguous: it may be {ways}. Set one.")
    return next(iter(letters.values()))
