"""Images as servers take them."""

import base64
import functools
import io
from collections.abc import Sequence

from etude.policies.vision import Sight, opened


def collapse(prompt: Sequence[int], placeholder: int | None, images: int) -> list[int]:
    """Leave one placeholder for each image, as a server repeats it by itself."""
    tokens: list[int] = []
    for token in prompt:
        if token == placeholder and tokens[-1:] == [token] and tokens.count(token) <= images:
            continue
        tokens.append(token)
    return tokens


@functools.lru_cache(maxsize=64)
def data_url(sight: Sight, file: bytes) -> str:
    """Turn, flatten and resize an image as the trainer does, as each server has its own way."""
    rows, columns = sight.shape(file)
    side, buffer = sight.merge * sight.processor.patch_size, io.BytesIO()
    sized = opened(file).resize((columns * side, rows * side), sight.processor.resample)
    sized.info.clear()
    sized.save(buffer, "png", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
