"""Ends a completion at a piece of text, while its tokens stay as they were sampled."""

from collections.abc import Iterable, Sequence
from typing import Any


def spelt(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


class Stops:
    """Stop strings. One may be the text of a special token."""

    def __init__(self, tokenizer: Any, *given: str | Iterable[str] | None) -> None:
        listed = ([each] if isinstance(each, str) else each or () for each in given)
        self.texts = tuple(dict.fromkeys(text for some in listed for text in some if text))
        self._tokenizer = tokenizer
        self._tail = 2 + max((len(text.encode(errors="replace")) for text in self.texts), default=0)

    def __bool__(self) -> bool:
        return bool(self.texts)

    def __call__(self, tokens: list[int]) -> bool:
        said = spelt(self._tokenizer, tokens[-self._tail :])
        return any(text in said for text in self.texts)

    def split(self, text: str) -> tuple[str, str]:
        """Return what comes before the stop string that ends first, and that string."""
        found = [(text.find(each) + len(each), each) for each in self.texts if each in text]
        end, met = min(found, default=(len(text), ""))
        return text[: end - len(met)], met

    def certain(self, text: str) -> str:
        """Return the start of a growing text that no later token can turn into a stop string."""
        text = text.rstrip("\ufffd")  # half of a character
        places = range(max(0, len(text) - self._tail), len(text))
        doubtful = (i for i in places if any(each.startswith(text[i:]) for each in self.texts))
        return text[: next(doubtful, len(text))]
