"""Reads text files however an editor or a shell saved them."""

import codecs
from pathlib import Path

from etude.core.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """Return a file's text with "\\n" line ends. It is UTF-8 unless a byte-order mark differs."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not valid {encoding.removesuffix('-sig').upper()}. "
            "Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is binary, or UTF-16 without a mark. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
