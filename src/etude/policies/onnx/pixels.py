"""Scales bytes as torch does on the CPU, whose roundings ONNX's Resize does not follow."""

import numpy as np
import torch
from torch import Tensor, nn

from etude.policies.embodied.pixels import Pixels


def _weights(before: int, after: int, mode: str) -> np.ndarray:
    """Return [before, after], in the fixed point of 16 bits that torch sums in."""
    rows = torch.eye(before, dtype=torch.float64)[None, :, None].expand(-1, -1, 2, -1)
    smooth = mode != "nearest-exact"
    exact = nn.functional.interpolate(rows, (2, after), mode=mode, antialias=smooth)[0, :, 0]
    bits = next((b for b in range(22) if exact.max() * 2 ** (b + 1) + 0.5 >= 2**15), 22)
    return (exact.sign() * (exact.abs() * 2**bits + 0.5).floor() / 2**bits).numpy()


class ScaledPixels(nn.Module):
    """Stands in for `pixels`, for images of the given sizes."""

    def __init__(self, pixels: Pixels, sizes: list[list[int]], side: int) -> None:
        super().__init__()
        self.pixels = pixels
        for length in {length for size in sizes for length in size} - {side}:
            weights = torch.from_numpy(_weights(length, side, pixels.filter))
            self.register_buffer(f"from_{length}", weights)

    def forward(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        x = images.permute(0, 3, 1, 2)
        for _ in range(2):  # across, and then down
            if x.shape[3] != size[0]:
                x = (x.double() @ getattr(self, f"from_{x.shape[3]}") + 0.5).floor().clamp(0, 255)
            x = x.transpose(2, 3)
        return self.pixels(x.permute(0, 2, 3, 1).float(), size)
