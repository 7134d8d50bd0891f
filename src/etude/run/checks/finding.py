"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "problem", "note"]
    message: str


def verdict(name: str, problem: str | None, fine: str) -> Finding:
    return Finding(name, "problem", problem) if problem else Finding(name, "ok", fine)
