"""Reads text files however an editor or a shell saved them."""

import codecs
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

from etude.core.console import warn
from etude.core.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What text in other code pages looks like when it is read as Windows-1252: bytes that it lacks,
# words without a plain letter, capitals and signs inside words, and pieces of UTF-8.
_NOT_WESTERN = re.compile(
    r"\ufffd|[\xc0-\xff]{4}|[\xa1-\xff]{6}|[a-z][À-ÖØ-ÞŠŽŒŸ]|[ÂÃ][\xa0-\xbf]|â€"
    r"|[a-z]{2}[¹³¿¥£¾ƒ†‡ˆ‰‚„][a-z]"  # noqa: RUF001
)


def _marked(start: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)


def find_encoding(opened: Callable[[], IO[bytes]]) -> str | None:
    """Return the encoding of a file that is Unicode or Western text from Windows, or else None."""
    with opened() as file:
        if marked := _marked(start := file.read(4)):
            return marked
        if len(start) == 4 and start.count(0) == 2 and b"\0\0" in (start[::2], start[1::2]):
            return "utf-16-le" if start[0] else "utf-16-be"
        decoder, block, plain = codecs.getincrementaldecoder("utf-8")(), start, True
        try:
            while block:
                if not block.isascii() or decoder.getstate()[0]:
                    plain &= decoder.decode(block).isascii()
                block = file.read(2**20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            if plain and error.object[: error.start].isascii():
                sample = error.object[max(0, error.start - 2) :] + file.read(2**16)
                return None if _NOT_WESTERN.search(sample.decode("cp1252", "replace")) else "cp1252"
    return "utf-8-sig"  # also if only its start is, so that reading it finds the damage


def read_text(path: Path) -> str:
    """Return a file's text with "\\n" line ends."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    encoding = find_encoding(lambda: io.BytesIO(raw)) or "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not valid {encoding.removesuffix('-sig').upper()}. "
            "Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is binary or damaged. Save it as UTF-8 text.")
    if encoding == "cp1252":
        warn(f"{path} is not UTF-8, and is read as Windows-1252. Save it as UTF-8 if it is not.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
