"""Appends episodes to a v3.0 data set that is whole at every moment."""

import copy
import json
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment
from etude.core.errors import DamagedError, InputError, NonFiniteError, require
from etude.data.lerobot import encoding, media, stats
from etude.data.lerobot.episodes import read_tasks
from etude.data.lerobot.files import FETCH_AGAIN
from etude.data.lerobot.info import (
    ACTION,
    CAMERA,
    EPISODES,
    FACTS,
    FORMAT,
    INFO,
    STATE,
    STATS,
    TASKS,
    Facts,
    Info,
    read_facts,
    read_info,
)
from etude.data.lerobot.publish import clear_drafts, publish
from etude.data.lerobot.tables import read_table

FILES_PER_CHUNK = 1000
EPISODES_PER_LIST = 64
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA, _LIST = f"data/{_FILE}.parquet", f"{EPISODES}/{_FILE}.parquet"
_VIDEO = f"videos/{{video_key}}/{_FILE}.mp4"
_UNSTATED_FPS = 30


def _place(number: int, prefix: str = "") -> dict[str, int]:
    chunk, file = divmod(number, FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}


class Writer:
    """Creates a data set in `path`, or goes on with one that it wrote. One writer at a time.

    Each episode has files of its own, and exists once meta/info.json counts it. Whatever an
    interrupted `add` left beyond that count is ignored by readers, and cleared on reopening.
    """

    def __init__(
        self, path: Path, embodiment: Embodiment, *, video: bool, notes: dict[str, Any]
    ) -> None:
        self.root = Path(path)
        self.episodes, self.frames, self.notes = 0, 0, notes
        self._arrow = require("pyarrow", "robot")
        if embodiment.cameras:
            require("av" if video else "PIL.Image", "robot")
        fps = float(embodiment.fps or _UNSTATED_FPS)
        self._fps = int(fps) if fps.is_integer() else fps
        self._features = encoding.features_of(embodiment, self._fps, video)
        self._videos = [key for key, it in self._features.items() if it["dtype"] == "video"]
        self._facts = Facts(
            format=FORMAT,
            fps_stated=bool(embodiment.fps),
            action_units=embodiment.action_units,
            action_mode=embodiment.action_mode,
            action_low=embodiment.action_low,
            action_high=embodiment.action_high,
        ).model_dump(exclude={"notes"})
        self._columns: encoding.Features = {}
        self._tasks: dict[str, int] = {}
        self._stats: dict[str, stats.Stats] = {}
        self._list: Any = None
        self._stored_notes: dict[int, Any] = {}  # apart from `notes`, which the caller may change
        self._reopen()

    def add(
        self,
        *,
        images: dict[str, np.ndarray],
        state: np.ndarray,
        action: np.ndarray,
        instruction: list[str],
        columns: dict[str, np.ndarray],
        notes: dict[str, Any],
    ) -> None:
        """Store one episode with `notes`, durably. After a failure, `add` may be called again."""
        index, length = self.episodes, len(action)
        texts = [text.encode(errors="replace").decode() for text in instruction]
        new = [text for text in dict.fromkeys(texts) if text not in self._tasks]
        tasks = self._tasks | {text: len(self._tasks) + i for i, text in enumerate(new)}
        rate = Fraction(self._fps).limit_denominator(10_000)
        extra = self._describe(columns)
        features = self._features | extra
        values = {CAMERA + name: frames for name, frames in images.items()} | {
            ACTION: np.asarray(action, np.float32),
            **({STATE: np.asarray(state, np.float32)} if np.size(state) else {}),
            **{key: np.asarray(columns[key], it["dtype"]) for key, it in extra.items()},
            "timestamp": (np.arange(length) / float(rate)).astype(np.float32),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, index),
            "index": self.frames + np.arange(length),
            "task_index": np.array([tasks[text] for text in texts], np.int64),
        }
        self._check(values, features, len(texts))
        measured = {key: stats.measure(values[key]) for key in features}
        total = {key: stats.extend(self._stats.get(key), it) for key, it in measured.items()}
        listed = self._row(texts, measured, rate)
        if index % EPISODES_PER_LIST:
            listed = self._arrow.concat_tables([self._list, listed]).combine_chunks()
        noted = {index + 1: json.loads(json.dumps(notes))}

        # Etude's file comes first: it marks the leftovers of a first episode as this class's own.
        contents = {FACTS: encoding.to_json(self._facts | {"notes": self._stored_notes | noted})}
        table, *clips = self._files(index)
        for key, name in zip(self._videos, clips, strict=True):
            contents[name] = media.encode_video(values[key], rate)
        contents[table] = encoding.frames_file(values, features)
        if new:
            contents[TASKS] = encoding.tasks_file(list(tasks))
        contents |= self._summaries(index, listed, total)
        contents[INFO] = self._info_file(features, index + 1, self.frames + length, len(tasks))
        try:
            publish(self.root, contents)
            self._columns, self._tasks, self._stats, self._list = extra, tasks, total, listed
            self.episodes, self.frames = index + 1, self.frames + length
            self._stored_notes, self.notes = noted, copy.deepcopy(noted[index + 1])
        except BaseException:
            with suppress(OSError, InputError):
                self._reopen()
            raise

    def _describe(self, columns: dict[str, np.ndarray]) -> encoding.Features:
        kinds = {"b": "bool", "i": "int64", "u": "int64"}
        found = {
            key: encoding.scalar(kinds.get(np.asarray(values).dtype.kind, "float32"))
            for key, values in sorted(columns.items())
        }
        for key in found:
            if key in self._features or key == STATE or "/" in key:
                raise InputError(f"A LeRobot data set can't have a column '{key}'. Rename it.")
        if self.episodes and found != self._columns:
            old, new = ({k: v["dtype"] for k, v in it.items()} for it in (self._columns, found))
            raise InputError(
                f"{self.root} has the columns {old}, and this episode has {new}. "
                "Record into another folder."
            )
        return found

    def _check(
        self, values: dict[str, np.ndarray], features: encoding.Features, texts: int
    ) -> None:
        where, length = f"Episode {self.episodes} of {self.root}", len(values[ACTION])
        if not length or texts != length:
            raise InputError(
                f"{where} has {length} actions and {texts} instructions. "
                "Give one of each for every frame, and at least one frame."
            )
        for key in sorted(values.keys() ^ features.keys()):
            has = "has the unexpected" if key in values else "lacks"
            raise InputError(f"{where} {has} '{key}'. Give what the embodiment states.")
        for key, value in values.items():
            picture = features[key]["dtype"] in ("image", "video")
            shape = [length, *(features[key]["shape"] if picture or key in (ACTION, STATE) else [])]
            if list(value.shape) != shape or (picture and value.dtype != np.uint8):
                raise InputError(
                    f"{where} has '{key}' as {value.dtype} {list(value.shape)}. "
                    f"Give {'uint8' if picture else 'the shape'} {shape}."
                )
            if not picture and not (finite := np.isfinite(value)).all():
                frame = np.argwhere(~finite)[0, 0]
                raise NonFiniteError(f"{where} has a NaN or infinite '{key}' in frame {frame}.")

    def _files(self, index: int) -> list[str]:
        clips = [_VIDEO.format(video_key=key, **_place(index)) for key in self._videos]
        return [_DATA.format(**_place(index)), *clips]

    def _row(self, texts: list[str], measured: dict[str, stats.Stats], rate: Fraction) -> Any:
        index, length = self.episodes, len(texts)
        row: dict[str, Any] = {"episode_index": index, "tasks": list(dict.fromkeys(texts))}
        row |= {"length": length, **_place(index, "data/")}
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
        for key in self._videos:
            row |= _place(index, f"videos/{key}/")
            row[f"videos/{key}/from_timestamp"] = 0.0
            row[f"videos/{key}/to_timestamp"] = float(length / rate)
        for key, found in measured.items():
            row |= {f"stats/{key}/{name}": value.tolist() for name, value in found.items()}
        row |= _place(index // EPISODES_PER_LIST, "meta/episodes/")
        # A stated schema spares Arrow from working out a hundred types.
        schema = self._list.schema if index else None
        return self._arrow.Table.from_pylist([row], schema)

    def _summaries(self, last: int, listed: Any, total: dict[str, stats.Stats]) -> dict[str, bytes]:
        plain = {key: {name: x.tolist() for name, x in it.items()} for key, it in total.items()}
        name = _LIST.format(**_place(last // EPISODES_PER_LIST))
        table = encoding.to_parquet(listed, use_dictionary=False, write_statistics=False)
        return {name: table, STATS: encoding.to_json(plain)}

    def _info_file(
        self, features: encoding.Features, episodes: int, frames: int, tasks: int
    ) -> bytes:
        return encoding.to_json(
            {
                "codebase_version": "v3.0",
                "robot_type": None,
                "fps": self._fps,
                "total_episodes": episodes,
                "total_frames": frames,
                "total_tasks": tasks,
                "chunks_size": FILES_PER_CHUNK,
                "data_files_size_in_mb": 100,
                "video_files_size_in_mb": 200,
                "splits": {"train": f"0:{episodes}"},
                "data_path": _DATA,
                "video_path": _VIDEO if self._videos else None,
                "features": features,
            }
        )

    def _reopen(self) -> None:
        root = self.root
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file. Record into a folder.")
        facts = read_facts(root)
        taken = any(
            p.is_file() for top in ("meta", "data", "videos") for p in (root / top).rglob("*")
        )
        if facts.notes is None and taken:
            raise InputError(
                f"{root} holds a data set, or files in meta/, data/ or videos/, that Etude did "
                "not write. Record into another folder."
            )
        if (root / INFO).exists():
            self._load(read_info(root), facts)
        elif max(facts.notes or [0]) > 1:
            raise DamagedError(f"{root / INFO} is missing. Restore it, or record elsewhere.")
        clear_drafts(root)
        # Etude's file is the first to change, so its notes tell whether an episode was cut off.
        if self.episodes + 1 in (facts.notes or {}):
            self._clear_leftovers()

    def _load(self, info: Info, facts: Facts) -> None:
        count = info.total_episodes
        if not count or not facts.notes or count not in facts.notes:
            raise InputError(
                f"{self.root} was changed by another program since Etude wrote it. "
                "Record into another folder."
            )
        stored = {key: it.model_dump(exclude_unset=True) for key, it in info.features.items()}
        extra = {
            key: it
            for key, it in stored.items()
            if key not in self._features and key != STATE and it["shape"] == [1]
        }
        old = {"fps": info.fps} | facts.model_dump(exclude={"notes"}) | stored
        new = {"fps": self._fps} | self._facts | self._features | extra
        for key in old | new:
            if old.get(key) != new.get(key):
                raise InputError(
                    f"{self.root} has {old.get(key)} as its '{key}', and this recording has "
                    f"{new.get(key)}. Record into another folder."
                )
        total: dict[str, stats.Stats] = {}
        names = ["min", "max", "mean", "std", *stats.QUANTILES, "count"]
        for first in range(0, count, EPISODES_PER_LIST):
            path = self.root / _LIST.format(**_place(first // EPISODES_PER_LIST))
            listed = read_table(path).slice(0, count - first)
            wanted = {f"stats/{key}/{name}" for key in stored for name in names}
            if len(listed) < min(EPISODES_PER_LIST, count - first) or wanted - {
                *listed.column_names
            }:
                raise DamagedError(f"{path} lacks episodes or their statistics. {FETCH_AGAIN}")
            for key in stored:
                parts = {
                    name: np.array(listed[f"stats/{key}/{name}"].to_pylist()) for name in names
                }
                total[key] = stats.extend(total.get(key), stats.merge(parts))
        tasks = sorted(read_tasks(self.root, info).items())[: info.total_tasks]
        self._columns, self._stats, self._list = extra, total, listed
        self._tasks = {text: index for index, text in tasks}
        self.episodes, self.frames = count, info.total_frames
        self._stored_notes = {count: facts.notes[count]}
        self.notes = copy.deepcopy(facts.notes[count])

    def _clear_leftovers(self) -> None:
        root, count = self.root, self.episodes
        # The episode that was cut off may have had other cameras, if it was the first.
        doomed = [root / _DATA.format(**_place(count))]
        doomed += root.glob(_VIDEO.format(video_key=f"{CAMERA}*", **_place(count)))
        if count % EPISODES_PER_LIST == 0:
            doomed.append(root / _LIST.format(**_place(count // EPISODES_PER_LIST)))
        if not count:
            doomed += [root / TASKS, root / STATS, root / FACTS]
        for path in doomed:
            path.unlink(missing_ok=True)
        if count:
            contents = self._summaries(count - 1, self._list, self._stats)
            contents[TASKS] = encoding.tasks_file(list(self._tasks))
            contents[FACTS] = encoding.to_json(self._facts | {"notes": self._stored_notes})
            publish(root, contents)
