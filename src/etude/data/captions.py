"""Prompts for images and videos, and the pictures that go with them in fine-tuning."""

import io
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from etude.core.config import Config, validate
from etude.core.errors import InputError, first_line, require
from etude.data import prompts, shapes
from etude.data.problems.source import Source
from etude.data.rows.table import Listed


class _ForTheReaders(prompts.DataConfig):
    more_prompts = ("caption", "text")  # in a language model's data, these are no prompts
    more_images = ("file_name",)


class CaptionsConfig(Config):
    path: str | None = None
    """A JSON Lines, JSON, Parquet, CSV, TSV or .txt file, a folder of them, or a hub name."""
    test_path: str | None = None
    """Prompts to evaluate on; null takes the test split of data.path, or holds some out."""
    subset: str | None = None
    """Which part of a folder or hub data set, where it has several."""
    encoding: str | None = None
    """Of text files, such as cp1251 or gbk; null finds Unicode and Windows-1252."""
    task: Literal["shapes"] | None = None
    """Instead of data.path: shapes, which are generated, with a picture for each prompt."""
    looseness: float = Field(0.0, ge=0, le=1)
    """The chance that a trait of such a picture is random, whatever its caption says."""
    prompt_key: str | None = None
    """The column of prompts or captions; null looks for the usual names."""
    image_keys: list[str] | None = None
    """The column of images, or of animated GIF, PNG or WebP; null looks for the usual names."""
    template: str | None = None
    """Wraps the prompt: {prompt} is its text, and {name} is any other column."""
    caption_dropout: float = Field(0.0, ge=0, lt=1)
    """The share of examples that are fine-tuned on with no caption, which guidance needs."""
    held_out: NonNegativeFloat | Literal["all"] = 0.1
    """Prompts to evaluate on: a share (up to 1,000), a count or all. Half as many validate."""

    def for_the_readers(self) -> prompts.DataConfig:
        keys = self.model_dump(exclude={"task", "looseness", "caption_dropout"})
        return validate(_ForTheReaders, keys | {"choice_keys": []})


def load_splits(config: CaptionsConfig) -> prompts.Splits:
    if config.path is not None:
        return prompts.load_splits(config.for_the_readers())
    if config.task is None:
        raise InputError(
            "There are no prompts. Set data.path to a file, a folder or a hub name, or "
            "data.task=shapes."
        )
    rows = shapes.rows()
    chunk = Listed("shapes", "prompt", range(1, len(rows) + 1), 0, rows)
    source = Source("shapes", iter([chunk]), config.for_the_readers(), False, True)
    return prompts.Splits({"train": source}, config.held_out)


def text_of(problem: prompts.Problem) -> str:
    """Return what the last message says, without its images."""
    said = problem.prompt if isinstance(problem.prompt, str) else problem.prompt[-1]["content"]
    return said if isinstance(said, str) else "".join(part.get("text", "") for part in said)


def _as_rgb(image: Any, pillow: Any) -> Any:
    """Pillow would clip 16 bits to white, and show the colour of what is transparent."""
    if image.mode.startswith("I;16"):
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = pillow.new("RGBA", image.size, "white")
    return pillow.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def pixels_of(problem: prompts.Problem, size: tuple[int, ...]) -> Tensor:
    """Return its image, or a video's first frames, scaled and cropped to uint8 [*size, 3]."""
    if len(problem.images) != 1:
        raise InputError(
            f"{problem.where} has {len(problem.images)} images, and fine-tuning takes one for each "
            "caption. Add it, or name its column with data.image_keys."
        )
    pillow, operations = require("PIL.Image", "llm"), require("PIL.ImageOps", "llm")
    count, frames = size[0] if len(size) == 3 else 1, []
    with pillow.open(io.BytesIO(problem.images[0])) as file:
        if (held := getattr(file, "n_frames", 1)) < count:
            raise InputError(
                f"{problem.where} has {held} of the {count} frames that a video takes. Give an "
                "animated GIF, PNG or WebP that is long enough, or lower rollout.frames."
            )
        try:
            for frame in range(count):
                file.seek(frame)
                upright = _as_rgb(operations.exif_transpose(file), pillow)
                frames.append(np.asarray(operations.fit(upright, (size[-1], size[-2]))))
        except OSError as error:
            raise InputError(
                f"{problem.where}: its image is damaged ({first_line(error)}). Replace it."
            ) from None
    return torch.from_numpy(np.stack(frames)).view(*size, 3)
