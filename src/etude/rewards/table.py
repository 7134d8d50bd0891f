"""Scores a Markdown table by its cells, as WideSearch does (arXiv:2508.07999)."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from etude.core.errors import InputError, suggest
from etude.data.prompts import Problem
from etude.rewards.config import PartConfig
from etude.rewards.grader import Case, Grader, now, require_answers
from etude.rewards.services import Judged
from etude.rewards.verifiers import plain, verdict

KEYS = "unique_columns"


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[dict[str, str]]

    def by(self, keys: Sequence[str]) -> dict[tuple[Any, ...], dict[str, str]]:
        """Of rows with the same keys, the first counts."""
        return {tuple(plain(row[key]) for key in keys): row for row in reversed(self.rows)}


def _cells(line: str) -> list[str]:
    inside = re.sub(r"^\||(?<!\\)\|$", "", line)
    return [cell.replace("\\|", "|").strip().strip("*`") for cell in re.split(r"(?<!\\)\|", inside)]


def _column(name: str) -> str:
    return "".join(name.casefold().split())


def read_table(text: str) -> Table | None:
    """Return the last table after any thinking. Missing cells are empty."""
    lines = [line.strip() for line in text.rpartition("</think>")[2].splitlines()]
    if not (rules := [i for i in range(1, len(lines)) if _is_rule(lines[i])]):
        return None
    columns, rows = list(map(_column, _cells(lines[rules[-1] - 1]))), []
    for line in lines[rules[-1] + 1 :]:
        if "|" not in line:
            break
        rows.append(dict(zip(columns, [*_cells(line), *[""] * len(columns)], strict=False)))
    return Table(list(dict.fromkeys(columns)), rows)


def _is_rule(line: str) -> bool:
    return "|" in line and all(re.fullmatch(r":?-+:?", cell) for cell in _cells(line))


def _keys(problem: Problem, wanted: Table) -> list[str]:
    firsts = (wanted.columns[:count] for count in range(1, len(wanted.columns)))
    distinct = (some for some in firsts if len(wanted.by(some)) == len(wanted.rows))
    named = problem.row.get(KEYS) or next(distinct, wanted.columns)
    keys = [_column(str(key)) for key in (named if isinstance(named, list) else [named])]
    for key in (key for key in keys if key not in wanted.columns):
        raise InputError(
            f"{problem.where}: {KEYS} names '{key}', which the answer's table lacks. "
            + (suggest(key, wanted.columns) or "Name its columns, in a list.")
        )
    return keys


class _Cells(Judged):
    """Asks about the cells that differ, one after another, on the judge's threads."""

    def grade(self, case: Case) -> Any:
        return _score(case, lambda case: bool(Judged.grade(self, case)["reward"]))


def _score(case: Case, judge: Callable[[Case], bool] | None = None) -> dict[str, float]:
    problem, answers = case.problem, require_answers(case.problem)

    def is_right(question: Any, given: str, right: list[str]) -> bool:
        if plain(given) in map(plain, right):
            return True
        asked = Problem(problem.where, question, problem.row | {"answer": right})
        return bool(judge and given and any(right) and judge(Case(given, asked, given)))

    if (wanted := read_table(answers[0])) is None:
        return verdict(is_right(problem.prompt, case.extracted or "", answers))
    given, keys = read_table(case.completion), _keys(problem, wanted)
    if given is None or not set(wanted.columns) <= set(given.columns):
        return verdict(False)
    found, expected = given.by(keys), wanted.by(keys)
    hits = sum(
        is_right(f"Give '{name}' for {', '.join(row[k] for k in keys)}.", found[key][name], [cell])
        for key, row in expected.items()
        if key in found
        for name, cell in row.items()
    )
    score = 2 * hits / max(1, len(wanted.columns) * (len(found) + len(expected)))
    return {"reward": score, "success": float(score == 1)}


class TableScore(Grader):
    """With `reward.url`, a judge decides on the cells that are not spelt alike."""

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        self._judge = _Cells(config.model_copy(update={"max_score": None})) if config.url else None

    def require_usable(self, problems: Iterable[Problem], generated: bool) -> None:
        for problem in problems:
            if wanted := read_table(require_answers(problem)[0]):
                _keys(problem, wanted)

    def start(self, case: Case) -> Future[Any]:
        return self._judge.start(case) if self._judge else now(lambda: _score(case))

    def close(self) -> None:
        if self._judge:
            self._judge.close()
