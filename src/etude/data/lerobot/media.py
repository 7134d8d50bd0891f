"""Turns frames into PNG and MP4, and back."""

import io
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from etude.core.errors import DamagedError, InputError, first_line, require
from etude.data.lerobot.files import FETCH_AGAIN, check_mp4

# Pillow hands some other formats to outside programs.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
# Every second frame is a key frame, so that a frame anywhere is cheap to read.
_H264 = {"g": "2", "bf": "0", "crf": "18", "preset": "veryfast"}


def _require_size(found: tuple[int, int], size: list[int], where: str) -> None:
    if list(found) != size:
        raise InputError(
            f"{where} is {found[0]}×{found[1]}, and meta/info.json says {size[0]}×{size[1]}. "
            "Correct the feature there."
        )


def encode_png(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    require("PIL.Image", "robot").fromarray(frame).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def decode_image(data: bytes, size: list[int], where: str) -> np.ndarray:
    pillow = require("PIL.Image", "robot")
    try:
        image = pillow.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if [image.height, image.width] == size:
            image = image.convert("RGB")
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError):
        raise DamagedError(f"{where} is not a whole image. {FETCH_AGAIN}") from None
    _require_size((image.height, image.width), size, where)
    return np.asarray(image)


def pixel_format(height: int, width: int) -> str:
    """Players know 4:2:0 best, but it has no odd sizes."""
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def encode_video(frames: np.ndarray, rate: Fraction) -> bytes:
    av, buffer = require("av", "robot"), io.BytesIO()
    if "libx264" not in av.codecs_available:
        raise InputError("This build of av can't write H.264. Install its wheel, or store images.")
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, options=dict(_H264))
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pixel_format(*frames.shape[1:3])
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = number, 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def _nearest(
    container: Any, second: float, times: np.ndarray, reach: float, out: np.ndarray, where: str
) -> np.ndarray:
    """Decode from `second` on, and return for which `times` no frame was within `reach`."""
    stream = container.streams.video[0]
    container.seek(int(second / stream.time_base), stream=stream)
    gaps, end = np.full(len(times), reach), times.max()
    for frame in container.decode(stream):
        if frame.time is None:
            continue
        gap = np.abs(times - frame.time)
        if (closer := gap < gaps).any():
            _require_size((frame.height, frame.width), list(out.shape[1:3]), where)
            out[closer], gaps[closer] = frame.to_ndarray(format="rgb24"), gap[closer]
        if frame.time > end - reach / 10:
            break
    return gaps == reach


def decode_video(path: Path, times: np.ndarray, fps: float, size: list[int]) -> np.ndarray:
    """Return the frame nearest to each of `times`, which are seconds and may be rounded."""
    av, out = require("av", "robot"), np.empty((len(times), *size, 3), np.uint8)
    try:
        # Left to guess, FFmpeg takes names for addresses, and follows playlists.
        with av.open(str(path.absolute()), format="mp4", metadata_errors="ignore") as container:
            if not container.streams.video:
                raise DamagedError(f"{path} holds no video. {FETCH_AGAIN}")
            container.streams.video[0].thread_count = 1  # threads cost more than a few frames do
            # A seek may land on a key frame that is stored before the wanted one but shown after.
            for back in (-0.1 / fps, 1.0, 30.0):
                second = max(0.0, float(times.min()) - back)
                missed = _nearest(container, second, times, 0.5 / fps, out, str(path))
                if not missed.any():
                    return out
    except av.FFmpegError as error:
        check_mp4(path)
        raise DamagedError(
            f"{path} can't be decoded ({first_line(error)}). {FETCH_AGAIN}"
        ) from None
    raise DamagedError(
        f"{path} has no frame at {times[missed][0]:.3f} s, where the data set expects one. "
        f"{FETCH_AGAIN}"
    )
