"""The `data` keys of a language recipe."""

import codecs
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, field_validator

from etude.core.config import Config


class DataConfig(Config):
    added_keys = (
        *("test_path", "subset", "encoding", "decimal_mark"),
        *("reply_key", "image_keys", "choice_keys", "choice_answer"),
    )
    earlier = {"layouts": False}  # noqa: RUF012
    more_prompts: ClassVar[tuple[str, ...]] = ()
    more_images: ClassVar[tuple[str, ...]] = ()

    path: str | None = None
    """A JSON Lines, JSON, Parquet, CSV, TSV or .txt file, a folder of them, or a hub name."""
    test_path: str | None = None
    """Problems to evaluate on; null takes the test split of data.path, or holds some out."""
    subset: str | None = None
    """Which part of a folder or hub data set, where it has several."""
    encoding: str | None = None
    """Of text files, such as cp1251 or gbk; null finds Unicode and Windows-1252."""
    decimal_mark: Literal[".", ","] | None = None
    """In the answers of a CSV or TSV file; null asks where an answer such as 1,5 leaves doubt."""
    task: str | None = None
    """Instead of data.path, the name of a reasoning-gym task."""
    kwargs: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    """That task's settings."""
    size: int = Field(5000, ge=1)
    """How many problems the task generates."""
    prompt_key: str | None = None
    """The column of text or chat messages; null looks for the usual names."""
    answer_key: str | None = None
    """The column of right answers; null looks for the usual names. Dots reach into a column."""
    reply_key: str | None = None
    """The column of replies to fine-tune on; null looks for the usual names."""
    image_keys: list[str] | None = None
    """The columns of images; null looks for the usual names, and [] reads none."""
    choice_keys: list[str] | None = None
    """The column that lists the choices, or one column for each; [] reads none."""
    choice_answer: Literal["auto", "letter", "text", "from_0", "from_1"] = "auto"
    """How an answer names its choice: by letter, by its text, or by its place from 0 or from 1."""
    layouts: bool | Literal["auto"] = "auto"
    """false reads the prompt's column alone: no input, history, tools, images or turn markers."""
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

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError("there is no such encoding. Try utf-8, cp1252 or gbk.") from None
        return name and codecs.lookup(name).name
