"""Images as servers take them."""

import base64
import functools
import io
from collections.abc import Sequence

from etude.core.errors import require


def collapse(prompt: Sequence[int], placeholder: int | None, images: int) -> list[int]:
    """Leave one placeholder for each image, as a server repeats it by itself."""
    tokens: list[int] = []
    for token in prompt:
        if token == placeholder and tokens[-1:] == [token] and tokens.count(token) <= images:
            continue
        tokens.append(token)
    return tokens


@functools.lru_cache(maxsize=64)
def data_url(file: bytes) -> str:
    """Settle rotation and transparency as the trainer does, as each server has its own way."""
    images, operations = require("PIL.Image", "llm"), require("PIL.ImageOps", "llm")
    image = images.open(io.BytesIO(file))
    kind, turned = image.format, image.getexif().get(0x0112, 1) != 1
    if turned or image.mode != "RGB" or "transparency" in image.info or kind not in ("PNG", "JPEG"):
        plain, buffer = operations.exif_transpose(image).convert("RGB"), io.BytesIO()
        plain.info.clear()
        plain.save(buffer, "png", compress_level=1)
        kind, file = "PNG", buffer.getvalue()
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file).decode()}"
