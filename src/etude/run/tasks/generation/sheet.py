"""Draws samples.png: a row for each held-out prompt, before training and after it."""

import base64
import io
import itertools
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from etude.core.disk import atomic_file

_HEIGHT, _FRAMES, _LABEL, _GAP, _LINE = 96, 4, 170, 6, 14


def entry(row: int, prompt: str, pixels: np.ndarray, reward: float | None) -> dict[str, Any]:
    """Return a sample as JSON, for a checkpoint. A video is some of its frames side by side."""
    if pixels.ndim == 4:
        chosen = np.linspace(0, len(pixels) - 1, min(_FRAMES, len(pixels))).round().astype(int)
        pixels = np.concatenate(pixels[chosen], axis=1)
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((image.width, _HEIGHT))
    image.save(file, "PNG")
    png = base64.b64encode(file.getvalue()).decode()
    return {"row": row, "prompt": prompt, "png": png, "reward": reward}


def _opened(sample: dict[str, Any]) -> Image.Image:
    image = Image.open(io.BytesIO(base64.b64decode(sample["png"])))
    size = image.width * _HEIGHT // image.height, _HEIGHT
    return image.resize(size, Image.Resampling.NEAREST)


def write(path: Path, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
    """Both sides of a row start from the same noise. A sample's reward stands below it."""
    rows = [list(row) for _, row in itertools.groupby(after, lambda sample: sample["row"])]
    step, tall = _opened(after[0]).width + _GAP, _HEIGHT + _LINE + _GAP
    side = len(rows[0]) * step + 3 * _GAP
    sides = {"Before": before, "After": after} if before else {"After": after}
    sheet = Image.new("RGB", (_LABEL + len(sides) * side, _LINE + _GAP + len(rows) * tall), "white")
    pen = ImageDraw.Draw(sheet)
    for place, name in enumerate(sides):
        pen.text((_LABEL + place * side, 2), name, "black")
    for number, row in enumerate(rows):
        top, prompt = _LINE + _GAP + number * tall, row[0]["prompt"]
        pen.text((_GAP, top), textwrap.fill(prompt, 28, max_lines=7), "black")
        for place, samples in enumerate(sides.values()):
            mine = [s for s in samples if (s["row"], s["prompt"]) == (number, prompt)]
            for column, sample in enumerate(mine[: len(row)]):
                left = _LABEL + place * side + column * step
                sheet.paste(_opened(sample), (left, top))
                if sample["reward"] is not None:
                    pen.text((left, top + _HEIGHT), f"{sample['reward']:.3g}", "black")
    with atomic_file(path) as draft:
        sheet.save(draft, "PNG")
