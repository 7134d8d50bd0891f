"""Examples from recorded episodes."""

import os
import shutil
import tempfile
from typing import Any

import torch

from etude.core import partition, seeds
from etude.core.batch import Batch, select
from etude.core.console import warn
from etude.core.embodiment import Observation
from etude.core.tree import fill, leaves
from etude.data.stream import Stream
from etude.sources.embodied.drivers import Acting
from etude.sources.embodied.units import UnitSource


class FeatureCache:
    """Keeps what a frozen backbone made of each frame in a temporary file, not in memory."""

    def __init__(self, acting: Acting, frames: int) -> None:
        self.acting, self._known = acting, torch.zeros(frames, dtype=torch.bool)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - until `close`
        self._like: Any = None
        self._fits = True

    def _remember(self, frames: list[int], features: Any) -> None:
        rows = torch.cat(
            [x.reshape(len(x), -1).contiguous().view(torch.uint8) for x in leaves(features)], 1
        )
        if self._like is None:
            self._like, self._size = select(features, torch.tensor([0])), rows.shape[1]
            needed, folder = self._size * len(self._known), tempfile.gettempdir()
            self._fits = needed < shutil.disk_usage(folder).free / 2
            if not self._fits:
                warn(
                    f"The frozen backbone runs in every epoch, as its features ({needed / 1e9:.1f} "
                    f"GB) would fill {folder}. Set TMPDIR to a larger disk."
                )
        if self._fits:
            for frame, row in zip(frames, rows.numpy(), strict=True):
                os.pwrite(self._file.fileno(), row.data, frame * self._size)
            self._known[frames] = True

    def digest(self, obs: Observation, frames: torch.Tensor) -> Observation:
        new = {int(frames[row]): row for row in (~self._known[frames]).nonzero()[:, 0].tolist()}
        if new and self._fits:
            fresh = select(obs, torch.tensor(list(new.values())))
            self._remember(list(new), self.acting.digest(fresh)["features"])
        if not self._fits:
            return self.acting.digest(obs)
        rows = torch.empty(len(frames), self._size, dtype=torch.uint8)
        for frame, row in zip(frames.tolist(), rows.numpy(), strict=True):
            os.preadv(self._file.fileno(), [row.data], frame * self._size)
        like = leaves(self._like)
        parts = zip(rows.split([x.nbytes for x in like], 1), like, strict=True)
        features = (
            part.flatten().clone().view(x.dtype).reshape(-1, *x.shape[1:]) for part, x in parts
        )
        return obs | {"images": {}, "features": fill(self._like, features)}

    def close(self) -> None:
        self._file.close()


class Examples:
    """A stream's examples as a policy takes them."""

    def __init__(self, stream: Stream, acting: Acting) -> None:
        self.stream, self.acting, config = stream, acting, stream.recordings.config
        repeats = acting.policy.caches and not (config.shift or config.jitter)
        self._cache = FeatureCache(acting, stream.frames) if repeats else None

    def take(self, positions: range, rows: torch.Tensor | None = None) -> Batch:
        batch = self.stream.take(positions)
        batch = batch if rows is None else select(batch, rows)
        obs = self._digested(batch["obs"], frames := batch.pop("frame"))
        if "later" in batch:
            obs = obs | {"later": self._digested(batch.pop("later"), frames + batch["offset"])}
        return batch | {"obs": obs}

    def _digested(self, obs: Observation, frames: torch.Tensor) -> Observation:
        return self._cache.digest(obs, frames) if self._cache else self.acting.digest(obs)

    def beside(self, clock: int, ids: torch.Tensor) -> Batch:
        """Return an example for each id, from the `clock`-th stretch of the stream."""
        size, key = min(self.stream.frames, self.stream.room // 4), seeds.key("demo", clock)
        keys = torch.from_numpy(seeds.keys(key, ids.numpy()))
        return self.take(range(clock * size, (clock + 1) * size), keys % size) | {"key": keys}

    def close(self) -> None:
        if self._cache:
            self._cache.close()


class FrameSource(UnitSource):
    """Yields its units of `size` examples, which are shared out over `total` units."""

    def __init__(self, examples: Examples, size: int, units: range, total: int) -> None:
        super().__init__()
        self.examples, self.size, self.close = examples, size, examples.close  # type: ignore[method-assign]
        shares = partition.evenly(range(size), total)[units.start : units.stop]
        self._rows = range(shares[0].start, shares[-1].stop)
        self._units = torch.tensor(units).repeat_interleave(torch.tensor(list(map(len, shares))))

    def collect(self, version: int) -> Batch:
        first = self.clock * self.size
        positions = range(first + self._rows.start, first + self._rows.stop)
        batch, ones = self.examples.take(positions), torch.ones_like(self._units)
        ids = {"unit": self._units, "group": torch.tensor(positions), "length": ones}
        return self._finished(batch | ids | {"weight": ones.float()}, version)
