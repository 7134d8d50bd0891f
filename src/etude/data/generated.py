"""Rows from reasoning-gym's procedural tasks."""

import dataclasses
from typing import Any

from etude.core.errors import InputError, first_line, require, suggest
from etude.data.rows.table import Chunk, Listed


def generate_rows(task: str, options: dict[str, Any], size: int) -> Chunk:
    """Return a task's problems. They don't depend on the run's seed, so runs can be compared."""
    gym = require("reasoning_gym", "tasks")
    known = gym.factory.DATASETS
    if task not in known:
        raise InputError(
            f"data.task={task}: reasoning-gym has no such task. {suggest(task, known)}"
        )
    accepted = [field.name for field in dataclasses.fields(known[task][1])]
    for name in options.keys() - set(accepted):
        raise InputError(
            f"data.kwargs.{name}: {task} has no such setting. {suggest(name, accepted)}"
        )
    try:
        problems = gym.create_dataset(task, **{"seed": 0, "size": size} | options)
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"data.kwargs: {task} refuses them ({first_line(error)}).") from None
    rows = list(problems)
    return Listed(task, "problem", range(1, len(rows) + 1), 0, rows)
