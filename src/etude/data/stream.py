"""Training frames in shuffled order, one epoch after another, in a fixed amount of memory."""

import numpy as np
import torch

from etude.core import seeds
from etude.core.batch import Batch, concat, select
from etude.core.rng import Rng
from etude.data.images import augmented
from etude.data.recordings import Recordings

_PIECE = 16  # frames that are read together, as seeking in a video is slow


class Stream:
    """What lies at a position depends only on the seed, so there is no state to save.

    An epoch shuffles pieces of episodes into blocks that fit the buffer, and then each block.
    """

    def __init__(self, recordings: Recordings, horizon: int, seed: int) -> None:
        self.recordings, self.horizon, self._key = recordings, horizon, seeds.key(seed, "data")
        self.frames = recordings.frames("train")
        row = recordings.frame_bytes + 4 * horizon * recordings.embodiment.action_size + 128
        # Joining the pieces of a block holds it twice for a moment.
        self.room = max(_PIECE, recordings.config.buffer_mb * 2**20 // (2 * row))
        episodes = recordings.splits["train"]
        lengths = [recordings.dataset.lengths[episode] for episode in episodes]
        step = _PIECE if self.frames > self.room else max(lengths)
        pieces = [
            np.column_stack([starts * 0 + episode, starts, np.minimum(starts + step, length)])
            for episode, length in zip(episodes, lengths, strict=True)
            for starts in [np.arange(0, length, step)]
        ]
        self._pieces = np.concatenate(pieces)
        self._sizes = self._pieces[:, 2] - self._pieces[:, 1]
        self._first_frames = self._sizes.cumsum() - self._sizes
        self._held: tuple[np.ndarray, Batch] | None = None

    def _blocks(self, epoch: int) -> list[np.ndarray]:
        pieces = np.arange(len(self._pieces))
        if self.frames <= self.room:
            return [pieces]
        order = seeds.keys(seeds.key(self._key, "pieces", epoch), pieces).argsort()
        return np.array_split(order, -(-len(order) // (self.room // _PIECE)))

    def _load(self, pieces: np.ndarray) -> Batch:
        if self._held is None or not np.array_equal(self._held[0], pieces):
            self._held, parts = None, []
            for piece in np.sort(pieces).tolist():
                episode, start, stop = self._pieces[piece].tolist()
                part = self.recordings.read(episode, start, stop, self.horizon)
                part["frame"] = torch.arange(self._sizes[piece]) + self._first_frames[piece]
                parts.append(part)
            self._held = pieces, concat(parts)
        return self._held[1]

    def take(self, positions: range) -> Batch:
        """Return those examples. `frame` numbers each among the training frames."""
        parts, at = [], positions.start
        while at < positions.stop:
            epoch, offset = divmod(at, self.frames)
            for number, pieces in enumerate(self._blocks(epoch)):  # noqa: B007
                if offset < (size := int(self._sizes[pieces].sum())):
                    break
                offset -= size
            order = seeds.keys(seeds.key(self._key, epoch, number), np.arange(size)).argsort()
            rows = order[offset : offset + positions.stop - at]
            parts.append(select(self._load(pieces), torch.from_numpy(rows)))
            at += len(rows)
        batch: Batch = parts[0] if len(parts) == 1 else concat(parts)
        batch["key"] = torch.from_numpy(seeds.keys(self._key, np.array(positions)))
        config, rng = self.recordings.config, Rng(batch["key"] ^ 1)
        for name, images in batch["obs"]["images"].items():
            batch["obs"]["images"][name] = augmented(images, rng, config.shift, config.jitter)
        return batch
