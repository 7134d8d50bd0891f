"""Turns the cells that hold or name images into the bytes of image files."""

import base64
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from etude.core.errors import InputError, first_line, require
from etude.data.problems.cells import is_empty
from etude.data.rows.csv_files import parse_literal

_NAMED = re.compile(r"^data:image/|\.(png|jpe?g|gif|webp|bmp|tiff?)(\?.*)?$", re.IGNORECASE)
_BASE64 = ("iVBORw0KGgo", "/9j/4")  # how PNG and JPEG files start


def images_in(value: Any) -> list[Any]:
    value = parse_literal(value)
    listed = value if isinstance(value, list | tuple) else [value]
    return [image for image in listed if not is_empty(image)]


def holds_images(value: Any) -> bool:
    """A column named `image` may as well hold a container's name."""
    return any(map(_is_image, images_in(value)))


def _is_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(_BASE64) or bool(_NAMED.search(value.strip()))
    if isinstance(value, dict):
        return bool(value.keys() & {"bytes", "path", "url", "image"})
    return isinstance(value, bytes | os.PathLike) or hasattr(value, "__array_interface__")


class Pictures:
    """Reads image files when they are needed, and takes them along when it is pickled."""

    def __init__(self) -> None:
        self._files: dict[str, bytes | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_files": {path: self._file(path) for path in self._files}}

    def read(self, value: Any, folder: str) -> bytes:
        data = self._bytes(value, folder)
        pillow = require("PIL.Image", "llm")
        try:
            pillow.open(io.BytesIO(data)).close()
        except (OSError, ValueError, pillow.DecompressionBombError) as error:
            reason = first_line(error).partition(" <_io")[0]
            raise InputError(
                f"{value!r:.60} is no image that can be used ({reason}). Save it as PNG or JPEG."
            ) from None
        return data

    def _bytes(self, value: Any, folder: str) -> bytes:
        if isinstance(value, dict):
            held = (value.get(name) for name in ("bytes", "path", "url", "image"))
            value = next((item for item in held if not is_empty(item)), value)
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str | os.PathLike):
            return _encoded(value)
        text = os.fspath(value).strip()
        if text.startswith(("data:", *_BASE64)):
            try:
                return base64.b64decode(text.rpartition(",")[2])
            except ValueError:
                raise InputError(
                    f"the image {text:.40}... is not whole base64. Encode it again."
                ) from None
        if re.match(r"\w\w+://", text := text.removeprefix("file://")):
            raise InputError(
                f"the image {text:.200} is a URL, and those are never fetched. Download it and "
                "give its path, or set data.image_keys=[] to leave a column of images out."
            )
        return self._file(os.path.join(folder, os.path.expanduser(text.replace("\\", "/"))))

    def _file(self, path: str) -> bytes:
        if carried := self._files.setdefault(path, None):
            return carried
        if not os.path.isfile(path):
            raise InputError(
                f"there is no image file {path:.300}. A relative path counts from the data file's "
                "folder; data.image_keys=[] leaves a column of images out."
            )
        try:
            return Path(path).read_bytes()
        except OSError as error:
            raise InputError(
                f"can't read {path}: {error.strerror}. Check its permissions."
            ) from None


def _encoded(image: Any) -> bytes:
    pillow = require("PIL.Image", "llm")
    if not isinstance(image, pillow.Image):
        array = np.asarray(image if hasattr(image, "shape") else None)
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            raise InputError(
                f"{image!r:.60} is no image. Give a file's path or bytes, a data URL, a PIL image, "
                "or a uint8 array [height, width, 3]."
            )
        image = pillow.fromarray(array)
    file = io.BytesIO()
    (image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")).save(file, "PNG")
    return file.getvalue()
