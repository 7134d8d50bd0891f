"""STEAM's ensemble, and the advantages that it gives (arXiv:2606.29834).

Each member tells from two frames of a good episode how many steps lie between them, forward or
backward. On any episode, the offset that it then sees is how much progress was made.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor

from etude.algorithms.imitation import RatingConfig
from etude.core.batch import Batch
from etude.core.interfaces import Algorithm, Context, Outputs


def offset_bins(offsets: Tensor, stride: int, bins: int) -> Tensor:
    """Cut the offsets -stride, ..., -1, 1, ..., stride into bins of one width."""
    return (offsets + stride - (offsets > 0).long()) * bins // (2 * stride)


def progress(logits: Tensor) -> Tensor:
    """Return the least expected signed bin of the members of [B, M, N], from -1 to 1."""
    ahead = torch.arange(1, logits.shape[2] // 2 + 1, device=logits.device)
    signed = torch.cat([-ahead.flip(0), ahead]) / len(ahead)
    return (logits.softmax(2) @ signed).amin(1)


class Steam(Algorithm):
    class Config(RatingConfig):
        head = "offsets"

        name: str = "steam"
        stride: PositiveInt = 32
        """The most steps between two frames, and those over which an advantage is taken."""
        rescale: bool = False
        """Stretch each episode to the longest, so that a step of a quick one counts for more."""

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        return batch | {"weight": batch["weight"] * (batch["offset"] > 0)}

    def loss(self, outputs: Outputs, minibatch: Batch) -> Outputs:
        offset, stride = minibatch["offset"], self.config.stride
        if self.config.rescale:
            offset = (offset * self.config.longest / minibatch["steps"]).round().long()
        offset = offset.clamp(1, stride)
        logits = torch.stack([outputs["logits"], outputs["reversed"]], 1)  # [B, 2, M, N]
        target = offset_bins(torch.stack([offset, -offset], 1), stride, logits.shape[3])
        target = target[..., None, None].expand(-1, -1, logits.shape[2], 1)
        return {
            "loss": -logits.log_softmax(3).gather(3, target).mean((1, 2, 3)),
            "accuracy": (logits.argmax(3, keepdim=True) == target).float().mean((1, 2, 3)),
        }

    def advantages(self, outputs: Outputs, episode: Batch) -> Tensor:
        """Return one for each frame of a whole episode, whose pairs are as far apart as can be.

        A shorter pair would show less progress, and so mark the very steps that finish a task as
        bad. The last frames therefore share the last whole stride.
        """
        offset, stride = episode["offset"], self.config.stride
        last = max(0, len(offset) - 1 - stride)
        paces = progress(outputs["logits"]) * stride / offset.clamp(min=1)
        return paces[torch.arange(len(offset)).clamp(max=last)]
