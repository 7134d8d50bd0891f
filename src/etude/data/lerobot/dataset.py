"""Reads a LeRobot data set piece by piece."""

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from etude.core.errors import DamagedError, InputError, suggest
from etude.data.lerobot import files, media
from etude.data.lerobot.episodes import read_episodes, read_tasks
from etude.data.lerobot.files import FETCH_AGAIN
from etude.data.lerobot.info import (
    ACTION,
    FACTS,
    INFO,
    STATE,
    describe,
    find_cameras,
    read_facts,
    read_info,
)
from etude.data.lerobot.tables import Tables, to_numbers


def _require_data_set(root: Path) -> None:
    if not root.exists():
        raise InputError(
            f"There is no folder {root}. Give the path of a LeRobot data set. One on the hub is "
            "fetched with `hf download NAME --repo-type dataset --local-dir FOLDER`."
        )
    if (root / INFO).exists() or (root / INFO).is_symlink():
        return
    if (root / FACTS).exists():
        raise InputError(f"{root} has no episodes: there is no {INFO}. Record some first.")
    near = [folder for folder in root.parents[:3] if (folder / INFO).exists()]
    near += [path.parents[1] for up in ("*", "*/*") for path in sorted(root.glob(f"{up}/{INFO}"))]
    fix = f"Did you mean {near[0]}?" if near else "Give the folder that holds meta/ and data/."
    raise InputError(f"{root} is not a LeRobot data set: it has no {INFO}. {fix}")


class Dataset:
    """A LeRobot data set, v2.1 or v3.0, in a local folder. It is for one thread at a time.

    Opening reads the metadata, and sees that every file is there and ends as it should.
    """

    def __init__(self, path: str | Path) -> None:
        self.root = root = Path(path).expanduser()
        _require_data_set(root)
        self._info = info = read_info(root)
        facts = read_facts(root)
        self.embodiment = describe(info, facts, root)
        self.columns = {key for key, feature in info.features.items() if not feature.is_picture}
        self._keys = {name: key for name, (key, _) in find_cameras(info, root).items()}
        self._videos = [key for key in self._keys.values() if info.features[key].dtype == "video"]
        listed = read_episodes(root, info, self._videos) if info.total_episodes else {}
        self._episodes = {index: episode for index, episode in listed.items() if episode.length}
        self.lengths = {index: episode.length for index, episode in self._episodes.items()}
        if not self.lengths:
            raise InputError(f"{root} has no episodes, by its {INFO}. Record some first.")
        # Etude's writer lists a new task a moment before its episode counts.
        counted = info.total_tasks if facts.notes else None
        self._tasks = dict(sorted(read_tasks(root, info).items())[:counted])
        self._tables = Tables()
        self._first_rows: dict[int, int] = {}
        tables, videos = self._files()
        for table in tables:
            files.check_parquet(table)
        for video in videos:
            files.check_mp4(video)

    def table(self, episode: int, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return an episode's columns: vectors as float32 [T, n], single values as [T]."""
        return {name: self._column(episode, name, 0, self._length(episode)) for name in names}

    def instructions(self, episode: int) -> list[str]:
        """Return the task of each frame."""
        indices = self.table(episode, ["task_index"])["task_index"].tolist()
        for index in set(indices) - self._tasks.keys():
            raise DamagedError(
                f"{self._locate(episode)[0]}: episode {episode} has the task_index {index}, "
                f"which the list of tasks in {self.root / 'meta'} lacks. {FETCH_AGAIN}"
            )
        return [self._tasks[index] for index in indices]

    def images(
        self, episode: int, start: int, stop: int, cameras: Iterable[str]
    ) -> dict[str, np.ndarray]:
        """Return uint8 [stop - start, H, W, 3] for each camera."""
        if not 0 <= start <= stop <= (length := self._length(episode)):
            raise IndexError(f"Episode {episode} has {length} frames, not {start} to {stop}.")
        return {camera: self._frames(episode, start, stop, camera) for camera in cameras}

    def fingerprint(self) -> str:
        """Identify the content, wherever it lies. Large data sets are only sampled."""
        tables, videos = self._files()
        loose = []
        if len(self._videos) < len(self._keys):
            loose = sorted(path for path in self.root.glob("images/*/*/[!.]*") if path.is_file())
        content = [
            self.embodiment.to_json(),
            sorted(self.columns),
            self._tasks,
            list(self._episodes.items()),
            [files.digest(paths) for paths in (tables, videos, loose)],
        ]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def _files(self) -> tuple[list[Path], list[Path]]:
        tables = {episode.table for episode in self._episodes.values()}
        videos = {name for episode in self._episodes.values() for name, _ in episode.videos}
        return [self.root / n for n in sorted(tables)], [self.root / n for n in sorted(videos)]

    def _length(self, episode: int) -> int:
        if episode not in self._episodes:
            raise InputError(
                f"{self.root} has no episode {episode}. Its {len(self._episodes)} episodes are "
                f"numbered from {min(self._episodes)} to {max(self._episodes)}."
            )
        return self._episodes[episode].length

    def _locate(self, episode: int) -> tuple[Path, int]:
        """Return an episode's Parquet file, and its first row there."""
        length, table, _ = self._episodes[episode]
        path = self.root / table
        if episode not in self._first_rows:
            runs: Iterable[tuple[int, int, int]] = [(episode, 0, self._tables.count(path))]
            if self._info.codebase_version != "v2.1":
                runs = self._tables.runs(path, "episode_index")
            for index, first, rows in runs:
                if (listed := self._episodes.get(index)) and listed[:2] == (rows, table):
                    self._first_rows[index] = first
        if episode not in self._first_rows:
            raise DamagedError(
                f"{path} does not hold episode {episode} as the {length} consecutive rows that "
                f"{self.root / 'meta'} lists. {FETCH_AGAIN}"
            )
        return path, self._first_rows[episode]

    def _column(self, episode: int, name: str, start: int, stop: int) -> np.ndarray:
        if name not in self.columns:
            hint = suggest(name, self.columns)
            raise InputError(f"{self.root / INFO} has no feature '{name}'. {hint}".strip())
        feature, (path, first) = self._info.features[name], self._locate(episode)
        size = math.prod(feature.shape)
        column = self._tables.read(path, name, first + start, first + stop, 8 * size)
        if feature.dtype in ("string", "language"):
            return np.fromiter(column.to_pylist(), object)
        if (values := to_numbers(column)) is None or values.size != len(column) * size:
            raise DamagedError(
                f"{path}: '{name}' of episode {episode} does not hold {size} number(s) in every "
                f"frame, as {INFO} says. Correct the shape there, or remove the episode."
            )
        if size == 1 and name not in (ACTION, STATE):
            return values.copy()
        values = values.astype(np.float32).reshape(len(column), *feature.shape or [1])
        if name in (ACTION, STATE) and not (finite := np.isfinite(values).all(1)).all():
            raise InputError(
                f"{path}: '{name}' is NaN or infinite in frame {start + finite.argmin()} of "
                f"episode {episode}. Mend or remove the episode."
            )
        return values

    def _frames(self, episode: int, start: int, stop: int, camera: str) -> np.ndarray:
        if camera not in self._keys:
            hint = suggest(camera, self._keys) or "It has no cameras."
            raise InputError(f"{self.root} has no camera '{camera}'. {hint}")
        key, size = self._keys[camera], self.embodiment.cameras[camera]
        if start == stop:
            return np.empty((0, *size, 3), np.uint8)
        path, first = self._locate(episode)
        if key in self._videos:
            name, offset = self._episodes[episode].videos[self._videos.index(key)]
            times = offset + self._column(episode, "timestamp", start, stop).astype(np.float64)
            if not np.isfinite(times).all():
                raise DamagedError(f"{path}: episode {episode} lacks timestamps. {FETCH_AGAIN}")
            return media.decode_video(self.root / name, times, self._info.fps, size)
        cells = self._tables.read(path, key, first + start, first + stop, 3 * math.prod(size))
        frames = np.empty((stop - start, *size, 3), np.uint8)
        for row, cell in enumerate(cells.to_pylist()):
            where = f"{path}: '{key}' in frame {start + row} of episode {episode}"
            frames[row] = media.decode_image(self._image_bytes(cell, where), size, where)
        return frames

    def _image_bytes(self, cell: Any, where: str) -> bytes:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        if not isinstance(cell, str):
            raise DamagedError(f"{where} holds no image. {FETCH_AGAIN}")
        # A recorder stores the path on its own machine: ROOT/images/KEY/EPISODE/FRAME.
        parts = PureWindowsPath(cell).parts
        name = "/".join(parts[-4:]) if parts[-4:-3] == ("images",) else cell
        if not files.stays_inside(name):
            raise InputError(
                f"{where} is the file '{cell}', which is outside the data set. "
                "Embed the images, or give paths from the data set's folder."
            )
        with files.opened(self.root / name) as file:
            return file.read()
