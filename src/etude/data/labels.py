"""Advantage labels of a data set's frames, in a folder of their own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from etude.core import store
from etude.core.errors import InputError, require
from etude.data.recordings import Recordings

FORMAT = 1
MANIFEST, _TABLE = "labels.json", "labels.parquet"
Columns = dict[str, np.ndarray]


def write_labels(
    folder: Path, recordings: Recordings, episodes: Mapping[int, Columns], **notes: Any
) -> None:
    """Write each episode's `advantage` and `positive`, whole or not at all."""
    arrow, parquet = require("pyarrow", "robot"), require("pyarrow.parquet", "robot")
    lengths = [len(columns["positive"]) for columns in episodes.values()]
    table = {
        "episode_index": np.repeat(list(episodes), lengths),
        "frame_index": np.concatenate([np.arange(length) for length in lengths]),
    }
    for name in ("advantage", "positive"):
        table[name] = np.concatenate([columns[name] for columns in episodes.values()])
    signatures = {str(episode): recordings.signature(episode) for episode in episodes}
    with store.atomic_folder(folder) as draft:
        parquet.write_table(arrow.table(table), draft / _TABLE)
        store.write_manifest(
            draft / MANIFEST, FORMAT, [draft / _TABLE], **notes, episodes=signatures
        )


class Labels:
    """Those of a data set's training episodes, which are known by their states and actions."""

    def __init__(self, path: str, recordings: Recordings) -> None:
        folder = Path(path).expanduser()
        if not (folder / MANIFEST).is_file():
            raise InputError(
                f"data.labels={path} holds no {MANIFEST}. Give the folder of a stage with "
                "`job: label`, such as RUN/stages/labels."
            )
        manifest = store.read_manifest(folder / MANIFEST, FORMAT)
        self.fingerprint: str = manifest["checksums"][_TABLE]
        for episode in recordings.splits["train"]:
            if (found := manifest["episodes"].get(str(episode))) != recordings.signature(episode):
                raise InputError(
                    f"data.labels={path} {'is of another' if found else 'has no'} episode "
                    f"{episode}{' than that' if found else ''} of {recordings.config.path}. Label "
                    "this data set, or choose the labelled episodes with data.episodes."
                )
        table = require("pyarrow.parquet", "robot").read_table(folder / _TABLE)
        episodes, starts = np.unique(table["episode_index"].to_numpy(), return_index=True)
        flags = np.split(table["positive"].to_numpy(), starts[1:])
        self._positive = dict(zip(episodes.tolist(), flags, strict=True))
        if not any(self._positive[episode].any() for episode in recordings.splits["train"]):
            raise InputError(
                f"data.labels={path} marks no training frame as positive. Raise label.share, or "
                "train on more episodes."
            )

    def __call__(self, episode: int) -> Columns:
        return {"positive": self._positive[episode]} if episode in self._positive else {}
