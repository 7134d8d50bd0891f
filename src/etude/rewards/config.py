"""The `reward` section of a language model's recipe."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from etude.core.config import Config, validate
from etude.core.errors import InputError

_NOT_INHERITED = {"name", "weight", "concurrency"}  # one function may bear threads, another not


class PartConfig(Config):
    """The settings of one reward, alone or in a sum."""

    name: str = "exact"
    """exact, math, choice, f1, table, task, format, length, model, http, judge, or your own."""
    extract: str = "auto"
    """auto, whole, last_number, last_line, boxed, answer_tag, hashes, or a regular expression."""
    weight: float = 1.0
    """What its score is multiplied by, beside those of reward.plus."""
    pattern: str = "think_answer"
    """For format: think_answer, think, answer, boxed, or a regular expression to find."""
    min_length: NonNegativeInt = 0
    """For length: shorter completions score in proportion."""
    max_length: PositiveInt | None = None
    """For length: beyond it the score falls, to 0 at twice as much."""
    unit: Literal["words", "characters"] = "words"
    """What length counts."""
    model: str | None = None
    """A reward model's folder or hub name, or the name under which the server knows the judge."""
    label: str | None = None
    """For a reward model with several classes: the one whose probability is the score."""
    batch_size: PositiveInt = 8
    """Completions that a reward model reads at once."""
    device: str = "auto"
    """Where a reward model runs."""
    url: str | None = None
    """The scoring service, or the judge's server, such as http://localhost:8000/v1."""
    prompt: str | None = None
    """What the judge is asked, with {prompt}, {completion}, {extracted}, {answer} or any column."""
    max_score: PositiveFloat | None = None
    """The judge gives marks from 0 to this; null asks for yes or no."""
    retries: NonNegativeInt = 4
    """How often a request is made again if the server fails or is busy."""
    timeout: PositiveFloat | None = Field(None, le=1e6)
    """Seconds that one call may take; null is 60, and 10 for math."""
    concurrency: PositiveInt | None = None
    """Calls at once, in the background. Above 1, a plain function must be thread-safe."""


class RewardConfig(PartConfig):
    free = ("batch_size", "device", "url", "retries", "timeout", "concurrency", "max_failures")
    added_keys = (
        *("weight", "pattern", "min_length", "max_length", "unit", "model", "label"),
        *("prompt", "max_score", "plus", "scale", "shift"),
    )

    plus: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies it
    """Rewards to add, each with its weight or its own settings, such as {format: 0.1}."""
    scale: float = 1.0
    """The total is multiplied by this."""
    shift: float = 0.0
    """And this is added. A scale of 10 and a shift of -5 pay +5 or -5."""
    max_failures: float = Field(0.25, ge=0, lt=1)
    """The share of a batch's rewards that may fail and be left out. More stop the run."""

    @model_validator(mode="after")
    def _has_valid_parts(self) -> Self:
        self.added()
        return self

    def added(self) -> dict[str, PartConfig]:
        """Return the rewards of `plus` by label. What one does not set, it takes from here."""
        shared = self.model_dump(include=PartConfig.model_fields.keys() - _NOT_INHERITED)
        parts = {}
        for label, given in sorted(self.plus.items()):
            if given is None:  # as when a recipe takes back what the one that it extends has added
                continue
            if label in ("success", label_of(self.name)):
                raise InputError(
                    f"reward.plus.{label}: that label is taken. Choose another, as in "
                    f"other: {{name: {label}, weight: 1}}."
                )
            own = given if isinstance(given, dict) else {"weight": given}
            try:
                parts[label] = validate(PartConfig, shared | {"name": label} | own)
            except InputError as error:
                raise InputError(
                    f"reward.plus.{label}: {error} Give a weight, or settings such as "
                    "{name: package.module:function, weight: 0.5}."
                ) from None
        return parts

    def _keys(self, setting: str, names: tuple[str, ...]) -> dict[str, str]:
        """Return where the rewards of these names get a setting from, and its value there."""
        found = {f"reward.{setting}": getattr(self, setting)} if self.name in names else {}
        for label, part in self.added().items():
            own = isinstance(self.plus[label], dict) and setting in self.plus[label]
            if part.name in names:
                key = f"reward.plus.{label}.{setting}" if own else f"reward.{setting}"
                found[key] = getattr(part, setting)
        return {key: value for key, value in found.items() if value}

    def absolute_paths(self) -> dict[str, Any]:
        """Return the keys that name a local reward model, spelt so that they hold in any folder."""
        found: dict[str, Any] = {}
        for key, name in self._keys("model", ("model",)).items():
            if not (folder := Path(name).expanduser()).is_dir():
                continue
            if key == "reward.model":
                found[key] = str(folder.resolve())
            else:
                plus, label = found.setdefault("reward.plus", dict(self.plus)), key.split(".")[2]
                plus[label] = plus[label] | {"model": str(folder.resolve())}
        return found

    def needs_trust(self) -> dict[str, str]:
        """Return the keys that run code or send data away, which a stored model may not set."""
        names = {f"reward.plus.{label}": part.name for label, part in self.added().items()}
        names = {"reward.name": self.name} | names
        # Some of reasoning-gym's scorers evaluate the completion as Python.
        code = {key: name for key, name in names.items() if ":" in name or name == "task"}
        return code | self._keys("url", ("http", "judge", "table"))


def label_of(name: str) -> str:
    """Return what a reward is logged as, in a sum."""
    return name.rpartition(":")[2].rpartition(".")[2]
