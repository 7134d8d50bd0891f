"""Reads the documents that an agent searches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.core.text import read_text
from etude.data.files import read_chunks

_TEXT = ("text", "contents", "content", "body", "passage", "document")
_PLAIN = (".txt", ".md")


@dataclass(frozen=True)
class Document:
    text: str
    title: str = ""
    url: str = ""
    id: str = ""

    @property
    def label(self) -> str:
        return self.url or self.title or self.id

    def passages(self, most: int) -> Iterator["Document"]:
        """Yield parts of about equal length, each of at most `most` words."""
        words = self.text.split()
        size = math.ceil(len(words) / math.ceil(len(words) / most))
        for start in range(0, len(words), size):
            yield Document(" ".join(words[start : start + size]), self.title, self.url, self.id)


def document_of(row: dict[str, Any]) -> Document:
    """Raise a LookupError if the row has no column for the text."""
    cells = {
        str(name).strip().lower(): "" if cell is None else str(cell).strip()
        for name, cell in dict(row).items()
    }
    column = next((name for name in _TEXT if name in cells), "text")
    text, title = cells[column], cells.get("title", "")
    first, _, rest = text.partition("\n")
    if column == "contents" and rest and first[:1] == first[-1:] == '"':  # Search-R1's corpus
        text, title = rest, title or first.strip('"')
    return Document(text, title, cells.get("url", ""), cells.get("id", ""))


def read_documents(name: str) -> list[Document]:
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"agent.search.path: there is no file or folder {path}. Check the path.")
    if path.is_dir():
        files = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
        found = [
            Document(read_text(path / file).strip(), file.as_posix())
            for file in files
            if file.suffix.lower() in _PLAIN and not any(part[0] == "." for part in file.parts)
        ]
    elif path.suffix.lower() in _PLAIN:
        found = [Document(read_text(path).strip(), path.name)]
    else:
        found = list(_rows(path))
    if not (found := [document for document in found if document.text]):
        raise InputError(
            f"agent.search.path: {path} holds no documents. Give a data file with a column "
            "`text`, or a folder of .txt and .md files."
        )
    return found


def _rows(path: Path) -> Iterator[Document]:
    count = 0
    for chunk in read_chunks(path, None, (*_TEXT, "title", "url", "id")):
        for index, row in enumerate(chunk.rows()):
            count += 1
            try:
                yield document_of({"id": count} | row)
            except LookupError:
                raise InputError(
                    f"{chunk.where(index)} has no text to search, only {', '.join(row)}. Name "
                    f"that column one of: {', '.join(_TEXT)}."
                ) from None
