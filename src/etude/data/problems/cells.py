"""Finds a row's cells by name, and reads answers."""

import math
import re
from decimal import Decimal
from typing import Any

from etude.core.errors import InputError
from etude.data.rows.csv_files import parse_literal

MISSING: Any = object()
# Wide digits and signs, the minus sign and unbreakable spaces. NFKC would also turn 10² into 102.
_TYPED = {wide: chr(wide - 0xFEE0) for wide in range(0xFF0C, 0xFF1A)}
_TYPED |= {0x2212: "-", 0xA0: " ", 0x202F: " "}
_LOST = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#{4,})|-?\d[.,]\d{5}E\+[1-9]\d")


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
    """Undo what saving a table does to a number. Other answers stay as they are."""
    number = text.translate(_TYPED).strip()
    if _LOST.fullmatch(number):
        raise InputError(
            f"the answer {text} is a spreadsheet's error, or a number that it rounded. Write the "
            "answer in full, in a cell that is formatted as text."
        )
    if mark == "," and re.fullmatch(r"-?(\d+|\d{1,3}([. ]\d{3})+)(,\d+)?(E[+-]\d\d)?", number):
        number = re.sub("[. ]", "", number).replace(",", ".")
    elif mark is None and delimiter != "," and re.fullmatch(r"-?[\d. ]*\d,\d+(E[+-]\d\d)?", number):
        raise InputError(
            f"the answer {text} may have a decimal comma. Set 'data.decimal_mark=,' if it has, or "
            "'data.decimal_mark=.' to keep it as it is."
        )
    elif re.fullmatch(r"-?\d{1,3}(,\d{3})+\.\d+", number):
        number = number.replace(",", "")
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]\d\d", number):
        return format(Decimal(number).normalize(), "f")
    return number.removesuffix(".0") if re.fullmatch(r"-?\d+(\.\d+)?", number) else text
