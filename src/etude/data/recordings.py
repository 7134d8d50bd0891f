"""The `data` section of an embodied recipe: which recorded episodes to use, and as what."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from etude.core import seeds
from etude.core.batch import Batch
from etude.core.config import Config
from etude.core.console import warn
from etude.core.embodiment import ActionMode, Normalization, pack_texts, renamed
from etude.core.errors import InputError, suggest
from etude.core.seeds import Split
from etude.data.images import resized
from etude.data.lerobot import Dataset
from etude.data.numbers import episode_numbers

STATE, DONE, INTERVENTION = "observation.state", "next.done", "intervention"
_SAMPLED = 200_000  # frames from which quantiles are taken


class RecordingsConfig(Config):
    added_keys = ("labels",)

    path: str | None = None
    """The folder of a LeRobot data set, v2.1 or v3."""
    episodes: list[NonNegativeInt | str] = []  # noqa: RUF012 - pydantic copies it
    """Those to use, such as [0-9, 15]; none uses all."""
    keep: Literal["all", "successes", "interventions"] = "all"
    """What is imitated: everything, successful episodes, or the steps that a person took."""
    held_out: NonNegativeInt | float | Literal["all"] = 0.1
    """A share or a number of the episodes that are not trained on. Every third one validates."""
    cameras: dict[str, str | None] = {}  # noqa: RUF012
    """New names of cameras, as {old: new}; null drops one."""
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    """The height and width to which images are scaled as they are read."""
    shift: float = Field(0.0, ge=0, lt=0.5)
    """Augmentation: move each image by up to this share of its sides."""
    jitter: float = Field(0.0, ge=0, lt=1)
    """Augmentation: change brightness, contrast and saturation by up to this share."""
    buffer_mb: PositiveInt = 512
    """The frames that are held, and shuffled, at once."""
    success_key: str = "next.success"
    """The column that marks success. One that starts with next. speaks of the following frame."""
    labels: str | None = None
    """For `cfg`: the folder in which a stage with `job: label` has marked the good frames."""
    action_units: list[str] | None = None
    """The unit of each dimension, or one for all, if the data set does not say."""
    action_mode: ActionMode | None = None
    """Whether actions are absolute or relative, if the data set does not say."""


def windows(actions: Any, usable: Any, last: Any, horizon: int, rows: Any = None) -> Batch:
    """Return the chunks [B, T, D] that start at some frames, or at all.

    `mask` ends with the episode, or before an action that is not usable. From there on a chunk
    repeats its last action, so nothing that is masked can reach a loss.
    """
    rows = np.arange(len(actions)) if rows is None else rows
    index = np.minimum(rows[:, None] + np.arange(horizon), len(actions) - 1)
    goes_on = usable[index]
    goes_on[:, 1:] &= ~last[index[:, :-1]]
    mask = np.logical_and.accumulate(goes_on, 1)
    index = np.minimum(index, (rows + np.maximum(mask.sum(1) - 1, 0))[:, None])
    return {"action": torch.from_numpy(actions[index]), "mask": torch.from_numpy(mask)}


def _has_closing_frame(table: dict[str, np.ndarray]) -> bool:
    done = table.get(DONE, np.zeros(0))
    return len(done) > 1 and np.count_nonzero(done[-3:-1]) == 1 and bool(done[-2])


class Recordings:
    """With `stratified`, successes are held out in their proportion, however rare they are."""

    annotate: Callable[[int], dict[str, np.ndarray]] | None = None
    """Gives more columns of an episode, for `read` to add."""

    def __init__(self, config: RecordingsConfig, *, stratified: bool = False) -> None:
        assert config.path is not None
        self.config, self.dataset = config, Dataset(config.path)
        found = self.dataset.embodiment
        self._cameras = renamed(
            {name: name for name in found.cameras}, config.cameras, "data.cameras"
        )
        sizes = {
            n: list(config.image_size or found.cameras[old]) for n, old in self._cameras.items()
        }
        units = config.action_units
        if units and len(units) not in (1, found.action_size):
            raise InputError(
                f"data.action_units has {len(units)} entries, and an action has "
                f"{found.action_size}. Give one for each, or one for all."
            )
        self.embodiment = replace(
            found,
            cameras=sizes,
            action_units=units * (found.action_size // len(units)) if units else found.action_units,
            action_mode=config.action_mode or found.action_mode,
        )
        if not (sizes or found.state_size):
            raise InputError(f"{config.path} gives neither a camera nor '{STATE}' to learn from.")
        if config.keep == "interventions":
            self._require(INTERVENTION, "data.keep=interventions")
        self._table = functools.lru_cache(8)(self._read_table)
        self.splits = self._split(self._chosen(), stratified)
        self.next_shows_success = config.success_key.startswith("next.")

    def _require(self, column: str, why: str) -> None:
        if column not in self.dataset.columns:
            hint = suggest(column, self.dataset.columns)
            raise InputError(
                f"{why} needs the column '{column}', and {self.config.path} has none. {hint}"
            )

    def numbers(self, entries: Iterable[int | str], key: str) -> list[int]:
        return episode_numbers(entries, sorted(self.dataset.lengths), key, self.config.path)

    def _chosen(self) -> list[int]:
        episodes = self.numbers(self.config.episodes, "data.episodes") or sorted(
            self.dataset.lengths
        )
        if self.config.keep == "all":
            return episodes
        column = self.config.success_key if self.config.keep == "successes" else INTERVENTION
        self._require(column, f"data.keep={self.config.keep}")
        if kept := [e for e in episodes if (self._table(e)[column] > 0).any()]:
            return kept
        raise InputError(f"data.keep={self.config.keep} leaves no episode of {self.config.path}.")

    def _split(self, episodes: list[int], stratified: bool) -> dict[Split, list[int]]:
        wanted = self.config.held_out
        if wanted == "all":
            return {"train": [], "validation": [], "test": episodes}
        if not (0 <= wanted < 1 or wanted == int(wanted) > 0):
            raise InputError(f"data.held_out={wanted} is neither a share under 1 nor a number.")
        count = int(wanted) if wanted >= 1 else round(wanted * len(episodes))
        count = max(count, int(wanted > 0 and len(episodes) > 1))
        if count >= len(episodes):
            raise InputError(
                f"Of {len(episodes)} episodes, data.held_out={wanted} leaves none to train on. "
                "Lower it."
            )
        order = [episodes[i] for i in seeds.keys(0, np.array(episodes)).argsort()]
        if stratified:
            won = {e for e in order if np.any(self._table(e).get(self.config.success_key, 0) > 0)}
            kinds = [[e for e in order if (e in won) == kind] for kind in (True, False)]
            places = {e: (i + 0.5) / len(kind) for kind in kinds for i, e in enumerate(kind)}
            order.sort(key=places.__getitem__)
        validation = order[:count][1::3]
        test = set(order[:count]) - set(validation)
        return {
            "train": sorted(order[count:]),
            "validation": sorted(validation),
            "test": sorted(test),
        }

    def signature(self, episode: int) -> str:
        """Tell an episode by its states and actions, wherever it lies and whatever its number."""
        table = self._table(episode)
        values = np.hstack([table[STATE], table["action"]]).astype("<f4")
        return hashlib.sha256(values.tobytes()).hexdigest()[:12]

    def never_score(self, signatures: Collection[str]) -> None:
        """Take the episodes that a model has been trained on out of those that are held out."""
        held = [*self.splits["validation"], *self.splits["test"]] if signatures else []
        if known := {episode for episode in held if self.signature(episode) in signatures}:
            warn(
                f"{len(known)} of the {len(held)} held-out episodes of {self.config.path} were "
                "trained on, and are not scored."
            )
            for split in ("validation", "test"):
                self.splits[split] = [e for e in self.splits[split] if e not in known]

    def frames(self, split: Split) -> int:
        return sum(self.dataset.lengths[episode] for episode in self.splits[split])

    @property
    def frame_bytes(self) -> int:
        pixels = sum(height * width for height, width in self.embodiment.cameras.values())
        return 3 * pixels + 4 * self.embodiment.state_size

    def _read_table(self, episode: int) -> dict[str, np.ndarray]:
        wanted = {"action", STATE, DONE, INTERVENTION, self.config.success_key}
        table = self.dataset.table(episode, wanted & self.dataset.columns)
        table.setdefault(STATE, np.zeros((len(table["action"]), 0), np.float32))
        for name in ("action", STATE):
            if not (finite := np.isfinite(table[name]).all(1)).all():
                raise InputError(
                    f"{self.config.path}: '{name}' is not finite in frame {finite.argmin()} of "
                    f"episode {episode}. Mend it, or leave it out with data.episodes."
                )
        return table

    def _usable(self, table: dict[str, np.ndarray]) -> np.ndarray:
        """Return the frames whose action is to be imitated. One after the end has none."""
        usable = np.ones(len(table["action"]), bool)
        usable[-1] = not _has_closing_frame(table)
        if self.config.keep == "interventions":
            usable &= table[INTERVENTION] > 0
        return usable

    def _successes(self, table: dict[str, np.ndarray]) -> np.ndarray:
        flags = table.get(self.config.success_key, np.zeros(len(table["action"]))) > 0
        return np.append(False, flags[:-1]) if self.next_shows_success else flags

    def successful_frames(self) -> int:
        return sum(int(self._successes(self._table(e)).sum()) for e in self.splits["train"])

    def require_successes(self) -> None:
        """Make sure that a classifier will see frames that show success, and others."""
        self._require(self.config.success_key, "A classifier")

        shown = self.successful_frames
        if self.splits["train"] and not shown() and self.next_shows_success:
            self.next_shows_success = False
            if shown():
                warn(
                    f"No frame of {self.config.path} comes after a success, so the last one before "
                    "it stands in. Record with collect.closing_frame=true for a better classifier."
                )
        if self.splits["train"] and shown() in (0, self.frames("train")):
            raise InputError(
                f"'{self.config.success_key}' is the same in every training frame of "
                f"{self.config.path}. Record successes and failures, or set data.success_key."
            )

    def outcomes(self, episode: int) -> dict[str, np.ndarray]:
        """Return for each frame the steps that are left with its own, and how the episode went."""
        table = self._table(episode)
        frames = np.arange(len(table["action"]))
        steps = len(frames) - _has_closing_frame(table)
        return {
            "steps": np.full_like(frames, steps),
            "steps_left": steps - frames,
            "following": frames[::-1].copy(),
            "won": np.full(len(frames), np.any(table.get(self.config.success_key, 0) > 0)),
        }

    def longest(self) -> int:
        """Return the steps of the longest episode that is trained on, or else of any."""
        episodes = self.splits["train"] or self.splits["test"]
        most = max(self.dataset.lengths[episode] for episode in episodes)
        longest = (episode for episode in episodes if self.dataset.lengths[episode] == most)
        return most - all(_has_closing_frame(self._table(episode)) for episode in longest)

    def require_flags(self) -> None:
        self._require(self.config.success_key, "RECAP")

    def require_outcomes(self) -> None:
        self.require_flags()
        if not any(self.outcomes(episode)["won"][0] for episode in self.splits["train"]):
            raise InputError(
                f"RECAP has nothing to aim for, as no episode of {self.config.path} that it trains "
                "on succeeds. Record some that do, or set data.success_key."
            )

    def corrections(self, episode: int) -> np.ndarray:
        """Return the steps that a person took in an episode in which a policy also acted."""
        table = self._table(episode)
        taken = table.get(INTERVENTION, np.zeros(len(table["action"]))) > 0
        return taken & ~taken[: len(taken) - _has_closing_frame(table)].all()

    def read(self, episode: int, start: int, stop: int, horizon: int) -> Batch:
        """Return some frames, each with the chunk of actions that begins there."""
        table, size = self._table(episode), self.config.image_size
        images = self.dataset.images(episode, start, stop, self._cameras.values())
        length = len(table["action"])
        last, rows = np.arange(length) == length - 1, np.arange(start, stop)
        obs = {
            "images": {
                n: resized(torch.from_numpy(images[old]), size) for n, old in self._cameras.items()
            },
            "state": torch.tensor(table[STATE][start:stop]),
            "instruction": torch.from_numpy(
                pack_texts(self.dataset.instructions(episode)[start:stop])
            ),
        }
        chunks = windows(table["action"], self._usable(table), last, horizon, rows)
        more = {"success": self._successes(table)} | (
            self.annotate(episode) if self.annotate else {}
        )
        return {"obs": obs} | {n: torch.from_numpy(x[start:stop]) for n, x in more.items()} | chunks

    def normalization(self, kind: str, relative: int = 0, horizon: int = 1) -> Normalization:
        """Take the statistics of the training episodes, or of every n-th frame of very many.

        The first `relative` dimensions of an action count as changes from the state at which its
        chunk of `horizon` actions begins.
        """
        horizon = horizon if relative else 1
        stride, parts = -(-self.frames("train") * horizon // _SAMPLED), []
        for episode in self.splits["train"]:
            table = self._table(episode)
            frames = np.arange(len(table["action"]))
            starts = frames[episode % stride :: stride]
            for ahead in range(horizon):
                rows = starts[starts + ahead < len(frames)]
                state, action = table[STATE][rows], table["action"][rows + ahead]
                action[:, :relative] -= state[:, :relative]
                parts.append(np.hstack([state, action]))
        values = np.concatenate(parts).astype(np.float64)
        least, most = values.min(0), values.max(0)
        low, high = np.quantile(values, [0.01, 0.99], 0) if kind == "quantile" else (least, most)
        # A dimension that seldom moves, such as a gripper's, has no width between its quantiles.
        low, high = np.where(high > low, [low, high], [least, most])
        shift, scale = (high + low) / 2, (high - low) / 2
        if kind == "mean_std":
            shift, scale = values.mean(0), values.std(0)
        # What hardly moves in the data must not be blown up when it moves later.
        states = self.embodiment.state_size
        for part in (scale[:states], scale[states:]):
            np.maximum(part, 0.02 * np.quantile(part, 0.75) if len(part) else 0, out=part)
        scale[scale < 1e-8] = 1
        halves = (
            x[half].tolist()
            for half in (slice(states), slice(states, None))
            for x in (shift, scale)
        )
        return Normalization(kind, *halves)
