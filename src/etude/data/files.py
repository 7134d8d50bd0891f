"""Reads the rows of JSON Lines and Parquet files, each with where it stands."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, first_line, require, suggest
from etude.core.text import read_text

Rows = Iterator[tuple[str, dict[str, Any]]]


def read_rows(path: Path) -> Rows:
    """Yield ("FILE, line N", row). The first bytes tell the format, not the name."""
    if not path.is_file():
        beside = path.parent.iterdir() if path.parent.is_dir() else ()
        hint = suggest(path.name, [other.name for other in beside if other.is_file()])
        hint = hint if hint.startswith("Did") else "Give a JSON Lines or Parquet file."
        raise InputError(f"There is no data file {path}. {hint}")
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check its permissions.") from None
    return _parquet(path) if is_parquet or path.suffix.lower() == ".parquet" else _json_lines(path)


def _json_lines(path: Path) -> Rows:
    # Not splitlines(): JSON text may hold U+2028 and its kin unescaped.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        # Files that were joined with `cat` have byte-order marks in the middle.
        if not (line := line.strip().strip("\ufeff\x1a")):
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", first_line(error))
            raise InputError(
                f"{where} is not valid JSON ({reason}, column {getattr(error, 'colno', 1)}). Each "
                'line must be one object, such as {"prompt": "1 + 1?", "answer": "2"}.'
            ) from None
        if not isinstance(row, dict):
            raise InputError(
                f"{where} holds a {type(row).__name__}. Write one object on each line, such as "
                '{"prompt": "1 + 1?", "answer": "2"}.'
            )
        yield where, row


def _parquet(path: Path) -> Rows:
    arrow, parquet = require("pyarrow", "llm"), require("pyarrow.parquet", "llm")
    try:
        rows = parquet.ParquetFile(path).read().to_pylist()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is not a whole Parquet file ({first_line(error)}). Export or copy it again."
        ) from None
    for number, row in enumerate(rows, start=1):
        yield f"{path}, row {number}", row
