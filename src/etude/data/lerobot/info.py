"""What meta/info.json and meta/etude.json say about a data set."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from etude.core.embodiment import ActionMode, Embodiment
from etude.core.errors import DamagedError, InputError, first_line, suggest
from etude.core.text import read_text
from etude.data.lerobot.files import opened

INFO, FACTS, STATS = "meta/info.json", "meta/etude.json", "meta/stats.json"
TASKS, EPISODES = "meta/tasks.parquet", "meta/episodes"
ACTION, STATE, CAMERA = "action", "observation.state", "observation.images."
FORMAT = 1

M = TypeVar("M", bound=BaseModel)


class Feature(BaseModel):
    dtype: str
    shape: list[NonNegativeInt]
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_picture(self) -> bool:
        return self.dtype in ("image", "video")

    @property
    def details(self) -> dict[str, Any]:
        return (self.video_info or {}) | (self.info or {})

    @property
    def size(self) -> int:
        return self.shape[0] if self.shape else 1

    def labels(self) -> list[str] | None:
        """Return one name for each dimension, from a list, groups of names or their positions."""
        names = self.names
        if isinstance(names, dict):
            by_position = all(isinstance(value, int) for value in names.values())
            names = sorted(names, key=names.__getitem__) if by_position else list(names.values())
        if not isinstance(names, list):
            return None
        flat = [name for item in names for name in (item if isinstance(item, list) else [item])]
        return flat if len(flat) == self.size and all(isinstance(n, str) for n in flat) else None


class Info(BaseModel):
    codebase_version: str
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    features: dict[str, Feature]
    total_episodes: NonNegativeInt
    total_frames: NonNegativeInt = 0
    total_tasks: NonNegativeInt = 0
    chunks_size: PositiveInt = 1000
    data_path: str
    video_path: str | None = None


class Facts(BaseModel, extra="forbid"):
    """What LeRobot has no place for. Anyone may write this file beside another's data set."""

    format: PositiveInt
    fps_stated: bool = True
    action_units: list[str] | None = None
    action_mode: ActionMode | None = None
    action_low: list[float] | None = None
    action_high: list[float] | None = None
    notes: dict[int, dict[str, Any]] | None = None
    """A writer's notes by the number of episodes, of which meta/info.json decides the last."""


def parse_object(text: str, where: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(
            f"{where} is not valid JSON ({first_line(error)}). Mend it, or copy it again."
        ) from None
    if not isinstance(found, dict):
        raise DamagedError(f"{where} does not hold a JSON object. Mend it, or copy it again.")
    return found


def read_metadata(path: Path) -> str:
    with opened(path):
        return read_text(path)


def validated(model: type[M], data: dict[str, Any], where: str) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        key = "/".join(map(str, first["loc"]))
        cause = "is missing" if first["type"] == "missing" else f"is wrong ({first['msg']})"
        raise DamagedError(f"{where}: '{key}' {cause}. Mend it, or copy the file again.") from None


def read_info(root: Path) -> Info:
    path = root / INFO
    data = parse_object(read_metadata(path), str(path))
    if (version := data.get("codebase_version")) not in ("v2.1", "v3.0"):
        raise InputError(
            f"{path} has codebase_version {version!r}, and Etude reads 'v2.1' and 'v3.0'. "
            "Convert an older data set with lerobot, or upgrade Etude for a newer one."
        )
    if (storage := data.get("storage_format")) not in (None, "lerobot"):
        raise InputError(
            f"{path} has storage_format {storage!r}. Use the data set's Parquet and MP4 form."
        )
    return validated(Info, data, str(path))


def read_facts(root: Path) -> Facts:
    if not (path := root / FACTS).exists() and not path.is_symlink():
        return Facts(format=FORMAT)
    data = parse_object(read_metadata(path), str(path))
    if isinstance(version := data.get("format"), int) and version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this Etude reads up to {FORMAT}. Upgrade Etude."
        )
    return validated(Facts, data, str(path))


def _image_size(key: str, feature: Feature, path: Path) -> list[int] | None:
    """Return [height, width], or None for a depth map."""
    details, shape = feature.details, feature.shape
    if details.get("is_depth_map") or details.get("video.is_depth_map"):
        return None
    shape = [*shape, 1] if len(shape) == 2 else shape
    if len(shape) != 3 or 0 in shape or not {shape[0], shape[2]} & {1, 3, 4}:
        raise InputError(
            f"{path}: '{key}' has the shape {feature.shape}, which is not an image's. "
            "Give it as [height, width, 3]."
        )
    # Published data sets often misname the axes, so the names only break a tie.
    named_first = isinstance(feature.names, list) and "chan" in str(feature.names[:1])
    channels_first = shape[2] not in (1, 3, 4) or (shape[0] in (1, 3, 4) and named_first)
    channels, *size = shape if channels_first else (shape[2], *shape[:2])
    if channels == 1 and "depth" in key:
        return None
    measured: list[Any] = [details.get("video.height"), details.get("video.width")]
    known = feature.dtype == "video" and all(isinstance(n, int) and n > 0 for n in measured)
    return measured if known else size


def find_cameras(info: Info, root: Path) -> dict[str, tuple[str, list[int]]]:
    """Return each camera's feature and [height, width], by its short name."""
    cameras: dict[str, tuple[str, list[int]]] = {}
    for key in sorted(info.features, key=lambda key: (not key.startswith(CAMERA), key)):
        feature = info.features[key]
        if feature.is_picture and (size := _image_size(key, feature, root / INFO)):
            name = key.removeprefix(CAMERA if key.startswith(CAMERA) else "observation.")
            cameras[key if name in cameras else name] = key, size
    return dict(sorted(cameras.items()))


def describe(info: Info, facts: Facts, root: Path) -> Embodiment:
    action, state = info.features.get(ACTION), info.features.get(STATE)
    if action is None:
        raise InputError(
            f"{root / INFO} has no feature 'action', so there is nothing to learn from. "
            f"Store the actions under that name. {suggest(ACTION, info.features)}".strip()
        )
    for key, feature in ((ACTION, action), (STATE, state)):
        if feature and (len(feature.shape) > 1 or feature.dtype in ("string", "image", "video")):
            raise InputError(
                f"{root / INFO}: '{key}' is {feature.dtype} of shape {feature.shape}. "
                "Store it as one vector of numbers for each frame."
            )
    for key in ("action_units", "action_low", "action_high"):
        if (values := getattr(facts, key)) is not None and len(values) != action.size:
            raise InputError(
                f"{root / FACTS}: {key} has {len(values)} entries, and an action has "
                f"{action.size}. Give one for each dimension."
            )
    return Embodiment(
        cameras={name: size for name, (_, size) in find_cameras(info, root).items()},
        state_size=state.size if state else 0,
        action_size=action.size,
        fps=info.fps if facts.fps_stated else None,
        state_names=state.labels() if state else None,
        action_names=action.labels(),
        action_units=facts.action_units,
        action_mode=facts.action_mode,
        action_low=facts.action_low,
        action_high=facts.action_high,
    )
