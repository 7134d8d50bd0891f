"""Tells a data file's format, and reads its rows."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from etude.core.errors import InputError
from etude.data.rows import json_files
from etude.data.rows.csv_files import is_table, read_csv
from etude.data.rows.parquet_files import read_parquet
from etude.data.rows.plain_files import read_plain
from etude.data.rows.table import Chunk
from etude.data.rows.text import read_pieces

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BLANK = " \t\n\ufeff"


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_chunks(path: Path, encoding: str | None, known: Collection[str]) -> Iterator[Chunk]:
    """Yield a file's rows. Its start tells the format before its name does.

    Args:
        known: Names of columns in lower case, by which a header is told from a title above it.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check its permissions.") from None
    suffix = suffix_of(path)
    if magic == b"PAR1" or suffix == ".parquet":
        return read_parquet(path)
    if magic in _WORKBOOKS:
        raise InputError(f"{path} is a workbook or an archive. Save it as CSV UTF-8, or unpack it.")
    rest = read_pieces(path, encoding)
    top = list(itertools.islice(rest, 2))
    pieces, start = itertools.chain(top, rest), "".join(top).lstrip(_BLANK)
    if start[:1] == "{" and (
        suffix not in (".csv", ".tsv", ".txt") or start[1:].lstrip()[:1] == '"'
    ):
        spans = _spans_lines(path, start, known)
        return (json_files.read_objects if spans else json_files.read_lines)(path, pieces)
    if start[:1] == "[" and (suffix == ".json" or start[1:].lstrip()[:1] in ("{", "]")):
        return json_files.read_list(path, pieces)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_files.read_lines(path, pieces)
    if suffix == ".txt" and not is_table(path, start, known):
        return read_plain(path, pieces)
    return read_csv(path, pieces, known)


def _spans_lines(path: Path, start: str, known: Collection[str]) -> bool:
    """Whether a file that starts with "{" is something other than JSON Lines."""
    line, _, rest = start.partition("\n")
    if rest.strip(_BLANK):
        return line.rstrip()[-1] in "{[," and not line.rstrip().endswith("},")
    try:
        only = json.loads(line)
    except (ValueError, RecursionError):
        return suffix_of(path) == ".json"
    cells = [cell for name, cell in only.items() if name.strip().lower() in known]
    return not any(map(_is_text_or_messages, cells))


def _is_text_or_messages(cell: object) -> bool:
    return isinstance(cell, str) or (isinstance(cell, list) and dict in map(type, cell))


def is_lines_or_parquet(path: Path) -> bool:
    """Go by the name where that is clear, as a model is also used without its data at hand."""
    if suffix_of(path) in (".jsonl", ".ndjson", ".parquet"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256).translate(None, b"\0\xef\xbb\xbf\xff\xfe").lstrip()
    return start.startswith(b"PAR1") or bool(re.match(rb'\{ *"(?!data")', start))
