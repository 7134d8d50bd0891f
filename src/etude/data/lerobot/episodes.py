"""The lists of a data set's episodes and tasks, in either version."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, NonNegativeInt

from etude.core.errors import DamagedError
from etude.data.lerobot.files import FETCH_AGAIN, fill
from etude.data.lerobot.info import (
    EPISODES,
    INFO,
    TASKS,
    Info,
    parse_object,
    read_metadata,
    validated,
)
from etude.data.lerobot.tables import read_table


class Episode(NamedTuple):
    length: int
    table: str
    videos: tuple[tuple[str, float], ...]
    """For each video feature, the file and the second at which the episode starts in it."""


class _Listed(BaseModel):
    episode_index: NonNegativeInt
    length: NonNegativeInt


class _Task(BaseModel):
    task_index: NonNegativeInt
    task: str


def _lines(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    for number, line in enumerate(read_metadata(path).split("\n"), start=1):
        if line := line.strip().strip("\ufeff\x1a"):
            where = f"{path}, line {number}"
            yield parse_object(line, where), where


def _version_2(root: Path, info: Info, videos: list[str]) -> Iterator[tuple[int, Episode]]:
    for line in _lines(root / "meta/episodes.jsonl"):
        row = validated(_Listed, *line)
        index, chunk = row.episode_index, row.episode_index // info.chunks_size
        path = functools.partial(fill, source=root / INFO, episode_index=index, episode_chunk=chunk)
        clips = tuple((path(info.video_path or "", video_key=key), 0.0) for key in videos)
        yield index, Episode(row.length, path(info.data_path), clips)


def _version_3(root: Path, info: Info, videos: list[str]) -> Iterator[tuple[int, Episode]]:
    @functools.cache  # episodes that share a file share its name
    def path(template: str, chunk: float, file: float, **more: str) -> str:
        return fill(template, root / INFO, chunk_index=int(chunk), file_index=int(file), **more)

    names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
    ends = ("chunk_index", "file_index", "from_timestamp")
    names += [f"videos/{key}/{end}" for key in videos for end in ends]
    for file in sorted((root / EPISODES).glob("*/[!.]*.parquet")):
        for row in read_table(file, names).to_pylist():
            for name, value in row.items():
                if not isinstance(value, int | float) or not 0 <= value < 2**63:
                    raise DamagedError(
                        f"{file}: episode {row['episode_index']} has {value!r} as its '{name}'. "
                        f"Its recording may not have been finalised. {FETCH_AGAIN}"
                    )
            clips = []
            for key in videos:
                chunk, number, start = (row[f"videos/{key}/{end}"] for end in ends)
                clips.append((path(info.video_path or "", chunk, number, video_key=key), start))
            table = path(info.data_path, row["data/chunk_index"], row["data/file_index"])
            yield int(row["episode_index"]), Episode(int(row["length"]), table, tuple(clips))


def read_episodes(root: Path, info: Info, videos: list[str]) -> dict[int, Episode]:
    """Return the episodes that meta/info.json counts. One beyond those is still being written."""
    if videos and not info.video_path:
        raise DamagedError(
            f"{root / INFO} has the video '{videos[0]}' and no video_path. {FETCH_AGAIN}"
        )
    old = info.codebase_version == "v2.1"
    where = root / ("meta/episodes.jsonl" if old else EPISODES)
    found: dict[int, Episode] = {}
    for index, episode in (_version_2 if old else _version_3)(root, info, videos):
        if found.setdefault(index, episode) != episode:
            raise DamagedError(f"{where} lists two episodes as {index}. Number them apart.")
    if len(found) < info.total_episodes:
        raise DamagedError(
            f"{where} lists {len(found)} episodes, and {INFO} counts {info.total_episodes}. "
            f"{FETCH_AGAIN} If episodes were removed on purpose, correct total_episodes."
        )
    return dict(sorted(found.items())[: info.total_episodes])


def read_tasks(root: Path, info: Info) -> dict[int, str]:
    if info.codebase_version == "v2.1":
        path = root / "meta/tasks.jsonl"
        rows = list(_lines(path))
    else:
        path = root / TASKS
        # The text is a pandas index, whose column has no name of its own in earlier releases.
        rows = [
            ({"task": row.get("__index_level_0__")} | row, str(path))
            for row in read_table(path).to_pylist()
        ]
    tasks: dict[int, str] = {}
    for data, where in rows:
        row = validated(_Task, data, where)
        if tasks.setdefault(row.task_index, row.task) != row.task:
            raise DamagedError(f"{where}: two tasks have the index {row.task_index}. Renumber one.")
    if not tasks:
        raise DamagedError(f"{path} lists no tasks. {FETCH_AGAIN}")
    return tasks
