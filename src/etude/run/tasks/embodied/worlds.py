"""Trains a world model on recorded episodes, and scores what it imagines of held-out ones."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from etude.algorithms.imitation import SFT
from etude.core.batch import Batch, to_device
from etude.core.console import warn
from etude.core.errors import InputError
from etude.core.scores import Scores
from etude.core.seeds import Split
from etude.data.clips import Clips
from etude.data.recordings import Recordings
from etude.envs.render import save_gif
from etude.policies.worlds.model import WorldModel, frames
from etude.run.tasks.embodied.task import EmbodiedTask

_FOLLOWED, _FILMED = 64, 6  # steps of an episode at most; episodes


class WorldTask(EmbodiedTask):
    Policy = WorldModel
    recordings: Recordings

    def __init__(self, recipe: Any, policy_part: Any, given: dict[str, Any]) -> None:
        super().__init__(recipe, policy_part, given)
        self.helper, self.acts = "", False
        self.frames_an_example = recipe.policy.context + recipe.policy.chunk

    def require_coherent(self) -> None:
        recipe = self.recipe
        if self.learns and not (self.has_epochs and isinstance(recipe.algorithm, SFT.Config)):
            raise InputError("A world model learns by sft. Use the recipe world-model.")
        if recipe.data.shift or recipe.data.jitter or recipe.eval.ablate != "none":
            raise InputError("A world model takes no data.shift, data.jitter or eval.ablate.")
        super().require_coherent()

    def open(self) -> dict[str, Any]:
        settled, judges = super().open(), getattr(self.recipe.policy, "judges", False)
        if not (judges and self.learns and self.recordings):
            return settled
        if not (shown := self.recordings.successful_frames() > 0):
            lack = (
                f"No frame of {self.recipe.data.path} shows a success, so this model can give no "
                "reward. Record some with collect.closing_frame=true, or set data.success_key."
            )
            if judges is True:
                raise InputError(lack)
            warn(lack)
        return settled | {"policy.judges": shown}

    def stream(self) -> Clips:
        config = self.recipe.policy
        return Clips(self.recordings, config.context, config.chunk, self.recipe.seed)

    def _followed(self, episode: int) -> tuple[Batch, Batch]:
        """Return an episode's frames, and what is imagined from its first and its actions."""
        steps = min(_FOLLOWED, self.recordings.dataset.lengths[episode] - 1)
        recorded = self.recordings.read(episode, 0, steps + 1, 1)
        obs, again = recorded["obs"], [0] * self.recipe.policy.context
        true = {
            "images": {n: x[None] for n, x in obs["images"].items()},
            "state": obs["state"][None],
        }
        past = frames(true, again) | {"instruction": obs["instruction"][:1]}
        given = past, recorded["action"][None, :steps, 0], torch.tensor([episode])
        with torch.no_grad(), self.runtime.autocast():
            imagined = self.policy.imagine(*to_device(given, self.runtime.device))
        return true | {"success": recorded["success"]}, to_device(imagined, torch.device("cpu"))

    def _held(self, split: Split) -> list[int]:
        lengths = self.recordings.dataset.lengths
        return [episode for episode in self.recordings.splits[split] if lengths[episode] > 1]

    def _evaluate(self, split: Split, episodes: int, key: int) -> Scores:
        scores = Scores([], count=episodes)
        for episode in self._held(split)[:episodes]:
            true, imagined = self._followed(episode)
            found, later = {}, frames(true, slice(1, None))
            if true["images"]:
                found["image_error"] = _distance(imagined, later)
                found["still_error"] = _distance(frames(true, slice(1)), later)
            if true["state"].numel():
                found["state_error"] = float((imagined["state"] - later["state"]).abs().mean())
            if self.policy.network.judges:
                found["same_outcome"] = float(imagined["success"].any() == true["success"].any())
            for name, value in found.items():
                scores.measures.setdefault(name, []).append(value)
        return scores

    def illustrate(self, folder: Path, before: list[Any], after: Scores) -> Path | None:
        """Draw held-out episodes above what is imagined of them."""
        cameras, held = self.policy.embodiment.cameras, self._held("test")[:_FILMED]
        if not (self.recipe.eval.video and cameras and held):
            return None
        name, columns = next(iter(cameras)), []
        for true, imagined in map(self._followed, held):
            real = true["images"][name][0]
            columns.append(torch.cat([real, torch.cat([real[:1], imagined["images"][name][0]])], 1))
        times = torch.arange(max(map(len, columns)) + 4)
        film = torch.cat([column[times.clamp(max=len(column) - 1)] for column in columns], 2)
        zoom = max(1, 96 // cameras[name][0])
        save_gif(
            path := folder / "episode.gif", list(film.numpy().repeat(zoom, 1).repeat(zoom, 2)), 200
        )
        return path


def _distance(one: Batch, other: Batch) -> float:
    """Return the mean absolute difference of two clips' pixels, which run from 0 to 255."""
    pairs = [(one["images"][name].float(), x.float()) for name, x in other["images"].items()]
    return float(np.mean([(a - b).abs().mean() for a, b in pairs]))
