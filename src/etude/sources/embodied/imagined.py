"""A world model in a simulator's place. Its episodes start in recorded frames."""

import functools

import numpy as np
import torch

from etude.core import seeds as seeding
from etude.core.batch import to_device
from etude.core.embodiment import Observation, join_rows, pack_texts, unpack_texts
from etude.core.errors import InputError
from etude.core.tree import tree_map
from etude.data.recordings import Recordings
from etude.envs.embodied.scenes import Scenes, Stepped
from etude.policies.worlds.model import WorldModel, timed


class Starts:
    """Recorded clips by seed. Those of evaluations come from the episodes that are held out.

    Args:
        keyframes: The share of training episodes that start anywhere, and not at a first frame.
    """

    def __init__(self, recordings: Recordings, context: int, keyframes: float) -> None:
        self.recordings, self.context, self.keyframes = recordings, context, keyframes
        room = recordings.config.buffer_mb * 2**20 // (context * recordings.frame_bytes)
        self._clip = functools.lru_cache(room)(self._read)

    def _read(self, episode: int, frame: int) -> Observation:
        first = max(0, frame + 1 - self.context)
        obs = tree_map(
            torch.Tensor.numpy, self.recordings.read(episode, first, frame + 1, 1)["obs"]
        )
        times = np.arange(frame + 1 - self.context, frame + 1).clip(0) - first
        clip = tree_map(lambda x: x[times][None], timed(obs))
        return clip | {"instruction": obs["instruction"][-1:]}

    def __call__(self, seed: int) -> Observation:
        split = seeding.split_of(seed)
        if not (episodes := self.recordings.splits[split]):
            raise InputError(
                f"No episode of {self.recordings.config.path} is left to start a {split} episode "
                "in. Change env.world.held_out, or set eval.episodes=0 eval.every=0."
            )
        episode = episodes[seeding.key(seed, "episode") % len(episodes)]
        later = split == "train" and seeding.key(seed, "kind") / 2**63 < self.keyframes
        frames = max(1, self.recordings.dataset.lengths[episode] - 1) if later else 1
        return self._clip(episode, seeding.key(seed, "frame") % frames)


class Imagined(Scenes):
    """The model sees a whole chunk of actions in `foresee`, and `step` goes through its frames."""

    tasks = ["imagined"]  # noqa: RUF012

    def __init__(self, count: int, model: WorldModel, starts: Starts, size: int) -> None:
        super().__init__(count)
        self.model, self.starts, self.size, self.embodiment = model, starts, size, model.embodiment
        self.limit = starts.recordings.longest()
        shape, body = (count, starts.context), model.embodiment
        images = {n: np.zeros((*shape, *size, 3), np.uint8) for n, size in body.cameras.items()}
        self._past: Observation = {
            "images": images,
            "state": np.zeros((*shape, body.state_size), np.float32),
        }
        self._texts = np.full(count, "", object)
        self._seeds, self._place, self._time = np.zeros((3, count), np.int64)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        clips = join_rows([self.starts(seed) for seed in seeds.tolist()])
        tree_map(lambda kept, start: kept.__setitem__(rows, start), self._past, clips)
        texts, index = unpack_texts(clips["instruction"])
        self._texts[rows], self._seeds[rows] = np.array(texts, object)[index], seeds
        self._steps[rows] = 0

    def foresee(self, rows: np.ndarray, chunks: np.ndarray) -> None:
        device, parts = self.model.action_scale.device, []
        for start in range(0, len(rows), self.size):
            some = rows[start : start + self.size]
            past = tree_map(lambda x, some=some: x[some], self._past)
            past["instruction"] = pack_texts(self._texts[some])
            keys = seeding.keys(0, self._seeds[some] * 2**20 + self._steps[some])
            given = tree_map(torch.from_numpy, (past, chunks[start : start + self.size], keys))
            with torch.no_grad():
                clip = self.model.imagine(*to_device(given, device))
            parts.append(tree_map(lambda x: x.cpu().numpy(), clip))
        self._future = join_rows(parts)
        self._place[rows], self._time[rows] = np.arange(len(rows)), 0

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Stepped:
        new = tree_map(lambda x: x[self._place[rows], self._time[rows]], self._future)
        self._time[rows] += 1

        def append(kept: np.ndarray, frame: np.ndarray) -> None:
            kept[rows] = np.concatenate([kept[rows, 1:], frame[:, None]], 1)

        tree_map(append, self._past, new)
        never = np.zeros(len(rows), bool)
        if not self.model.network.judges:
            return never.astype(np.float32), never, never, np.full(len(rows), np.nan)
        won = new["success"]
        return won.astype(np.float32), new["ended"] | won, never, won

    def observe(self, rows: np.ndarray) -> Observation:
        now = tree_map(lambda x: x[rows, -1], self._past)
        return now | {"instruction": pack_texts(self._texts[rows])}

    def draw(self, rows: np.ndarray) -> np.ndarray:
        if not (images := self._past["images"]):
            raise InputError("This world model has no camera.")
        picture = next(iter(images.values()))[rows, -1]
        zoom = max(1, 96 // picture.shape[1])
        return picture.repeat(zoom, 1).repeat(zoom, 2)
