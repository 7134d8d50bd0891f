"""Finds from a source's columns which of them hold what."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from etude.core.console import warn
from etude.core.errors import InputError, suggest
from etude.data.problems import choices, pictures
from etude.data.problems.cells import MISSING, cell, is_empty
from etude.data.problems.config import DataConfig
from etude.data.problems.wording import template_fields
from etude.data.rows.table import Row

_FIRST_PROMPTS = ("prompt", "question", "problem", "messages", "instruction", "query", "input")
_PROMPTS = (*_FIRST_PROMPTS, "conversations", "conversation", "chosen")
_FIRST_ANSWERS = (
    *("answer", "answers", "ground_truth", "reward_model.ground_truth"),
    *("solution", "solutions", "target", "label", "output"),
)
_ANSWERS = (*_FIRST_ANSWERS, "correct_answer", "answerkey")
_REPLIES = ("messages", "conversations", "completion", "chosen", "output", "response", "solution")
IMAGES = ("images", "image", "image_path", "image_paths", "image_url")
_CHOICES = ("choices", "options")
_LETTER = re.compile(r"\(?[A-Ja-j][.)]?")


@dataclass(frozen=True)
class Layout:
    prompt: str
    answer: str | None
    stored_answer: str | None
    """The answer's column in the fingerprint that stored runs have."""
    replies: tuple[str, ...]
    label: str | None
    """TRL's column that says whether a completion is a good one."""
    input: str | None
    history: str | None
    system: str | None
    tools: str | None
    images: tuple[str, ...]
    choices: tuple[str, ...]
    readings: tuple[str, ...]
    """The ways in which an answer may name its choice."""

    @property
    def reads_beside_the_prompt(self) -> bool:
        return any((self.label, self.input, self.history, self.system, self.tools, self.images))

    @property
    def is_sharegpt(self) -> bool:
        return self.prompt.lower().startswith("conversation")


def known_columns(config: DataConfig) -> set[str]:
    given = (config.prompt_key, config.answer_key, config.reply_key, *config.more_prompts)
    return {*_PROMPTS, *_ANSWERS, *_REPLIES, *(key.lower() for key in given if key)}


class _Columns:
    def __init__(self, rows: Sequence[Row], lenient: bool) -> None:
        self.rows, self.lenient = rows, lenient
        self.names = list(dict.fromkeys(name for row in rows for name in row))
        self.spelt = {name.strip().lower(): name for name in reversed(self.names)}

    def find(self, usual: Sequence[str], test: Callable[[Any], Any] | None = None) -> list[str]:
        """Return those of the names that some row has, if its cell passes the test."""
        return [
            key if key in self.names else self.spelt.get(key.lower(), key)
            for key in usual
            if self.spelt.keys() & {key.lower(), key.lower().partition(".")[0]}
            and any(
                (value := cell(row, key)) is not MISSING and (test is None or test(value))
                for row in self.rows
            )
        ]

    def first(self, *usual: str) -> str | None:
        return next(iter(self.find(usual)), None)

    def given(self, setting: str, keys: Sequence[str | None] | None) -> list[str]:
        for key in filter(None, keys or ()):
            if not self.lenient and not self.find([key]):
                raise InputError(
                    f"data.{setting}={key}: no row has that column. {suggest(key, self.names)}"
                )
        return self.find(list(filter(None, keys or ())))


def find_layout(
    rows: Sequence[Row], config: DataConfig, source: str | None, *, lone_file: bool
) -> Layout:
    """Find the layout of a source's rows, or with no source, of a row that is given to `predict`.

    Args:
        lone_file: The source is one JSON Lines or Parquet file, or a task. Runs are stored that
            were trained on such text without its choices, so those are listed only on request.
    """
    columns = _Columns(rows, lenient=source is None)
    given_prompt = columns.given("prompt_key", [config.prompt_key])
    prompt = next(iter(given_prompt), None) or columns.first(*_PROMPTS, *config.more_prompts)
    if prompt is None and source is not None:
        raise InputError(
            f"{source} has no column that looks like a prompt. Set data.prompt_key to one of: "
            f"{', '.join(columns.names)}."
        )
    prompt = prompt or "prompt"
    plain = prompt.strip().lower()
    replies = columns.given("reply_key", [config.reply_key]) or columns.find(_REPLIES)
    label = _label(columns) if config.layouts else None
    given_answer = columns.given("answer_key", [config.answer_key])
    answer = next(iter(given_answer or (k for k in columns.find(_ANSWERS) if k != label)), None)

    images = columns.given("image_keys", config.image_keys)
    if config.image_keys is None and config.layouts:
        images = columns.find([*IMAGES, *config.more_images], pictures.holds_images)[:1]
    options = columns.given("choice_keys", config.choice_keys)
    if config.choice_keys is None:
        options = _choices(columns, answer)
        if options and lone_file and not images and (given_prompt or plain in _FIRST_PROMPTS):
            if source and not {key.lower() for key in options} & _fields(config):
                warn(
                    f"The choices in {source} are not shown to the model. Set data.choice_keys="
                    f"{','.join(options)} to list them after each prompt, or [] to leave them out."
                )
            options = []

    alpaca = plain == "instruction" and not given_prompt
    beside = alpaca or plain in ("conversations", "conversation")

    unread = [*["input"] * alpaca, *["history", "system"] * beside, "tools", "functions"]
    if source and not config.layouts:
        found = columns.find([name for name in unread if name not in _fields(config)])
        found += columns.find(IMAGES, pictures.holds_images) if config.image_keys is None else []
        if found:
            warn(f"With data.layouts=false, the model is not shown {', '.join(found)} of {source}.")

    def extra(name: str, wanted: bool) -> str | None:
        wanted = wanted and bool(config.layouts) and name not in _fields(config)
        return columns.first(name) if wanted else None

    return Layout(
        prompt=prompt,
        answer=answer,
        stored_answer=next(iter(given_answer), None) or columns.first(*_FIRST_ANSWERS),
        replies=tuple(key for key in replies if key != prompt),
        label=label,
        input=extra("input", alpaca),
        history=extra("history", alpaca),
        system=extra("system", beside),
        tools=columns.first("tools", "functions") if config.layouts else None,
        images=tuple(images),
        choices=tuple(options),
        readings=_readings(rows, answer, options, config),
    )


def _fields(config: DataConfig) -> set[str]:
    return {name.lower() for name in template_fields(config.template)}


def _label(columns: _Columns) -> str | None:
    label = columns.first("label") if columns.first("completion") else None
    values = {str(cell(row, label)).lower() for row in columns.rows} if label else set()
    return label if values <= {"true", "false"} else None


def _choices(columns: _Columns, answer: str | None) -> list[str]:
    if found := columns.find(_CHOICES, lambda value: not is_empty(value)):
        return found[:1]
    for prefix in ("", "option_", "choice_", "option ", "choice "):
        if len(columns.find([prefix + letter for letter in "abc"])) == 3:
            # Columns a, b and c may as well be the numbers in a sum.
            answers = (cell(row, answer) for row in columns.rows)
            if prefix or all(is_empty(x) or _LETTER.fullmatch(str(x).strip()) for x in answers):
                return columns.find([prefix + letter for letter in "abcdefghij"])
    return []


def _readings(
    rows: Sequence[Row], answer: str | None, keys: list[str], config: DataConfig
) -> tuple[str, ...]:
    if config.choice_answer != "auto":
        return (config.choice_answer,)
    examples = []
    for row in rows if keys else ():
        try:
            examples.append((cell(row, answer), choices.read_choices(row, keys)))
        except InputError:
            continue  # it is reported with its place when the row is read
    return choices.readings_of(examples)
