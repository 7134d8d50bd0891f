"""Reads a config as Hydra composes it. Hydra itself would import what a file names."""

import contextlib
import inspect
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from etude.core.errors import InputError, first_line
from etude.core.recipe import escape, read_yaml
from etude.core.text import read_text

_RESOLVERS: dict[str, Any] = {
    "multiply": lambda x, y: x * y,
    "int_div": lambda x, y: x // y,
    "subtract": lambda x, y: x - y,
    "not": lambda x: not x,
    "torch.dtype": lambda name: name,
}
# What RLinf's launch scripts export, from the root of its checkout.
_FOLDERS = {
    "REPO_PATH": ".",
    "EMBODIED_PATH": "examples/embodiment",
    "DIFFUSION_PATH": "examples/diffusion",
    "REWARD_PATH": "examples/reward",
}
_SELF = "_self_"
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)(?:,\s*([^}]*))?\}")
_HEADER = re.compile(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")


@dataclass(frozen=True)
class Unresolved:
    """A value whose `${...}` leads nowhere. As in Hydra, that matters only if it is used."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class _File:
    path: Path
    settings: dict[str, Any]
    group: str = ""
    """Its folder, from the root of the search path."""
    package: str = ""
    """The dotted key under which its values go."""
    above: tuple[Path, ...] = ()


@dataclass(frozen=True)
class _Entry:
    """A line of `defaults`, such as `optional env@env.train: libero`."""

    word: str
    group: str
    package: str
    options: list[str]
    placed: bool
    """Whether the line gave the package, which then outranks the file's own header."""


def compose(file: Path) -> dict[str, Any]:
    """Return every value of a config and of its `defaults`, by dotted key."""
    settings = read_yaml(file)
    folders = [file.parent, *_search_path(settings.pop("hydra", None), file)]
    try:
        merged = OmegaConf.merge({}, *_layers(_File(file, settings), folders, {}))
    except (OmegaConfBaseException, TypeError) as error:
        raise InputError(
            f"{file} does not merge with its defaults: {first_line(error)}. Give that key a value "
            "of the same kind in each."
        ) from None
    assert isinstance(merged, DictConfig)
    with _resolvers():
        return dict(_leaves(merged, ""))


def _search_path(hydra: Any, file: Path) -> Iterator[Path]:
    root = next((up for up in file.resolve().parents if (up / "examples").is_dir()), Path())

    def folder(match: re.Match[str]) -> str:
        usual = str(root / _FOLDERS[match[1]]) if match[1] in _FOLDERS else match[2] or match[0]
        return os.environ.get(match[1], usual)

    entries = hydra.get("searchpath") if isinstance(hydra, dict) else None
    for entry in map(str, entries if isinstance(entries, list) else []):
        if not entry.startswith("pkg://"):
            yield Path(_VARIABLE.sub(folder, entry.removeprefix("file://")))


def _layers(
    file: _File, folders: list[Path], chosen: dict[tuple[str, str], list[str]]
) -> Iterator[dict[str, Any]]:
    """Yield what a file brings, in the order of merging. `chosen` has the overrides from above."""
    lines = file.settings.pop("defaults", None) or []
    if not isinstance(lines, list):
        raise InputError(f"{file.path}: `defaults` is not a list. Start each entry with `- `.")
    lines = lines if _SELF in lines else [*lines, _SELF]
    entries = [None if line == _SELF else _entry(line, file) for line in lines]
    own = {(e.group, e.package): e.options for e in entries if e and e.word == "override"}
    chosen = own | chosen
    for entry in entries:
        if entry is None:
            nested = file.settings
            for name in filter(None, reversed(file.package.split("."))):
                nested = {name: nested}
            yield nested
        elif entry.word != "override" and entry.group.split("/")[0] != "hydra":
            for option in chosen.get((entry.group, entry.package), entry.options):
                if included := _open(entry, option, file, folders):
                    yield from _layers(included, folders, chosen)


def _entry(line: Any, file: _File) -> _Entry:
    if isinstance(line, dict) and len(line) == 1:
        ((name, value),) = line.items()
        word, _, name = str(name).rpartition(" ")
        group, _, package = name.partition("@")
        options = value if isinstance(value, list) else [] if value is None else [value]
    elif isinstance(line, str):
        name, _, package = line.partition("@")
        word, (group, option) = "", posixpath.split(name)
        options = [option]
    else:
        raise InputError(
            f"{file.path}: `{line}` is no entry of `defaults`. Write one such as "
            "`- env/libero_10@env.train` on each line."
        )
    inside = package or group.strip("/").replace("/", ".")
    group = posixpath.join(file.group, group).strip("/")
    return _Entry(word, group, _package(file.package, inside), [*map(str, options)], bool(package))


def _package(outer: str, inner: str) -> str:
    parts = f"{outer}.{inner}".rpartition("_global_")[2].split(".")
    return ".".join(part for part in parts if part not in ("", "_here_"))


def _open(entry: _Entry, option: str, parent: _File, folders: list[Path]) -> _File | None:
    name = posixpath.join(entry.group, option.removesuffix(".yaml") + ".yaml")
    path = next((folder / name for folder in folders if os.path.isfile(folder / name)), None)
    if path is None:
        if entry.word == "optional":
            return None
        raise InputError(
            f"{parent.path}: its defaults name {name}, which is not in "
            f"{' or '.join(dict.fromkeys(map(str, folders)))}. Put it there, or set the variable "
            "that hydra.searchpath reads, such as EMBODIED_PATH=RLinf/examples/embodiment."
        )
    above = (*parent.above, parent.path.resolve())
    if path.resolve() in above:
        raise InputError(f"{path} ends up among its own defaults. Remove one of those entries.")
    header = None if entry.placed else _HEADER.match(read_text(path))
    package = _package("", header[1]) if header else entry.package
    return _File(path, read_yaml(path), entry.group, package, above)


@contextlib.contextmanager
def _resolvers() -> Iterator[None]:
    """OmegaConf's resolvers are global, and Etude's own recipes are not to gain these."""
    register: Any = OmegaConf.register_resolver
    if "replace" not in inspect.signature(register).parameters:  # before OmegaConf 2.4
        register = OmegaConf.register_new_resolver
    lacking = [name for name in _RESOLVERS if not OmegaConf.has_resolver(name)]
    try:
        for name in lacking:
            register(name, _RESOLVERS[name])
        yield
    finally:
        for name in lacking:
            OmegaConf.clear_resolver(name)


def _leaves(node: DictConfig, prefix: str) -> Iterator[tuple[str, Any]]:
    written: Any = OmegaConf.to_container(node)
    for name, text in written.items():
        try:
            value = node[name]
            if isinstance(text, dict):  # not one that is referred to, which may hold this one
                yield from _leaves(value, f"{prefix}{name}.")
                continue
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except (OmegaConfBaseException, RecursionError):
            value = Unresolved(str(text))
        if isinstance(value, dict):
            yield from _leaves(OmegaConf.create(escape(value)), f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
