"""Finds the files of a data set, and the split that each belongs to."""

import fnmatch
import re
from pathlib import Path
from typing import Any

import yaml

from etude.core.console import say, warn
from etude.core.errors import InputError, first_line, suggest
from etude.core.seeds import Split
from etude.core.text import read_text
from etude.data.files import SUFFIXES, suffix_of

Files = dict[Split, list[Path]]
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_FRONT = r"\s*---[ \t]*\n(.*?)\n---"
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def _split_of(name: str) -> Split | None:
    """The last telling word counts, so a file's name comes before its folder's."""
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def declared_patterns(folder: Path, subset: str | None, name: str) -> list[tuple[str, str]] | None:
    """Return (split, pattern) for a subset, if the data set's card lists its files."""
    card = folder / "README.md"
    front = re.match(_FRONT, read_text(card), re.DOTALL) if card.is_file() else None
    try:
        configs = (yaml.safe_load(front[1]) or {}).get("configs") if front else None
        if not configs:
            return None
        by_name = {str(config["config_name"]): config for config in configs}
        default = next((key for key, config in by_name.items() if config.get("default")), "default")
        chosen = subset or (next(iter(by_name)) if len(by_name) == 1 else default)
        if chosen in by_name:
            return _patterns(by_name[chosen])
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"The `configs` in {card} can't be read ({first_line(error)}). Mend them, or give a "
            "file as data.path."
        ) from None
    if subset:
        raise InputError(f"data.subset={subset}: {name} has none such. {suggest(subset, by_name)}")
    raise InputError(
        f"{name} has several subsets. Set data.subset to one of: {', '.join(by_name)}."
    )


def _patterns(config: dict[str, Any]) -> list[tuple[str, str]]:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    within = f"{config['data_dir']}/" if config.get("data_dir") else ""
    return [
        (str(entry["split"]) if isinstance(entry, dict) else "", within + pattern)
        for entry in listed(config.get("data_files", "*"))
        for pattern in listed(entry["path"] if isinstance(entry, dict) else entry)
    ]


def files_in(folder: Path, subset: str | None, name: str) -> Files:
    """Return a folder's data files by split, in the order of their numbers."""
    paths = [path for path in folder.rglob("*") if path.name not in _NOT_DATA and not path.is_dir()]
    # A .txt is more often a note or a licence, so it counts only alone and named for a split.
    data = [path for path in paths if suffix_of(path) in SUFFIXES] or [
        path for path in paths if suffix_of(path) == ".txt" and _split_of(path.name)
    ]
    names = [path.relative_to(folder).as_posix() for path in data]
    names = sorted((n for n in names if not re.search(r"(^|/)(\.|~\$|__MACOSX)", n)), key=_natural)
    patterns = declared_patterns(folder, subset, name) or [("", f"{subset}/*" if subset else "*")]
    splits = {
        file: _split_of(split or file.removeprefix(f"{subset}/"))
        for file in names
        for split, pattern in patterns
        if fnmatch.fnmatchcase(file, pattern.replace("**/", "*"))
    }
    if not splits:
        raise InputError(
            f"{name} holds no data file{f' for data.subset={subset}' if subset else ''}. Their "
            f"names must end in {', '.join(SUFFIXES)}, or be such as train.txt."
        )
    unnamed = [file for file, split in splits.items() if split is None]
    if unnamed and "train" in splits.values():
        warn(f"{name} has a train split, so {len(unnamed)} other files are left out: {unnamed[0]}")
        splits = {file: split for file, split in splits.items() if split}
    files: Files = {}
    for file, split in splits.items():
        files.setdefault(split or "train", []).append(folder / file)
    if len(files) > 1:
        sides = ", ".join(f"{split} from {paths[0].name}" for split, paths in files.items())
        say(f"{name} has splits of its own: {sides}.")
    return files


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
