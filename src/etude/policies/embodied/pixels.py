"""Scales and normalises images as `transformers` does, on their device and without torchvision."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from etude.core.errors import InputError

_FILTERS = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


class Pixels:
    """Follows an image processor's config."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if (resample := settings.get("resample", 3)) not in _FILTERS:
            raise InputError(
                f"The model's image processor has resample={resample}, which torch lacks. Set it "
                "to 2 (bilinear) or 3 (bicubic) in a copy of the model."
            )
        self.filter = _FILTERS[resample]
        rescales = settings.get("do_rescale", True)
        self.white = 1 / settings.get("rescale_factor", 1 / 255) if rescales else 1.0
        normalizes = settings.get("do_normalize", True)
        self.mean = settings.get("image_mean", 0.5) if normalizes else 0.0
        self.std = settings.get("image_std", 0.5) if normalizes else 1.0

    def __call__(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        """Take uint8 [B, H, W, 3], and return float32 [B, 3, *size]."""
        x = images.permute(0, 3, 1, 2)
        if x.shape[2:] != size:
            smooth = self.filter != "nearest-exact"
            x = x.contiguous() if x.is_cpu else x.float()  # only the CPU scales bytes
            x = nn.functional.interpolate(x, size, mode=self.filter, antialias=smooth)
            x = x.clamp(0, 255).round() if x.is_floating_point() else x
        mean, std = (
            torch.tensor(values, device=x.device).view(-1, 1, 1) * self.white
            for values in (self.mean, self.std)
        )
        return (x - mean) / std
