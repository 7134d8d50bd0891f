"""Turns a row into a problem."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from etude.core.errors import InputError
from etude.data.problems import choices, messages, wording
from etude.data.problems.cells import MISSING, cell, is_empty, number_text, spreadsheet_answer
from etude.data.problems.config import DataConfig
from etude.data.problems.layout import IMAGES, Layout
from etude.data.problems.messages import Message, Prompt, as_messages
from etude.data.problems.pictures import Pictures, holds_images, images_in
from etude.data.rows.csv_files import CsvRows, parse_literal
from etude.data.rows.table import Chunk, Row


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
    turns: Sequence[dict[str, Any]] = ()
    """The messages between the prompt and an agent's last reply."""


class Question(NamedTuple):
    """What a row asks, before any setting words it."""

    prompt: Prompt
    images: tuple[bytes, ...]
    choices: list[str]
    reply: Message | None
    """The assistant's turn with which the prompt's column ended."""

    def digest(self) -> bytes:
        text = json.dumps(as_messages(self.prompt), sort_keys=True, default=str)
        images = (hashlib.sha256(image).digest() for image in self.images)
        digest = hashlib.sha256(b"".join([text.encode(), *images])).digest()
        return choices.digest_with(digest, self.choices)


class Reader:
    def __init__(self, layout: Layout, config: DataConfig, replies: bool) -> None:
        self.layout, self.config, self.replies = layout, config, replies
        self._pictures, self._start = Pictures(), os.getcwd()

    def question(self, row: Row, chunk: Chunk | None) -> Question:
        layout, reply = self.layout, None
        inline: list[Any] = []
        value = cell(row, layout.prompt)
        if isinstance(value, str) and layout.is_sharegpt:
            value = parse_literal(value)
        prompt = messages.read_turns(value, layout.prompt, inline)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            *prompt, reply = prompt
            if not prompt:
                raise InputError("the messages end with a reply that follows no prompt. Add one.")
        prompt = self._with_context(prompt, row)
        apart = [image for key in layout.images for image in images_in(cell(row, key))]
        if sum(image is None for image in inline) > len(apart):
            raise InputError(
                "the messages have a place for an image that the row lacks. Add it, or name its "
                "column with data.image_keys."
            )
        cells = [apart.pop(0) if image is None else image for image in inline] + apart
        folder = os.path.join(self._start, os.path.dirname(chunk.source)) if chunk and cells else ""
        images = tuple(self._pictures.read(image, folder) for image in cells)
        options = choices.read_choices(row, layout.choices) if layout.choices else []
        return Question(prompt, images, options, reply)

    def _with_context(self, prompt: Prompt, row: Row) -> Prompt:
        """Add what Alpaca and ShareGPT keep in columns beside the prompt."""
        if isinstance(prompt, str) and not is_empty(more := cell(row, self.layout.input)):
            prompt = messages.valid_text(f"{prompt}\n{number_text(more)}")
        before = []
        if not is_empty(history := parse_literal(cell(row, self.layout.history))):
            if not isinstance(history, list) or not all(map(_is_pair, history)):
                raise InputError("'history' must be a list of [prompt, reply] pairs of text.")
            for asked, said in history:
                before += [_turn("user", asked), _turn("assistant", said)]
        system = cell(row, self.layout.system)
        if not is_empty(system) and as_messages(prompt)[0]["role"] != "system":
            before.insert(0, _turn("system", str(system)))
        return [*before, *as_messages(prompt)] if before else prompt

    def is_imitated(self, row: Row) -> bool:
        return self.layout.label is None or str(cell(row, self.layout.label)).lower() != "false"

    def problem(self, raw: Row, question: Question, chunk: Chunk | None, where: str) -> Problem:
        padded = chunk is not None and chunk.pads_with_nulls
        row = raw | {k.strip().lower(): v for k, v in raw.items() if k.strip().lower() not in raw}
        row["prompt"] = question.prompt
        if not self.layout.images and self.config.image_keys is None and self.config.layouts:
            for key in row.keys() & IMAGES:
                if holds_images(row[key]):
                    raise InputError(f"no earlier row has an image. Set data.image_keys={key}.")
        if (answer := self._answer(raw, question, chunk)) is not MISSING:
            row["answer"] = answer
        if question.choices:
            row["choices"] = question.choices
        if tools := messages.read_tools(cell(raw, self.layout.tools), padded):
            row["tools"] = tools
        elif self.layout.tools and is_empty(parse_literal(row.get("tools"))):
            row["tools"] = []

        prompt, reply = question.prompt, None
        # Only fine-tuning depends on the reply, and on tool calls being well formed.
        with contextlib.nullcontext() if self.replies else contextlib.suppress(InputError):
            if isinstance(prompt, list):
                prompt = [messages.with_parsed_calls(message, padded) for message in prompt]
            if self.is_imitated(raw):
                prompt, reply = self._reply(raw, question, prompt, answer, padded)
        if self.replies and reply and is_empty(reply["content"]) and not reply.get("tool_calls"):
            raise InputError("the assistant's last turn is empty. Fill it in, or remove the row.")
        if answer is MISSING and reply and reply["content"]:
            row["answer"] = reply["content"]
        prompt = self._worded(prompt, question, row)
        if question.images and reply:
            reply = reply | {"content": [{"type": "text", "text": reply["content"]}]}
        return Problem(where, prompt, row, question.images, reply)

    def _answer(self, row: Row, question: Question, chunk: Chunk | None) -> Any:
        answer = cell(row, self.layout.answer)
        if isinstance(chunk, CsvRows) and isinstance(answer, str):
            answer = spreadsheet_answer(answer, chunk.delimiter, self.config.decimal_mark)
        if not question.choices or is_empty(answer):
            return answer
        if chunk is None:  # predicting needs no answer, and one row can't tell how to read it
            return MISSING
        if isinstance(answer, list):
            return [choices.letter_of(a, question.choices, self.layout.readings) for a in answer]
        return choices.letter_of(answer, question.choices, self.layout.readings)

    def _reply(
        self, row: Row, question: Question, prompt: Prompt, answer: Any, padded: bool
    ) -> tuple[Prompt, Message]:
        """Return the last assistant turn, and all that comes before it."""
        key = next((key for key in self.layout.replies if not is_empty(cell(row, key))), None)
        if question.reply and not self.config.reply_key:
            return prompt, messages.with_parsed_calls(question.reply, padded)
        value = answer if key is None and not self.config.reply_key else cell(row, key)
        if isinstance(value, list) and value and not isinstance(value[0], dict):
            value = value[0]  # one of several right answers
        if not is_empty(value) and not isinstance(value, list | dict):
            return prompt, _turn("assistant", number_text(value))
        turns = as_messages(prompt)
        if not is_empty(value):
            listed = [value] if isinstance(value, dict) else value
            more = as_messages(messages.read_turns(listed, key or "answer", []))
            more = [messages.with_parsed_calls(message, padded) for message in more]
            turns = turns + more if more[0]["role"] == "assistant" else more
        last = max((i for i, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
        if turns[:last] == as_messages(prompt):
            return prompt, turns[last]
        if not (last and self.replies):
            raise InputError(
                "there is no reply to fine-tune on. Fill it in, or set data.reply_key to one of: "
                f"{', '.join(row)}."
            )
        return turns[:last], turns[last]

    def _worded(self, prompt: Prompt, question: Question, row: Row) -> Prompt:
        template = self.config.template
        if question.choices:
            lines, last = choices.listed(question.choices), wording.last_user_turn(prompt)
            names = {"choices", *(key.lower() for key in self.layout.choices)}
            text = as_messages(prompt)[last]["content"]
            fields = {name for name in wording.template_fields(template) if name.lower() in names}
            if not fields and not choices.are_listed_in(text, question.choices):
                prompt = wording.with_content(prompt, last, f"{text}\n{lines}")
            row = row | dict.fromkeys(
                fields if len(self.layout.choices) == 1 else ["choices"], lines
            )
        if not question.images:
            return wording.fill_template(template, prompt, row)
        if messages.IMAGE in (template or ""):
            filled = wording.fill_template(template, prompt, row)
            return messages.with_image_parts(filled, len(question.images))
        parts = messages.with_image_parts(prompt, len(question.images))
        return wording.fill_template(template, parts, row)


def _turn(role: str, text: str) -> Message:
    return {"role": role, "content": messages.valid_text(text)}


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and [type(text) for text in pair] == [str, str]
