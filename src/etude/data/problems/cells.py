"""Finds a row's cells by name, and reads answers."""

import math
import re
from decimal import Decimal
from typing import Any

from etude.core.errors import InputError
from etude.data.rows.csv_files import parse_literal

MISSING: Any = object()


def cell(row: Any, key: str | None) -> Any:
    """Look a column up, ignoring case and spaces around its name if need be."""
    if key is None or not isinstance(row, dict):
        return MISSING
    if key in row:
        return row[key]
    plain = key.lower()
    for name, value in row.items():
        if name.strip().lower() == plain:
            return value
    outer, dot, inner = key.partition(".")
    return cell(parse_literal(cell(row, outer)), inner) if dot else MISSING


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    return value is MISSING or value is None or (isinstance(value, list) and not value)


def number_text(number: float) -> str:
    return (
        format(Decimal(repr(number)).normalize(), "f") if isinstance(number, float) else str(number)
    )


def answers_of(row: dict[str, Any]) -> list[str]:
    """Return a row's right answers as text. 0 is an answer; null, NaN and "" are not."""
    value, answers = row.get("answer"), []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, float) and math.isfinite(item):
            answers.append(number_text(item))
        elif not isinstance(item, float | dict | None):
            answers.append(str(item).rpartition("####")[2].strip())  # GSM8K's worked solutions
    return [answer for answer in answers if answer]


def spreadsheet_answer(text: str, delimiter: str, mark: str | None) -> str:
    """Undo what saving a table does to a number."""
    if mark == "," and re.fullmatch(r"-?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+)(,\d+)?", text):
        text = re.sub(r"[.\s]", "", text).replace(",", ".")
    elif mark is None and delimiter != "," and re.fullmatch(r"-?[\d.]*\d,\d+", text):
        raise InputError(
            f"the answer {text} may have a decimal comma. Set data.decimal_mark=, if it has, or "
            "data.decimal_mark=. to keep it as it is."
        )
    return text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text
