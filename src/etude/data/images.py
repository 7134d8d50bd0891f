"""Changes to uint8 images [B, H, W, 3]."""

import torch
from torch import Tensor
from torch.nn import functional

from etude.core.rng import Rng


def resized(images: Tensor, size: tuple[int, int] | None) -> Tensor:
    if size is None or images.shape[1:3] == size:
        return images
    scaled = functional.interpolate(
        images.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True
    )
    return scaled.permute(0, 2, 3, 1).contiguous()


def augmented(images: Tensor, rng: Rng, shift: float, jitter: float) -> Tensor:
    """Move each image, repeating its edge, and vary its colours."""
    if shift:
        moves = (2 * rng.uniform(2) - 1) * shift * torch.tensor(images.shape[1:3])
        rows, columns = (
            (torch.arange(size) + move.round().long()[:, None]).clamp(0, size - 1)
            for size, move in zip(images.shape[1:3], moves.T, strict=True)
        )
        images = images[torch.arange(len(images))[:, None, None], rows[..., None], columns[:, None]]
    if jitter:
        factors = 1 + jitter * (2 * rng.uniform(3, 1, 1, 1) - 1)
        step = max(1, 2**22 // images[0].numel())  # all at once would take four times the memory
        images = torch.cat(list(map(_recoloured, images.split(step), factors.split(step))))
    return images


def _recoloured(images: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = factors.unbind(1)
    values = images * brightness
    values = values.mean((1, 2, 3), keepdim=True).lerp(values, contrast)
    values = values.mean(3, keepdim=True).lerp(values, saturation)
    return values.round_().clamp_(0, 255).to(torch.uint8)
