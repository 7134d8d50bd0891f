"""Problems for a language model: what the rest of Etude uses of `problems/`."""

from typing import Any

from etude.data.problems.cells import answers_of
from etude.data.problems.config import DataConfig
from etude.data.problems.layout import find_layout
from etude.data.problems.messages import Prompt
from etude.data.problems.reader import Problem, Reader
from etude.data.problems.splits import (
    Splits,
    absolute_paths,
    is_lone_file,
    load_splits,
)
from etude.data.problems.wording import (
    as_text,
    fill_template,
    for_model,
    is_templated,
    template_fields,
)

__all__ = [
    "DataConfig",
    "Problem",
    "Prompt",
    "Splits",
    "absolute_paths",
    "answers_of",
    "as_text",
    "fill_template",
    "for_model",
    "is_templated",
    "load_splits",
    "problem_of",
    "prompt_of",
    "template_fields",
]


def problem_of(row: dict[str, Any], config: DataConfig) -> Problem:
    """Build the problem of a row that is given to `predict`, which needs only the prompt."""
    layout = find_layout([row], config, None, lone_file=is_lone_file(config))
    reader = Reader(layout, config, replies=False)
    return reader.problem(row, reader.question(row, None), None, "the prompt")


def prompt_of(row: dict[str, Any], key: str | None) -> Prompt:
    """Return the prompt of a single row, from the column `key` or a usual one."""
    return problem_of(row, DataConfig(prompt_key=key)).prompt
