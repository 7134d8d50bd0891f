"""The outcome of one check."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from etude.envs.embodied import conformance


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "problem", "note"]
    message: str


def verdict(name: str, problem: str | None, fine: str) -> Finding:
    return Finding(name, "problem", problem) if problem else Finding(name, "ok", fine)


def conformance_findings(build: Callable[[int], Any]) -> Iterator[Finding]:
    return (Finding(*found) for found in conformance.examine(build))
