"""Turns an episode and its metadata into the bytes of v3.0 files."""

import json
from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment
from etude.core.errors import InputError, require
from etude.data.lerobot import media
from etude.data.lerobot.info import ACTION, CAMERA, STATE

Features = dict[str, dict[str, Any]]

COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_IMAGE_GROUP_BYTES = 2**20


def scalar(dtype: str) -> dict[str, Any]:
    return {"dtype": dtype, "shape": [1], "names": None}


def features_of(embodiment: Embodiment, fps: float, video: bool) -> Features:
    """Return the features of meta/info.json, but for an episode's further columns."""
    features: Features = {}
    for key, size, names in (
        (ACTION, embodiment.action_size, embodiment.action_names),
        (STATE, embodiment.state_size, embodiment.state_names),
    ):
        if size:
            features[key] = {"dtype": "float32", "shape": [size], "names": names and list(names)}
    for name, (height, width) in sorted(embodiment.cameras.items()):
        if set(name) & set("/\\{"):
            raise InputError(
                f"A LeRobot data set can't have the camera '{name}', since the name becomes a "
                "folder's. Rename it, without slashes or braces."
            )
        details: dict[str, Any] = {"is_depth_map": False}
        if video:
            details |= {
                "video.height": height,
                "video.width": width,
                "video.channels": 3,
                "video.codec": "h264",
                "video.pix_fmt": media.pixel_format(height, width),
                "video.fps": fps,
                "has_audio": False,
            }
        features[CAMERA + name] = {
            "dtype": "video" if video else "image",
            "shape": [height, width, 3],
            "names": ["height", "width", "channels"],
            "info": details,
        }
    return features | {"timestamp": scalar("float32")} | {key: scalar("int64") for key in COUNTERS}


def to_json(data: Any) -> bytes:
    return (json.dumps(data, indent=2) + "\n").encode()


def to_parquet(table: Any, **options: Any) -> bytes:
    sink = require("pyarrow", "robot").BufferOutputStream()
    require("pyarrow.parquet", "robot").write_table(
        table, sink, write_page_checksum=True, **options
    )
    return sink.getvalue().to_pybytes()


def frames_file(values: dict[str, np.ndarray], features: Features) -> bytes:
    arrow = require("pyarrow", "robot")
    kinds: Features = {}
    columns, image_bytes = {}, 0
    for key, feature in features.items():
        value, kind = values[key], {"_type": "Value", "dtype": feature["dtype"]}
        if feature["dtype"] == "image":
            cells = [{"bytes": media.encode_png(frame), "path": None} for frame in value]
            layout = arrow.struct({"bytes": arrow.binary(), "path": arrow.string()})
            columns[key], kinds[key] = arrow.array(cells, layout), {"_type": "Image"}
            image_bytes = max(image_bytes, value[0].nbytes)
        elif feature["shape"] == [1]:
            columns[key], kinds[key] = arrow.array(value.ravel()), kind
        elif feature["dtype"] != "video":
            size = value.shape[1]
            columns[key] = arrow.FixedSizeListArray.from_arrays(value.ravel(), size)
            kinds[key] = {"_type": "Sequence", "feature": kind, "length": size}
    # By this the `datasets` library, and so the hub's viewer, knows the images as such.
    table = arrow.table(
        columns, metadata={"huggingface": json.dumps({"info": {"features": kinds}})}
    )
    # Small row groups let a reader take a few images without decoding all before them.
    rows = max(16, _IMAGE_GROUP_BYTES // image_bytes) if image_bytes else len(table)
    return to_parquet(table, row_group_size=rows, use_dictionary=False)


def tasks_file(tasks: list[str]) -> bytes:
    """lerobot reads this with pandas, and expects the texts as the index."""
    arrow = require("pyarrow", "robot")
    types = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": key, "field_name": key, "pandas_type": a, "numpy_type": b, "metadata": None}
        for key, (a, b) in types.items()
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    data = {"task_index": list(range(len(tasks))), "task": tasks}
    return to_parquet(arrow.table(data, metadata={"pandas": json.dumps(pandas)}))
