"""Scores images and videos. A reward is f(pixels, row), with the text under row["prompt"]."""

import io
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt

from etude.core import registry
from etude.core.config import Config, validate
from etude.core.devices import choose_device
from etude.core.errors import InputError, require, suggest
from etude.data import captions, shapes
from etude.data.prompts import Problem
from etude.rewards.config import PartConfig, RewardConfig, label_of
from etude.rewards.functions import Function
from etude.rewards.grader import Case, Grader
from etude.rewards.reward import Reward
from etude.rewards.scorer import Scorer


class PictureRewardConfig(Config):
    free = ("device", "timeout", "concurrency", "max_failures")

    name: str = "none"
    """shapes, compressibility, clip, none, or your own as module:function."""
    weight: float = 1.0
    """What its score is multiplied by, beside those of reward.plus."""
    plus: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    """Rewards to add, each with its weight or its own settings, such as {compressibility: 0.1}."""
    model: str | None = None
    """For clip: the folder or hub name of a CLIP model."""
    device: str = "auto"
    """Where that model runs."""
    timeout: PositiveFloat | None = Field(None, le=1e6)
    """Seconds that one call of your function may take; null is 60."""
    concurrency: PositiveInt | None = None
    """Calls at once, in the background. Above 1, a plain function must be thread-safe."""
    max_failures: float = Field(0.25, ge=0, lt=1)
    """The share of a batch's rewards that may fail and be left out. More stop the run."""

    def in_full(self) -> RewardConfig:
        return validate(RewardConfig, self.model_dump())


@dataclass(frozen=True)
class _Sample:
    """Takes a completion's place, also in messages."""

    pixels: np.ndarray

    def __repr__(self) -> str:
        return "its video" if self.pixels.ndim == 4 else "its image"


class _OfPixels(Grader):
    def extract(self, completion: Any, problem: Problem) -> None:
        return None

    @staticmethod
    def frames(case: Any) -> np.ndarray:
        pixels = case.completion.pixels
        return pixels.reshape(-1, *pixels.shape[-3:])


class _Own(_OfPixels, Function):
    def __init__(self, config: PartConfig, function: Any) -> None:
        try:
            super().__init__(config, function)
        except InputError:
            raise InputError(
                f"reward.name={config.name} must be a function f(pixels, row). It finds the "
                'prompt under row["prompt"].'
            ) from None

    def start(self, case: Any) -> Future[Any]:
        return super().start(replace(case, completion=case.completion.pixels.copy()))


class Compressibility(_OfPixels):
    """Less than 0 by the bits that each pixel takes as JPEG."""

    def grade(self, case: Case) -> float:
        file, frames = io.BytesIO(), self.frames(case)
        for frame in frames:
            require("PIL.Image", "llm").fromarray(frame).save(file, "JPEG", quality=95)
        return -8 * file.tell() / frames[..., 0].size


class Shapes(_OfPixels):
    """Finds the nearest of all pictures of data.task=shapes, and compares its traits.

    `clean` is 1 less the squared distance, as a share of that picture's distance from black. The
    reward is that times the share of right traits. A success has them all, and is `_CLEAN`.
    """

    _CLEAN = 0.8

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        self._every = shapes.pictures().flatten(0, 3).flatten(1) / 255
        self._sizes = self._every.square().sum(1)

    def require_usable(self, problems: Iterable[Problem], generated: bool) -> None:
        for problem in problems:
            if any(problem.row.get(name) not in known for name, known in shapes.TRAITS.items()):
                raise InputError(
                    f"{problem.where} lacks the colour, shape or place that the reward shapes "
                    "looks for. Use it with data.task=shapes."
                )

    def grade(self, case: Case) -> dict[str, float]:
        frames = torch.from_numpy(self.frames(case))
        if frames.shape[1:3] != (shapes.SIDE, shapes.SIDE):
            raise InputError(
                f"For the reward shapes, set rollout.height and width to {shapes.SIDE}."
            )
        seen = frames.flatten(1) / 255
        distances = self._sizes - 2 * self._every @ seen.mean(0) + seen.square().sum(1).mean()
        nearest = int(distances.argmin())
        found = np.unravel_index(nearest, shapes.pictures().shape[:4])
        right = {
            name: float(known[index] == case.problem.row[name])
            for (name, known), index in zip(shapes.TRAITS.items(), found, strict=False)
        }
        clean = max(0.0, 1 - float(distances[nearest] / self._sizes[nearest]))
        success = all(right.values()) and clean >= self._CLEAN
        reward = clean * sum(right.values()) / len(right)
        return {"reward": reward, "success": success, "clean": clean} | right


class Clip(_OfPixels):
    """The cosine between a CLIP model's embeddings of the prompt and of the frames."""

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        if config.model is None:
            raise InputError(
                "The reward clip needs a model, such as reward.model=openai/clip-vit-base-patch32."
            )
        import transformers

        from etude.policies.pretrained import Files, locate

        def read(files: Files) -> tuple[Any, Any, Any]:
            if (stated := files.config()).model_type != "clip":
                raise InputError(f"{files.name} is a '{stated.model_type}' model. Give a CLIP.")
            model = files.model(transformers.AutoModel, stated, "CLIP model", weights=True)
            sight = transformers.CLIPImageProcessorPil.from_pretrained(files.name, **files.options)
            return model, files.tokenizer(), sight

        self._model, self._tokenizer, self._sight = locate(config.model, read)
        self._model.to(choose_device(config.device)).eval()

    @torch.no_grad()
    def grade(self, case: Case) -> float:
        longest = self._model.config.text_config.max_position_embeddings
        text = self._tokenizer(case.problem.row["prompt"], truncation=True, max_length=longest)
        frames = list(map(require("PIL.Image", "llm").fromarray, self.frames(case)))
        device = self._model.device
        both = self._model(
            input_ids=torch.tensor([text["input_ids"]], device=device),
            pixel_values=self._sight(frames, return_tensors="pt")["pixel_values"].to(device),
        )
        return float((both.image_embeds @ both.text_embeds.T).mean())


_BUILT_IN = {"shapes": Shapes, "compressibility": Compressibility, "clip": Clip}


def _grader(config: PartConfig, key: str, given: Any = None) -> Grader:
    if given is not None or ":" in config.name or registry.is_registered("reward", config.name):
        return _Own(config, given or registry.find("reward", config.name, key))
    if config.name not in _BUILT_IN:
        raise InputError(
            f"{key}={config.name}: no reward for pictures has that name. "
            f"{suggest(config.name, _BUILT_IN)} Name one of your own as module:function."
        )
    return _BUILT_IN[config.name](config)


class PictureScorer(Scorer):
    def __init__(self, config: RewardConfig, given: Any = None) -> None:
        self.config = config
        self.graders = {label_of(config.name): _grader(config, "reward.name", given)}
        for label, part in config.added().items():
            self.graders[label] = _grader(part, f"reward.plus.{label}.name")

    def own_code(self) -> list[Any]:
        return [grader.function for grader in self.graders.values() if isinstance(grader, _Own)]

    def score(self, samples: Iterable[np.ndarray], problems: Sequence[Problem]) -> list[Reward]:
        worded = [replace(p, row=p.row | {"prompt": captions.text_of(p)}) for p in problems]
        cases: Any = zip(map(_Sample, samples), worded, strict=True)
        return self.stream(cases)
