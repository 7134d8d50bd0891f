"""Ways to find the answer in a completion."""

import re
from collections.abc import Callable

from etude.core.errors import InputError, suggest

Extractor = Callable[[str], str | None]
# A minus sign counts only where it can't be a subtraction, and a comma only between thousands.
NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def _last_match(pattern: re.Pattern[str]) -> Extractor:
    def extract(text: str) -> str | None:
        found = [match[min(1, pattern.groups)] for match in pattern.finditer(text)]
        return found[-1] if found else None

    return extract


def boxed(text: str) -> str | None:
    """Return what is inside the last \\boxed{...}, braces and all."""
    _, marker, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if marker else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:index]
    return None


_answer_tag = _last_match(re.compile(r"<answer>(.*?)</answer>", re.DOTALL))
_hashes = _last_match(re.compile(r"####(.*)"))

EXTRACTORS: dict[str, Extractor] = {
    "auto": lambda text: _answer_tag(text) or boxed(text) or _hashes(text) or text,
    "whole": lambda text: text,
    "last_number": _last_match(NUMBER),
    "last_line": _last_match(re.compile(r"\S.*")),
    "boxed": boxed,
    "answer_tag": _answer_tag,
    "hashes": _hashes,
}


def find_extractor(name: str) -> Extractor:
    """Return a named way, or one that takes the last match of a regular expression."""
    if name in EXTRACTORS:
        return EXTRACTORS[name]
    if re.fullmatch(r"[\w-]*", name):
        raise InputError(f"reward.extract={name} is unknown. {suggest(name, EXTRACTORS)}")
    try:
        return _last_match(re.compile(name))
    except re.error as error:
        raise InputError(
            f"reward.extract={name} is a broken regular expression: {error}."
        ) from None
