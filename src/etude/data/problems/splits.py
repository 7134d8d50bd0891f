"""Loads problems, and keeps those to train, validate and test on apart."""

import gc
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from etude.core.console import warn
from etude.core.errors import InputError
from etude.core.seeds import Split
from etude.data.files import is_lines_or_parquet, read_chunks
from etude.data.generated import generate_rows
from etude.data.problems.config import DataConfig
from etude.data.problems.layout import known_columns
from etude.data.problems.reader import Problem
from etude.data.problems.source import Source
from etude.data.rows.locate import is_hub_name, locate


class Problems(Sequence[Problem]):
    """Some rows of some sources. A row of a large one is checked when it is asked for."""

    def __init__(self, *parts: tuple[Source, np.ndarray]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return sum(len(numbers) for _, numbers in self._parts)

    def __iter__(self) -> Iterator[Problem]:
        return (source.problem(int(n)) for source, numbers in self._parts for n in numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[i] for i in place]
        for source, numbers in self._parts:
            if place < len(numbers):
                return source.problem(int(numbers[place]))
            place -= len(numbers)


class Splits:
    """Splits by a hash of the prompt: no prompt is on two sides, and no seed has a say."""

    def __init__(self, sources: dict[Split, Source], held_out: float | Literal["all"]) -> None:
        self._sources = sources
        self.rows = sum(map(len, sources.values()))
        self.reads_beside_the_prompt = any(
            s.layout.reads_beside_the_prompt for s in sources.values()
        )
        self._sides: dict[Split, Problems] = {}
        taken = np.empty(0, np.uint64)
        for split in ("test", "validation"):
            if (given := sources.get(split)) is not None:
                ids, first = _distinct(given, taken)
                self._sides[split] = Problems((given, np.sort(first)))
                taken = np.concatenate([taken, ids])
        main = sources["train"]
        if shared := int(_among(main.ids[main.usable], taken).sum()):
            warn(f"{shared} training rows have a prompt that is held out, and are left out.")
        ids, first = _distinct(main, taken)
        test, validation = _held_out_counts(len(ids), held_out, "test" in sources)
        validation *= "validation" not in sources
        self._sides.setdefault("test", Problems((main, first[:test])))
        self._sides.setdefault("validation", Problems((main, first[test : test + validation])))
        taken = np.concatenate([taken, ids[: test + validation]])
        self._sides["train"] = Problems((main, main.usable[~_among(main.ids[main.usable], taken)]))

    def __getitem__(self, split: Split) -> Sequence[Problem]:
        return self._sides[split]

    def checked(self) -> Sequence[Problem]:
        """Return all problems of a small source, and the first of a large one."""
        return Problems(*((s, s.usable[s.usable < s.checked]) for s in self._sources.values()))

    def fingerprints(self) -> dict[str, str]:
        """Hash what the rows say and, of a small source, how they are spelt ("the data")."""
        main = self._sources["train"]
        found = {"the data": main.stored_digest} if main.stored_digest else {}
        return found | {
            "the content of the data": " ".join(s.digest for s in self._sources.values())
        }


def _distinct(source: Source, taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the prompts that are not taken in the order of their hashes, and their first rows."""
    rows = source.usable[~_among(source.ids[source.usable], taken)]
    rows = rows[source.ids[rows].argsort()]  # np.unique's stable sort takes four times as long
    ids = source.ids[rows]
    starts = np.flatnonzero(np.diff(ids, prepend=~ids[:1]))
    return ids[starts], np.minimum.reduceat(rows, starts)


def _among(ids: np.ndarray, few: np.ndarray) -> np.ndarray:
    if not len(few := np.sort(few)):
        return np.zeros(len(ids), bool)
    return few[few.searchsorted(ids) % len(few)] == ids


def _held_out_counts(
    prompts: int, held_out: float | Literal["all"], has_test: bool
) -> tuple[int, int]:
    """Return how many prompts are held out to test, and to validate."""
    if held_out == "all":
        return prompts, 0
    wanted = int(held_out) if held_out >= 1 else min(math.ceil(held_out * prompts), 1000)
    test = 0 if has_test else wanted
    return test, min(math.ceil(wanted / 2), max(0, prompts - test - 1))


def load_splits(config: DataConfig, *, replies: bool = False) -> Splits:
    """Read the data. With `replies`, every problem has a reply to fine-tune on."""
    collecting = gc.isenabled()
    gc.disable()  # rows hold no cycles, and looking for some would take a third of the time
    try:
        return Splits(_sources(config, replies), config.held_out)
    finally:
        if collecting:
            gc.enable()


def _sources(config: DataConfig, replies: bool) -> dict[Split, Source]:
    if config.path is None and config.task is None:
        raise InputError(
            "There are no prompts. Set data.path to a file, a folder or a hub name, or data.task "
            "to a reasoning-gym task."
        )
    files = locate(config.path, config.subset) if config.path is not None else {}
    names = dict.fromkeys(files, str(config.path))
    if files and (config.held_out == "all" or "train" not in files):
        files = {"train": files.get("test") or files.get("validation") or files["train"]}
        names["train"] = str(config.path)
    if config.test_path is not None and config.held_out != "all":
        same = config.test_path == config.path
        given = locate(config.test_path, config.subset if same else None)
        files["test"] = given.get("test") or given.get("validation") or given["train"]
        names["test"] = config.test_path
    elif "validation" in files and "test" not in files:
        files["test"], names["test"] = files.pop("validation"), names["validation"]

    sources: dict[Split, Source] = {}
    lone, known = is_lone_file(config), known_columns(config)
    if config.path is None:
        chunk = generate_rows(str(config.task), config.kwargs, config.size)
        sources["train"] = Source(chunk.source, iter([chunk]), config, replies, lone)
    for split in sorted(files, key=("train", "validation", "test").index):
        chunks = (read_chunks(path, config.encoding, known) for path in files[split])
        joined = itertools.chain.from_iterable(chunks)
        sources[split] = Source(names[split], joined, config, replies, lone)
    return sources


def is_lone_file(config: DataConfig) -> bool:
    return config.path is None or is_lines_or_parquet(Path(config.path).expanduser())


def absolute_paths(config: DataConfig) -> dict[str, str]:
    """Return the keys that name local files, resolved."""
    named = {"data.path": config.path, "data.test_path": config.test_path}
    return {
        key: str(Path(name).expanduser().resolve())
        for key, name in named.items()
        if name and not is_hub_name(name)
    }
