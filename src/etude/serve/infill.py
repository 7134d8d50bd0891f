"""Turns an editor's fill-in-the-middle prompt into the tokens that this model expects."""

import copy
from dataclasses import dataclass
from typing import Any

from etude.core.errors import InputError

# The marks before the prefix, the suffix and the middle: of Qwen, StarCoder and DeepSeek.
SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)
_AFTER_A_FILE = ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<file_sep>")
_CHARACTERS_IN_A_TOKEN = 32  # at most, so that a huge file is not tokenised only to be cut


@dataclass(frozen=True)
class Gap:
    prefix: str
    suffix: str | None = None
    """None for a prompt that is simply continued."""
    others: str = ""
    """What comes before the file, such as other files between their own marks."""


def read_gap(prompt: str, suffix: str | None = None) -> Gap:
    if suffix:
        return Gap(prompt, suffix)
    for opening, hole, closing in SPELLINGS:
        others, _, rest = prompt.removesuffix(closing).partition(opening)
        if prompt.endswith(closing) and hole in rest:
            return Gap(*rest.partition(hole)[::2], others)
    return Gap(prompt)


class Infill:
    """One thread may use it. A model without marks of its own continues the prefix."""

    def __init__(self, tokenizer: Any, room: int) -> None:
        self._tokenizer, self._room = copy.deepcopy(tokenizer), room
        added = tokenizer.added_tokens_decoder
        known = {token.content: number for number, token in added.items()}
        own = (marks for marks in SPELLINGS if known.keys() >= set(marks))
        self.marks: list[int] = [known[mark] for mark in next(own, ())]
        ending = {mark for marks in (*SPELLINGS, _AFTER_A_FILE) for mark in marks}
        self.endings = {n for n, token in added.items() if token.special or token.content in ending}
        """The tokens that are no part of a file."""
        first = tokenizer("x")["input_ids"][:1]
        self._start: list[int] = first if first == [tokenizer.bos_token_id] else []
        if room <= len(self._start) + len(self.marks):
            raise InputError(f"A prompt may have only {room} tokens. Raise data.max_prompt_tokens.")

    def _encode(self, text: str, *, code: bool) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": code, "verbose": False}
        return list(self._tokenizer(text, **options)["input_ids"])

    def tokens(self, gap: Gap) -> list[int]:
        """Keep what is nearest to the cursor. The suffix has a claim to a quarter of the room."""
        marks = self.marks if gap.suffix is not None else []
        room = self._room - len(self._start) - len(marks)
        most = room * _CHARACTERS_IN_A_TOKEN
        prefix = self._encode(gap.prefix[-most:], code=gap.suffix is not None)
        suffix = self._encode((gap.suffix or "")[:most], code=True) if marks else []
        suffix = suffix[: max(room // 4, room - len(prefix))]
        prefix = _last(prefix, room - len(suffix))
        others = self._encode(gap.others[-most:], code=False) if marks else []
        others = _last(others, room - len(suffix) - len(prefix))
        if marks:
            return [*self._start, *others, marks[0], *prefix, marks[1], *suffix, marks[2]]
        start = [] if prefix[:1] == self._start else self._start
        return start + prefix or self._encode("\n", code=True)


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(0, len(tokens) - count) :]
