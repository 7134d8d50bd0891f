"""Training frames in shuffled order, one epoch after another, in a fixed amount of memory."""

import numpy as np
import torch

from etude.core import seeds
from etude.core.batch import Batch, concat, select
from etude.core.rng import Rng
from etude.data.images import augmented
from etude.data.recordings import Recordings

_PIECE = 16  # frames that are read together, as seeking in a video is slow


def draw_offsets(following: torch.Tensor, stride: int, rng: Rng) -> torch.Tensor:
    """Draw from 1 up to `stride`, or to the frames that follow. A last frame gets 0."""
    most = following.clamp(max=stride)
    return ((rng.uniform() * most).long() + 1).minimum(most)


class Stream:
    """What lies at a position depends only on the seed, so there is no state to save.

    An epoch shuffles pieces of episodes into blocks that fit the buffer, and then each block.
    With a `stride`, an example also has the observation `later`, which is `offset` frames on.
    A piece is read with that many frames after it, and with `before` frames ahead of it.
    """

    def __init__(
        self, recordings: Recordings, horizon: int, seed: int, stride: int = 0, before: int = 0
    ) -> None:
        self.recordings, self.horizon, self._key = recordings, horizon, seeds.key(seed, "data")
        self.frames, self.stride, self.before = recordings.frames("train"), stride, before
        row = recordings.frame_bytes + 4 * horizon * recordings.embodiment.action_size + 128
        row += row * (stride + before) // _PIECE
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
        self._held: tuple[np.ndarray, Batch, torch.Tensor] | None = None

    def _blocks(self, epoch: int) -> list[np.ndarray]:
        pieces = np.arange(len(self._pieces))
        if self.frames <= self.room:
            return [pieces]
        order = seeds.keys(seeds.key(self._key, "pieces", epoch), pieces).argsort()
        return np.array_split(order, -(-len(order) // (self.room // _PIECE)))

    def _load(self, pieces: np.ndarray) -> tuple[Batch, torch.Tensor]:
        """Return the frames of a block, and the rows among them that are its examples."""
        if self._held is None or not np.array_equal(self._held[0], pieces):
            self._held, parts, own = None, [], []
            for piece in np.sort(pieces).tolist():
                episode, start, stop = self._pieces[piece].tolist()
                end = min(stop + self.stride, self.recordings.dataset.lengths[episode])
                read = torch.arange(first := max(0, start - self.before), end)
                part = self.recordings.read(episode, first, end, self.horizon)
                parts.append(part | {"frame": read - start + self._first_frames[piece]})
                own.append((read >= start) & (read < stop))
            self._held = pieces, concat(parts), torch.cat(own).nonzero()[:, 0]
        return self._held[1:]

    def _examples(self, pieces: np.ndarray, chosen: np.ndarray, first: int) -> Batch:
        block, own = self._load(pieces)
        keys = torch.from_numpy(seeds.keys(self._key, first + np.arange(len(chosen))))
        return self._drawn(block, own[torch.from_numpy(chosen)], keys) | {"key": keys}

    def _drawn(self, block: Batch, rows: torch.Tensor, keys: torch.Tensor) -> Batch:
        batch: Batch = select(block, rows)
        if self.stride:
            batch["offset"] = draw_offsets(batch["following"], self.stride, Rng(keys))
            batch["later"] = select(block["obs"], rows + batch["offset"])
        return batch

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
            parts.append(self._examples(pieces, rows, at))
            at += len(rows)
        batch: Batch = parts[0] if len(parts) == 1 else concat(parts)
        config = self.recordings.config
        for obs in (batch[name] for name in ("obs", "later") if name in batch):
            rng = Rng(batch["key"] ^ 1)  # the frames of a pair are changed alike
            for name, images in obs["images"].items():
                obs["images"][name] = augmented(images, rng, config.shift, config.jitter)
        return batch
