"""What can become of a key of RLinf's, and the words in which the tables say it.

A table maps patterns of keys to rules. In a pattern, spaces part alternatives, `{a,b}` is either
word and `*` is anything. The first pattern that fits a key decides, and a key without one is lost.
"""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from etude.cli.rlinf.hydra import Unresolved

Keys = Mapping[str, Any]
"""A whole config, by dotted key."""


@dataclass(frozen=True)
class Verdict:
    fate: Literal["carried", "not needed", "lost"]
    note: str = ""
    """Why it is lost, or else what is close and not the same."""
    settings: Keys = field(default_factory=dict)
    """What it puts into the recipe. For a lost key, that is the nearest there is."""


Rule = Verdict | Callable[[Any, Keys], Verdict]
Table = Mapping[str, Rule]


@dataclass(frozen=True)
class Part:
    """The rules for one side of a config, such as its simulator."""

    table: Table
    assumed: Keys = field(default_factory=dict)
    """What RLinf takes for keys that a file leaves out, where Etude would do otherwise."""


SYSTEM = Verdict("not needed")
"""It is about speed, memory, logs or evaluation."""
UNUSED = Verdict("not needed")
"""RLinf does not read it in this kind of run."""
STATED = Verdict("not needed")
"""The checkpoint or the simulator states it."""
SHARED = Verdict("carried")
"""The rule of another key reads it."""


def carried(settings: Keys, note: str = "") -> Verdict:
    return Verdict("carried", note, settings)


def close(note: str) -> Verdict:
    return Verdict("not needed", note)


def lost(why: str, nearest: Keys | None = None) -> Verdict:
    return Verdict("lost", why, nearest or {})


def to(key: str, note: str = "") -> Rule:
    """Carry the value as it is."""
    return lambda value, _: carried({key: value}, note)


def choice(key: str, names: Mapping[Any, Any]) -> Rule:
    """Carry the value under Etude's name for it."""
    why = f"{key} has nothing like it"
    return lambda value, _: carried({key: names[value]}) if value in names else lost(why)


def only(*values: Any, why: str) -> Rule:
    """At these values RLinf does what Etude always does. Any other is lost."""
    return lambda value, _: Verdict("not needed") if value in values else lost(why)


def when(holds: Callable[[Keys], Any], rule: Rule, otherwise: Rule = UNUSED) -> Rule:
    return lambda value, keys: _apply(rule if holds(keys) else otherwise, value, keys)


def judge(key: str, keys: Keys, parts: list[Part]) -> Verdict:
    rules = (rule for part in parts for p, rule in part.table.items() if _regex(p).match(key))
    try:
        return _apply(next(rules, lost("Etude has no such setting")), keys[key], keys)
    except KeyError as error:
        return lost(f"its meaning depends on {error.args[0]}, which is not set")
    except (TypeError, ValueError, AttributeError, ArithmeticError):
        return lost("it, or a key that it goes with, has a value that RLinf could not use")


def _apply(rule: Rule, value: Any, keys: Keys) -> Verdict:
    if isinstance(rule, Verdict):
        return rule
    if isinstance(value, Unresolved):
        return lost("it refers to a key or a variable that is not set")
    return rule(value, keys)


@functools.cache
def _regex(pattern: str) -> re.Pattern[str]:
    signs = {".": r"\.", "*": ".*", "{": "(", "}": ")", ",": "|", " ": "|"}
    return re.compile(f"({pattern.translate(str.maketrans(signs))})$")
