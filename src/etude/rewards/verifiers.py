"""Rewards that compare with a right answer. They are called as a user's function is."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Hashable
from decimal import Decimal
from string import punctuation
from typing import Any
from unicodedata import category

from etude.core.errors import require
from etude.data.prompts import answers_of
from etude.rewards.extract import NUMBER
from etude.rewards.reward import NoScore, Reward

Verdict = dict[str, float]


def verdict(right: bool) -> Verdict:
    return {"reward": float(right), "success": float(right)}


def plain(text: str) -> str | Decimal:
    text = " ".join(text.split()).removesuffix(".").casefold()
    padded = text[:1] == "0" and text[1:2].isdigit()  # 007 is a code rather than a number
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) and not padded else text


def vote_key(reward: Reward) -> Hashable | None:
    """Return what a majority vote counts: one value for every spelling of an answer."""
    text = (reward.extracted or "").strip().strip("$")
    letter = re.fullmatch(r"\(?([A-Za-z])[.)]*", text)
    return plain(letter[1] if letter else text) if text else None


def _references(row: dict[str, Any]) -> list[str]:
    if not (answers := answers_of(row)):
        raise NoScore("The row has no answer to compare with.")
    return answers


def exact(completion: str, row: dict[str, Any], extracted: str | None) -> Verdict:
    """1 if the answer is a right one, but for case, spacing, a full stop or a number's spelling."""
    references = _references(row)
    return verdict(extracted is not None and plain(extracted) in map(plain, references))


def _words(text: str) -> Counter[str]:
    kept = (c for c in text.casefold() if not (c in punctuation or category(c).startswith("P")))
    words = "".join(kept).split()
    return Counter([word for word in words if word not in ("a", "an", "the")] or words)


def f1(completion: str, row: dict[str, Any], extracted: str | None) -> Verdict:
    """The best overlap in words with a right answer, as SQuAD counts it (arXiv:1606.05250)."""
    found = _words(extracted or "")
    score = max(
        2 * (found & wanted).total() / max(1, found.total() + wanted.total())
        for wanted in map(_words, _references(row))
    )
    return {"reward": score, "success": float(score == 1)}


def _parse(text: str) -> list[Any]:
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    parsed = require("math_verify", "math").parse(
        text, fallback_mode="no_fallback", parsing_timeout=None
    )
    return list(parsed)


@functools.lru_cache(maxsize=4096)
def parse_reference(answer: str) -> list[Any]:
    return _parse(
        answer if "\\boxed" in answer or "$" in answer.lstrip("$") else f"${answer.lstrip('$')}$"
    )


def math(completion: str, row: dict[str, Any], extracted: str | None) -> Verdict:
    """1 if math-verify finds the answer equal to a right one. What doesn't parse equals nothing.

    It may never return, so `maths.Math` calls it in a process that can be ended.
    """
    references = [parsed for answer in _references(row) if (parsed := parse_reference(answer))]
    if not references:
        raise NoScore(f"math-verify can't parse the answer {answers_of(row)[0]!r:.200}.")
    if extracted is None:
        return verdict(False)
    # A bare expression is read as a reference is. In prose, math-verify looks for the answer.
    bare = not re.search(r"(?<![\\A-Za-z])[A-Za-z]{3}|\n", extracted)
    found = (bare and parse_reference(extracted)) or _parse(extracted)
    verify = functools.partial(require("math_verify", "math").verify, timeout_seconds=None)
    return verdict(bool(found) and any(verify(reference, found) for reference in references))


def task(completion: str, row: dict[str, Any], extracted: str | None) -> Verdict:
    """The score of the reasoning-gym task that made the row, which may give partial credit."""
    score = float(_task_scorer(row["metadata"]["source_dataset"])(extracted, row))
    return {"reward": score, "success": float(score == 1)}


@functools.cache
def _task_scorer(name: str) -> Any:
    return require("reasoning_gym", "tasks").get_score_answer_fn(name)
