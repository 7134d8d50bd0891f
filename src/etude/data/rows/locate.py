"""Turns what `data.path` names into files: one file, a folder, or a data set on the hub."""

import re
from pathlib import Path

from etude.core.errors import InputError, first_line, require, suggest
from etude.core.hub import no_telemetry
from etude.data.files import SUFFIXES, suffix_of
from etude.data.rows.folders import Files, declared_patterns, files_in


def is_hub_name(name: str) -> bool:
    """A mistyped path must not be sent anywhere, so what looks like one is no hub name."""
    path = Path(name)
    return bool(
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        and suffix_of(path) not in (*SUFFIXES, ".txt", ".xlsx")
        and not path.parent.exists()
    )


def locate(name: str, subset: str | None) -> Files:
    if is_hub_name(name):
        return files_in(_download(name, subset), subset, name)
    path = Path(name).expanduser()
    if path.is_dir():
        return files_in(path, subset, name)
    if not path.is_file():
        beside = path.parent.iterdir() if path.parent.is_dir() else ()
        hint = suggest(path.name, [other.name for other in beside])
        fix = "Give a file, a folder of them, or a hub name such as openai/gsm8k."
        raise InputError(f"There is no data file {path}. {hint if hint.startswith('Did') else fix}")
    return {"train": [path]}


def _download(name: str, subset: str | None) -> Path:
    """Fetch the card, and then only the files of the subset. Offline, the cache serves."""
    card = _snapshot(name, ["README.md"])
    if declared := declared_patterns(card, subset, name):
        patterns = [pattern.replace("**/", "*") for _, pattern in declared]
        folder = _snapshot(name, patterns)
        if any(folder.rglob("*.parquet")):
            return folder
        return _snapshot(name, [*patterns, "*.png", "*.jpg", "*.jpeg", "*.webp"])  # rows name them
    return _snapshot(name, [f"{subset}/*" if subset else "*"])


def _snapshot(name: str, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "llm")
    no_telemetry()
    try:
        return Path(hub.snapshot_download(name, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # the client's errors, and its HTTP library's, share no base
        raise InputError(
            f"{name} is no file or folder here, and the hub did not give a data set of that name "
            f"({first_line(error)}). Check the name and the connection; a private or gated one "
            "needs `hf auth login`."
        ) from None
