"""Reads CSV and TSV as spreadsheets save them."""

import ast
import csv
import io
import itertools
import json
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.console import warn
from etude.core.errors import InputError
from etude.data.rows.table import Chunk, Row
from etude.data.rows.text import LONGEST, PIECE, too_long, whole_lines

_TITLE_LINES = 50
_TOTALS = ("total", "totals", "grand total", "sum")
_LISTS = ("answers", "solutions")


@dataclass
class CsvRows(Chunk):
    cells: dict[str, Sequence[str]]
    delimiter: str

    def row(self, index: int) -> Row:
        return {name: _cell(name, column[index]) for name, column in self.cells.items()}

    def rows(self) -> list[Row]:
        return [self.row(index) for index in range(len(self))]

    def columns(self, names: Sequence[str]) -> list[list[Any]]:
        return [
            [text if text[:1] != "[" else _cell(name, text) for text in self.cells[name]]
            if name in self.cells
            else [None] * len(self)
            for name in names
        ]

    def content(self) -> bytes:
        return "\0".join(itertools.chain(self.cells, *self.cells.values())).encode()


def parse_literal(value: Any) -> Any:
    """Return the list or dict that a text spells, in JSON or as Python prints it, or else it."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _cell(name: str, text: str) -> Any:
    """Only messages and lists of answers are parsed: "[0, 1]" may well be an interval."""
    if text[:1] != "[" or not isinstance(items := parse_literal(text), list) or not items:
        return text
    messages = all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)
    answers = name.lower() in _LISTS and all(isinstance(item, str) for item in items)
    return items if messages or answers else text


def _plain(cell: str) -> str:
    return cell.strip('\ufeff" \t\xa0').lower()


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    """Return the header's line and delimiter: the first with most known names, else the widest."""
    found = []
    for delimiter in "\t,;|" if {".tsv", ".txt"} & {*path.suffixes} else ",;\t|":
        for number, line in enumerate(lines):
            cells = list(filter(None, map(_plain, line.rstrip("\n").split(delimiter))))
            if cells and not line.lower().startswith("sep="):
                names = len(set(cells).intersection(known))
                rank = (names, len(cells) > 1, -number, len(cells))
                found.append((rank, number, delimiter))
    return max(found, key=operator.itemgetter(0))[1:] if found else (len(lines), ",")


def is_table(path: Path, start: str, known: Collection[str]) -> bool:
    """Tell a table from prose, in which a column's name may well stand between two commas."""
    lines = [line for line in start.split("\n") if line.strip()][:_TITLE_LINES]
    if not lines or all("\t" in line.strip() for line in lines):
        return True
    number, delimiter = _find_header(path, lines, known)
    cells = [_plain(cell) for line in lines[number : number + 1] for cell in line.split(delimiter)]
    names = len(set(cells).intersection(known))
    return names > 1 or (names == 1 and (not number or (delimiter == "\t" and len(cells) > 1)))


def read_csv(path: Path, pieces: Iterator[str], known: Collection[str]) -> Iterator[Chunk]:
    """Rows are numbered as a spreadsheet shows them."""
    csv.field_size_limit(max(LONGEST, csv.field_size_limit()))
    blocks = (
        block.replace("\ufeff", "").replace("\x1a", "") for _, block in whole_lines(path, pieces)
    )
    lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
    top = list(itertools.islice(lines, _TITLE_LINES))
    skipped, delimiter = _find_header(path, [line[:PIECE] for line in top], known)
    if not (top := top[skipped:]):
        return
    padded = f"{delimiter} " in top[0]
    reader = csv.reader(
        itertools.chain(top, lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    records: list[list[str]] = []
    done, wanted, last = skipped, 16, None
    try:
        header = next(reader)
        names, done = _names(path, header), done + 1
        while True:
            records = []
            records.extend(itertools.islice(reader, wanted))  # keeps those before an error
            if not records:
                break
            numbers = range(done + 1, done + len(records) + 1)
            chunk = _chunk(path, header, names, records, numbers, delimiter)
            done += len(records)
            wanted = min(1000, 1 + PIECE * len(records) // (1 + chunk.size))
            if len(chunk):
                yield (last := chunk)
    except csv.Error as error:
        where = f"{path}, row {done + len(records) + 1}"
        if "field limit" in str(error):
            raise too_long(f"{where} has an unclosed quote, or") from None
        raise InputError(
            f"{where} has a quote that is not closed where its cell ends. Put the whole cell in "
            'quotes, and write each quote inside it as "".'
        ) from None
    if last and _plain(next(iter(last.cells.values()))[-1]).rstrip(":") in _TOTALS:
        warn(f"{last.where(-1)} looks like a total, and is read as a problem. Remove it if it is.")


def _names(path: Path, header: list[str]) -> list[str]:
    names = [name.strip() for name in header]
    seen = set()
    for name in filter(None, names):
        if name.lower() in seen:
            raise InputError(f"{path} has two columns named '{name}'. Rename or remove one.")
        seen.add(name.lower())
    return names


def _chunk(
    path: Path,
    header: list[str],
    names: list[str],
    records: list[list[str]],
    numbers: Sequence[int],
    delimiter: str,
) -> CsvRows:
    width = max(index for index, name in enumerate(names) if name) + 1
    joined = list(map(str.strip, map("".join, records)))
    if set(map(len, records)) != {width} or not all(joined) or header in records:
        kept = [i for i, record in enumerate(records) if joined[i] and record != header]
        for i in kept:
            if "".join(records[i][width:]).strip() or len(records[i]) == 1 < width:
                raise InputError(
                    f"{path}, row {numbers[i]} has {len(records[i])} cells, and the header has "
                    f"{width}. Put quotes around a cell that holds {delimiter!r} or a line break, "
                    "and remove lines that are not rows."
                )
        records = [(records[i] + [""] * width)[:width] for i in kept]
        numbers = [numbers[i] for i in kept]
    columns = zip(names, zip(*records, strict=True), strict=False)
    cells: dict[str, Sequence[str]] = {name: column for name, column in columns if name}
    if any(name != name.strip() for name in header):  # the whole file is padded, then
        cells = {name: [cell.strip() for cell in column] for name, column in cells.items()}
    return CsvRows(str(path), "row", numbers, sum(map(len, joined)), cells, delimiter)
