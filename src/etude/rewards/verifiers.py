"""The built-in rewards. They are called as a user's function is."""

import functools
import logging
import re
import threading
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

from etude.core.console import warn
from etude.core.errors import InputError, require
from etude.data.prompts import answers_of
from etude.rewards.extract import NUMBER
from etude.rewards.reward import Reward

Verdict = dict[str, float]


def _verdict(right: bool) -> Verdict:
    return {"reward": float(right), "success": float(right)}


def _plain(text: str) -> str | Decimal:
    text = " ".join(text.split()).removesuffix(".").casefold()
    padded = text[:1] == "0" and text[1:2].isdigit()  # 007 is a code rather than a number
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) and not padded else text


def vote_key(reward: Reward) -> Hashable | None:
    """Return what a majority vote counts: one value for every spelling of an answer."""
    text = (reward.extracted or "").strip().strip("$")
    letter = re.fullmatch(r"\(?([A-Za-z])[.)]*", text)
    return _plain(letter[1] if letter else text) if text else None


def exact(completion: str, row: dict[str, Any], extracted: str | None) -> Verdict:
    """1 if the answer is a right one, but for case, spacing, a full stop or a number's spelling."""
    return _verdict(extracted is not None and _plain(extracted) in map(_plain, answers_of(row)))


def _time_limit() -> int | None:
    """math-verify keeps time by a signal, which only the main thread can take."""
    return 5 if threading.current_thread() is threading.main_thread() else None


def _parse(text: str) -> list[Any]:
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    parsed = require("math_verify", "math").parse(
        text, fallback_mode="no_fallback", parsing_timeout=_time_limit()
    )
    return list(parsed)


@functools.lru_cache(maxsize=4096)
def parse_reference(answer: str) -> list[Any]:
    return _parse(
        answer if "\\boxed" in answer or "$" in answer.lstrip("$") else f"${answer.lstrip('$')}$"
    )


def math(completion: str, row: dict[str, Any], extracted: str | None) -> Verdict:
    """1 if math-verify finds the answer equal to a right one. What doesn't parse equals nothing."""
    references = [parsed for answer in answers_of(row) if (parsed := parse_reference(answer))]
    if not references:
        warn(f"The answer {row['answer']!r} to {row['prompt']!r:.80} is not maths, so it scores 0.")
    if extracted is None or not references:
        return _verdict(False)
    # A bare expression is read as a reference is. In prose, math-verify looks for the answer.
    bare = not re.search(r"(?<![\\A-Za-z])[A-Za-z]{3}|\n", extracted)
    found = (bare and parse_reference(extracted)) or _parse(extracted)
    verify = functools.partial(require("math_verify", "math").verify, timeout_seconds=_time_limit())
    return _verdict(bool(found) and any(verify(reference, found) for reference in references))


def task(completion: str, row: dict[str, Any], extracted: str | None) -> Verdict:
    """The score of the reasoning-gym task that made the row, which may give partial credit."""
    score = float(_task_scorer(row["metadata"]["source_dataset"])(extracted, row))
    return {"reward": score, "success": float(score == 1)}


@functools.cache
def _task_scorer(name: str) -> Any:
    return require("reasoning_gym", "tasks").get_score_answer_fn(name)


def require_usable(function: Any, rows: list[tuple[str, dict[str, Any]]], generated: bool) -> None:
    """Refuse, before training, the rows that a built-in reward can't score."""
    slow_parses = 200  # each takes milliseconds; later rows are reported when they come up
    if function is math:
        require("math_verify", "math")
    if function is task and not generated:  # some scorers evaluate a row's text as Python
        raise InputError("reward.name=task goes with data.task. For a file, use exact or math.")
    for where, row in rows if function in (exact, math) else ():
        if not (answers := answers_of(row)):
            raise InputError(
                f"{where} has no answer to compare with. Fill it in, set data.answer_key (the "
                f"columns are {', '.join(row)}), or use a reward function of your own."
            )
        if function is math and slow_parses and not NUMBER.fullmatch(answers[0]):
            slow_parses -= 1
            if not any(map(parse_reference, answers)):
                raise InputError(
                    f"{where}: math-verify can't parse the answer {answers[0]!r}. Correct it, or "
                    "use reward.name=exact."
                )
