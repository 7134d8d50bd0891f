"""Makes images and prompts what OpenVLA's and OpenVLA-OFT's evaluation give their models."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from etude.core.embodiment import unpack_texts

_PROMPT = "In: What action should the robot take to {}?\nOut:"
_SPACE = 29871  # Llama 2's, which training saw between the prompt and the actions
_CROPPED_AREA = 0.9


def like_training_data(image: np.ndarray, side: int) -> np.ndarray:
    """Pass an image of another size through JPEG and Lanczos, as the RLDS data sets were."""
    from PIL import Image

    if image.shape[:2] == (side, side):
        return image
    Image.fromarray(image).save(stored := io.BytesIO(), "JPEG", quality=95)
    return np.array(Image.open(stored).resize((side, side), Image.Resampling.LANCZOS))


def center_cropped(images: np.ndarray, side: int) -> np.ndarray:
    """Sample [B, H, W, 3] as TensorFlow's `crop_and_resize` does, and round as it does."""
    places = torch.linspace(-1, 1, side) * math.sqrt(_CROPPED_AREA)
    grid = torch.stack(torch.meshgrid(places, places, indexing="xy"), 2)
    x = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    x = nn.functional.grid_sample(x, grid.expand(len(x), -1, -1, -1), align_corners=True)
    return (x * 255.5).byte().permute(0, 2, 3, 1).numpy()


def pixels(processor: Any, images: Tensor, *, lanczos: bool, center_crop: bool) -> Tensor:
    """Take uint8 [B, H, W, 3], and return the channels of both vision towers."""
    from PIL import Image

    side, arrays = processor.input_sizes[0][-1], images.cpu().numpy()
    if lanczos:
        arrays = np.stack([like_training_data(image, side) for image in arrays])
    if center_crop:
        arrays = center_cropped(arrays, side)
    made = [processor.apply_transform(Image.fromarray(image)) for image in arrays]
    return torch.stack(made).to(images.device)


def prompts(tokenizer: Any, instructions: Tensor) -> tuple[Tensor, Tensor]:
    """Return ids and their mask. Padding follows the first token, so that all rows end together."""
    texts, index = unpack_texts(instructions.cpu().numpy())
    rows: Sequence[list[int]] = tokenizer([_PROMPT.format(t.lower()) for t in texts]).input_ids
    rows = [row if row[-1] == _SPACE else [*row, _SPACE] for row in rows]
    longest = max(map(len, rows))
    padded = [row[:1] + [-1] * (longest - len(row)) + row[1:] for row in rows]
    ids = torch.tensor(padded)[index].to(instructions.device)
    return ids.clamp(min=0), ids >= 0
