"""Reads `key=a,b,c` words as a grid, and gives each of its points a folder."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from etude.core.errors import InputError
from etude.core.recipe import escape, parse_arguments, read_recipe
from etude.run.folder import is_run

_FREE = re.compile(
    r"(stages\.[\w-]+\.)?(out|device|env\.workers|(train|eval|log|backend|cluster)\..*)"
)
_LONGEST_NAME = 120


@dataclass(frozen=True)
class Point:
    varied: dict[str, str]
    words: list[str]
    """All of its settings, as `etude train` takes them."""
    folder: Path

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.varied.items())


def alternatives(text: str) -> list[str]:
    """Split at commas that are neither inside brackets nor after a backslash."""
    parts, depth = [""], 0
    for piece in re.findall(r"\\,|.", text, re.DOTALL):
        depth = max(0, depth + (piece in "[{") - (piece in "]}"))
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece[-1]
    return parts


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _name(varied: dict[str, str]) -> str:
    name = ",".join(f"{key}={quote(value, safe='+')}" for key, value in varied.items())
    # Some file systems take names that differ in case for one.
    is_plain = len(name) <= _LONGEST_NAME and name == name.lower()
    return name if is_plain else f"{name[:_LONGEST_NAME]}-{_digest(varied)}"


def _root(recipe: str, given: dict[str, str], shaping: object) -> Path:
    draft = read_recipe(recipe, {key: given[key] for key in given.keys() & {"out"}})
    root = Path(draft.lookup("out") or f"runs/{draft.name}").expanduser()
    if not ("out" in given and draft.lookup("out")):  # a file's is the folder of its single run
        root = Path(f"{root}-sweep-{_digest(shaping)}")
    if is_run(root):
        raise InputError(f"{root} is a run, and a sweep needs a folder of its own. Change `out`.")
    return root


def grid(recipe: str, words: Sequence[str]) -> list[Point]:
    """A point keeps its folder when values or budget are added, so that a sweep can grow."""
    given = parse_arguments(words)
    axes = {key: alternatives(text) for key, text in given.items() if key != "out"}
    if not (swept := sorted(key for key, values in axes.items() if len(values) > 1)):
        raise InputError("--sweep needs a key with several values, such as seed=1,2,3.")
    for key in swept:
        axes[key] = values = [value.strip() for value in axes[key]]
        if "" in values or len(set(values)) < len(values):
            raise InputError(
                f"{key}={given[key]} has an empty value, or one twice. Remove it, or write \\, "
                "for a comma that is part of a value."
            )
    fixed = {key: None if key in swept else values for key, values in axes.items()}
    shaping = {key: value for key, value in fixed.items() if not _FREE.fullmatch(key)}
    root = _root(recipe, given, shaping)
    points = []
    # Seeds change slowest, so a sweep that is cut short has tried every setting.
    order = sorted(axes, key=lambda key: key != "seed")
    for combination in itertools.product(*(axes[key] for key in order)):
        chosen = dict(zip(order, combination, strict=True))
        folder = root / _name(varied := {key: chosen[key] for key in swept})
        settings = [*(f"{key}={chosen[key]}" for key in axes), f"out={escape(str(folder))}"]
        points.append(Point(varied, settings, folder))
    return points
