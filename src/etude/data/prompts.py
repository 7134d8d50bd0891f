"""Turns rows into problems, and holds some of them out."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat

from etude.core.config import Config
from etude.core.errors import InputError, suggest
from etude.core.seeds import Split
from etude.data.files import read_rows
from etude.data.generated import generate_rows

Prompt = str | list[dict[str, Any]]
_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "instruction", "query", "input")
_ANSWER_COLUMNS = (
    *("answer", "answers", "ground_truth", "reward_model.ground_truth"),
    *("solution", "solutions", "target", "label", "output"),
)
_FIELD = re.compile(r"(?<![\w{])\{([A-Za-z_][\w.]*)\}|(?<=\w)\{(prompt)\}")
_MISSING = object()


class DataConfig(Config):
    path: str | None = None
    """A JSON Lines or Parquet file of problems."""
    task: str | None = None
    """Or the name of a reasoning-gym task."""
    kwargs: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    """That task's settings."""
    size: int = Field(5000, ge=1)
    """How many problems the task generates."""
    prompt_key: str | None = None
    """The column of text or chat messages; null looks for the usual names."""
    answer_key: str | None = None
    """The column of right answers; null looks for the usual names. Dots reach into a column."""
    system_prompt: str | None = None
    """Goes before each prompt that has no system message."""
    template: str | None = None
    """Wraps the last user message: {prompt} is its text, and {name} is any other column."""
    chat: bool = True
    """Use the model's chat template, if it has one. false is for text that already has it."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Longer prompts are dropped and counted; null is whatever leaves the model room to answer."""
    held_out: NonNegativeFloat | Literal["all"] = 0.1
    """Prompts to evaluate on: a share (up to 1,000), a count or all. Half as many validate."""


@dataclass(frozen=True)
class Problem:
    where: str
    prompt: Prompt
    """With the template applied."""
    row: dict[str, Any]
    """The original columns, with `prompt` and `answer` set to the chosen ones."""
    images: tuple[bytes, ...] = ()
    """Image files, one for each {"type": "image"} part of the prompt's messages."""
    reply: dict[str, Any] | None = None
    """The assistant's message that follows the prompt, to fine-tune on."""


def load_problems(config: DataConfig) -> list[Problem]:
    if config.path is None and config.task is None:
        raise InputError(
            "There are no prompts. Set data.path to a JSON Lines or Parquet file, or data.task to "
            "a reasoning-gym task."
        )
    if config.path is not None:
        rows = list(read_rows(Path(config.path).expanduser()))
    else:
        rows = list(generate_rows(str(config.task), config.kwargs, config.size))
    if not rows:
        raise InputError(f"{config.path} has no rows. Write one problem on each line.")
    columns = list(dict.fromkeys(name for _, row in rows for name in row))
    source = config.path or config.task
    prompt_key = _column(rows, columns, "prompt_key", config.prompt_key, _PROMPT_COLUMNS)
    answer_key = _column(rows, columns, "answer_key", config.answer_key, _ANSWER_COLUMNS)
    if prompt_key is None:
        raise InputError(
            f"{source} has no column that looks like a prompt. Set data.prompt_key to one of: "
            f"{', '.join(columns)}."
        )
    problems = []
    for where, row in rows:
        try:
            prompt = _read_prompt(_cell(row, prompt_key), prompt_key)
            answer = _cell(row, answer_key) if answer_key else _MISSING
            row = row | {"prompt": prompt} | ({} if answer is _MISSING else {"answer": answer})
            problems.append(Problem(where, fill_template(config.template, prompt, row), row))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    return problems


def _cell(row: Any, key: str) -> Any:
    """Look a column up, ignoring case and spaces around its name if need be."""
    if not isinstance(row, dict):
        return _MISSING
    if key in row:
        return row[key]
    for name, value in row.items():
        if name.strip().lower() == key.lower():
            return value
    outer, dot, inner = key.partition(".")
    return _cell(_cell(row, outer), inner) if dot else _MISSING


def _column(
    rows: list[Any], columns: list[str], setting: str, given: str | None, usual: Sequence[str]
) -> str | None:
    plain = {name.strip().lower() for name in columns}
    for key in [given] if given else usual:
        possible = {key.lower(), key.lower().partition(".")[0]} & plain
        if possible and any(_cell(row, key) is not _MISSING for _, row in rows):
            return key
    if given:
        raise InputError(
            f"data.{setting}={given}: no row has that column. {suggest(given, columns)}"
        )
    return None


def prompt_of(row: dict[str, Any], key: str | None) -> Prompt:
    """Return the prompt of a single row, from the column `key` or a usual one."""
    names = (name for name in (key, *_PROMPT_COLUMNS) if name and _cell(row, name) is not _MISSING)
    name = next(names, "prompt")
    return _read_prompt(_cell(row, name), name)


def _read_prompt(value: Any, key: str) -> Prompt:
    if value is _MISSING or value is None or (isinstance(value, str) and not value.strip()):
        raise InputError(f"'{key}' is missing or empty. Fill it in, or remove the row.")
    if isinstance(value, str):
        return _valid_text(value)
    shape = f"""'{key}' must be text, or a list of {{"role": ..., "content": TEXT}} messages."""
    if not isinstance(value, list) or not value:
        raise InputError(shape)
    messages = []
    for message in value:
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list) and all(isinstance(_cell(p, "text"), str) for p in content):
            content = "".join(_cell(part, "text") for part in content)
        if not isinstance(content, str) or not isinstance(message.get("role"), str):
            raise InputError(shape)
        present = {name: item for name, item in message.items() if item is not None}
        messages.append(present | {"content": _valid_text(content)})
    if messages[-1]["role"] == "assistant":
        raise InputError("the messages end with the assistant's reply. Move it to 'answer'.")
    return messages


def _valid_text(text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError("the prompt holds half of a character (a lone surrogate). Remove it.")
    return text


def template_fields(template: str | None) -> set[str]:
    return {match[1] or match[2] for match in _FIELD.finditer(template or "")}


def fill_template(template: str | None, prompt: Prompt, row: dict[str, Any]) -> Prompt:
    """Replace {column}. Other braces, as in \\boxed{} or JSON, stay as they are."""
    if template is None:
        return prompt
    if not template_fields(template):
        raise InputError("data.template leaves the problem out. Put {prompt} where it belongs.")
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if (cell := text if name == "prompt" else _cell(row, name)) is _MISSING:
            raise InputError(
                f"data.template names the missing column '{name}'. {suggest(name, row)}"
            )
        return str(cell)

    filled = _FIELD.sub(value, template)
    return filled if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": filled}]


def for_model(prompt: Prompt, system_prompt: str | None, chat: bool) -> Prompt:
    """Add the system prompt. Return messages for a chat model, and plain text for any other."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system_prompt and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    return messages if chat else "\n\n".join(message["content"] for message in messages)


def answers_of(row: dict[str, Any]) -> list[str]:
    """Return a row's right answers as text. 0 is an answer; null, NaN and "" are not."""
    value, answers = row.get("answer"), []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, float) and math.isfinite(item):
            answers.append(format(Decimal(repr(item)).normalize(), "f"))
        elif not isinstance(item, float | dict | None):
            answers.append(str(item).rpartition("####")[2].strip())  # GSM8K's worked solutions
    return [answer for answer in answers if answer]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def fingerprint(problems: Iterable[Problem]) -> str:
    """Hash what the rows say, so that saving the same file another way is no change."""
    return _digest([_digest(problem.row) for problem in problems])


def split_problems(
    problems: list[Problem], held_out: float | Literal["all"]
) -> dict[Split, list[Problem]]:
    """Split by a hash of the prompt: no prompt is on two sides, and no setting has a say."""
    ids = [_digest(for_model(problem.row["prompt"], None, chat=True)) for problem in problems]
    first = dict(zip(reversed(ids), reversed(problems), strict=True))
    order = sorted(first)
    if held_out == "all":
        test = len(order)
    else:
        test = int(held_out) if held_out >= 1 else min(math.ceil(held_out * len(order)), 1000)
    validation = min(math.ceil(test / 2), max(0, len(order) - test - 1))
    kept_back = set(order[: test + validation])
    return {
        "train": [p for p, id_ in zip(problems, ids, strict=True) if id_ not in kept_back],
        "validation": [first[id_] for id_ in order[test : test + validation]],
        "test": [first[id_] for id_ in order[:test]],
    }
