"""The sections of a recipe that every kind of run has."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from etude.backends.config import BackendConfig
from etude.core.config import Config, seconds
from etude.core.interfaces import AlgorithmConfig
from etude.run.cluster_config import ClusterConfig


class TrainConfig(Config):
    # The budget is free in one direction only; run/resume.py holds it to that.
    free = (
        *("steps", "iterations", "epochs", "max_time", "checkpoint_every", "keep", "resume_from"),
        *("allow_changes", "compile", "threads", "profile"),
    )
    added_keys = ("max_staleness",)

    steps: PositiveInt | None = None
    """The budget, in environment steps, sampled completions or examples."""
    iterations: PositiveInt | None = None
    """Or the budget in iterations. The one given last holds."""
    epochs: PositiveInt | None = None
    """Or, for fine-tuning, in passes over the data. auto is 20 for a robot and 3 for text."""
    max_time: str | None = None
    """Such as 3h50m: save and exit with status 75 before an iteration would overrun it."""
    checkpoint_every: PositiveInt | str = "15m"
    """A number of iterations, or a time."""
    keep: PositiveInt = 2
    """How many checkpoints stay."""
    resume_from: str | None = None
    """Another run or checkpoint to branch from, with its weights, optimiser and counters."""
    allow_changes: bool = False
    """Resume although settings, data or code that shape learning have changed."""
    compile: bool | Literal["auto"] = "auto"
    """Compile acting and the update. auto does when the budget repays the compiler's time."""
    threads: PositiveInt | Literal["auto"] = "auto"
    """Threads for torch. auto is one for a small network, and otherwise torch's own choice."""
    max_staleness: NonNegativeInt = 0
    """Collect while learning, with weights up to this many versions old. 0 takes turns."""
    profile: bool = False
    """Write profile.json, a timeline of every process for Perfetto, and say where time went."""

    @field_validator("max_time", "checkpoint_every", mode="before")
    @classmethod
    def _is_a_time(cls, value: object, info: object) -> object:
        counts = getattr(info, "field_name", "") == "checkpoint_every"
        if value is not None and not (counts and isinstance(value, int | float)):
            seconds(str(value))
        return value


class EvalConfig(Config):
    free = "all"

    episodes: NonNegativeInt | Literal["auto"] = "auto"
    """Held-out episodes before and after training; 0 skips them. auto: 100, or each prompt."""
    every: NonNegativeInt = 0
    """Validate after this many iterations, and keep the best model; 0 never does."""
    validation_episodes: PositiveInt | Literal["auto"] = "auto"
    """With eval.every: episodes besides the held-out ones. auto: 20, or each prompt."""
    temperature: float = Field(0.0, ge=0)
    """0 takes the likeliest action. Above 0, text is sampled at it, and actions as in training."""
    max_steps: PositiveInt = 10_000
    """Where a control policy's endless evaluation episode is cut. Other tasks ignore it."""
    video: bool = True
    """Draw episode.gif after training in an environment."""


class StagesConfig(Config):
    free = "all"

    pipeline_stages: PositiveInt = 1
    """Parts of the environments, of which one steps while the policy acts for another."""


class LogConfig(Config):
    free = "all"

    to: list[Literal["tensorboard", "wandb", "swanlab"]] = []  # noqa: RUF012 - pydantic copies it
    """Trackers that get the metrics besides metrics.jsonl."""
    project: str = "etude"
    """The project's name in W&B and SwanLab."""
    progress: bool = True
    """Show progress and the closing report."""


class Recipe(Config):
    free = ("out", "device")
    needs: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("algorithm.importance_cap", "train.max_staleness"),
    )

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """One seed for everything."""
    out: str | None = None
    """The run folder; null is runs/RECIPE-HASH, from the settings that shape learning."""
    device: str = "auto"
    """auto, cpu, or an accelerator as torch names it. auto keeps small networks on the CPU."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    backend: BackendConfig = BackendConfig()
    cluster: ClusterConfig = ClusterConfig()
    log: LogConfig = LogConfig()
