"""Recorded frames with those before and after them, from which a world model learns."""

import torch

from etude.core.batch import Batch, select
from etude.core.tree import tree_map
from etude.data.recordings import Recordings
from etude.data.stream import Stream


class Clips(Stream):
    """An example's `obs` has `context` frames up to its own, and one after each of its actions.

    `ended` and `success` tell of those. An episode as long as the longest has run out of time,
    and not ended.
    """

    def __init__(self, recordings: Recordings, context: int, horizon: int, seed: int) -> None:
        recordings.annotate = recordings.outcomes
        super().__init__(recordings, horizon, seed, horizon, before=context - 1)
        self.longest = recordings.longest()

    def _drawn(self, block: Batch, rows: torch.Tensor, keys: torch.Tensor) -> Batch:
        batch: Batch = select({key: x for key, x in block.items() if key != "obs"}, rows)
        offsets = torch.arange(-self.before, self.horizon + 1)
        earlier, later = batch["steps"] - batch["steps_left"], batch["following"]
        times = rows[:, None] + offsets.clamp(-earlier[:, None], later[:, None])
        obs, after = block["obs"], times[:, -self.horizon :]
        clip = tree_map(lambda x: x[times], {key: obs[key] for key in ("images", "state")})
        clip |= {
            "instruction": obs["instruction"][rows],
            "ended": (block["steps_left"][after] == 0) & (batch["steps"] < self.longest)[:, None],
            "success": block["success"][after],
        }
        mask = batch["mask"] & (offsets[-self.horizon :] <= later[:, None])
        return batch | {"obs": clip, "mask": mask}
