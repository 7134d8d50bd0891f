"""Reads a text file of any size and encoding in pieces."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from etude.core.console import warn
from etude.core.errors import InputError, first_line
from etude.core.text import find_encoding

LONGEST = 2**25
"""The most characters in a line, a cell or a JSON object."""
PIECE = 2**16


def too_long(where: str) -> InputError:
    return InputError(
        f"{where} is over the limit of {LONGEST:,} characters. Write one problem on each line, "
        "and keep large images in files of their own."
    )


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if packed else path.open("rb")


def read_pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the text with "\\n" line ends, cut anywhere."""
    try:
        encoding = _encoding(path, encoding)
        with io.TextIOWrapper(open_bytes(path), encoding) as file:
            while piece := file.read(PIECE):
                if "\0" in piece:
                    raise InputError(
                        f"{path} holds NUL bytes, so it is binary or damaged. Give JSON Lines, "
                        "JSON, Parquet, CSV or TSV."
                    )
                yield piece
    except UnicodeError:
        name = str(encoding).removesuffix("-sig").upper()
        raise InputError(
            f"{_undecodable(path, str(encoding))}: the text is not valid {name}. Save the whole "
            "file as UTF-8, or name its encoding with data.encoding."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {first_line(error)}. Copy it again.") from None


def _encoding(path: Path, given: str | None) -> str:
    if given:
        return "utf-8-sig" if given == "utf-8" else given
    if (found := find_encoding(lambda: open_bytes(path))) is None:
        raise InputError(
            f"{_undecodable(path, 'utf-8')}: the text is not valid UTF-8, and its encoding can't "
            "be told. Save the file as UTF-8, or set data.encoding, such as cp1252 (Western), "
            "cp1250, cp1251, gbk, shift_jis or mac_roman."
        )
    if found == "cp1252":
        warn(f"{path} is not UTF-8, and is read as Windows-1252. data.encoding names another.")
    return found


def _undecodable(path: Path, encoding: str) -> str:
    line = 1
    # UTF-16 and UTF-32 without a mark fail at once, whatever `errors` is.
    with (
        contextlib.suppress(UnicodeError),
        io.TextIOWrapper(open_bytes(path), encoding, errors="replace") as file,
    ):
        while piece := file.read(PIECE):
            line += piece.partition("\ufffd")[0].count("\n")
            if "\ufffd" in piece:
                break
    return f"{path}, line {line}"


def whole_lines(path: Path, pieces: Iterator[str]) -> Iterator[tuple[range, str]]:
    """Yield blocks that end with a line end, each with the numbers of its lines."""
    begun: list[str] = []
    number, length = 1, 0
    for piece in pieces:
        end = piece.rfind("\n") + 1
        if length + (piece.find("\n") if end else len(piece)) > LONGEST:
            raise too_long(f"{path}, line {number}")
        if end:
            numbers = range(number, number + piece.count("\n"))
            yield numbers, "".join([*begun, piece[:end]])
            number, begun, length = numbers.stop, [], 0
        begun.append(piece[end:])
        length += len(piece) - end
    if length:
        yield range(number, number + 1), "".join([*begun, "\n"])
