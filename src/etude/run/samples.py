"""Writes completions to look at, in which prompts and replies stay plain text."""

import json
import re
from pathlib import Path
from typing import Any

from etude.core import store
from etude.core.console import printable

COMPLETIONS_FORMAT = 1


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def write_samples(path: Path, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
    earlier = {sample["prompt"]: sample for sample in before}
    blocks = ["# Held-out prompts, before and after training"]
    for number, sample in enumerate(after, start=1):
        blocks += [f"## Prompt {number}", fenced(sample["prompt"])]
        if sample["answers"]:
            blocks += ["Right answer:", fenced("\n".join(sample["answers"]))]
        for label, shown in (("Before", earlier.get(sample["prompt"])), ("After", sample)):
            if shown:
                reward = "failed" if shown["reward"] is None else f"{shown['reward']:g}"
                blocks += [f"{label}, reward {reward}:", fenced(shown["completion"])]
    store.write_text(path, "\n\n".join(blocks) + "\n")


def write_completions(path: Path, completions: list[dict[str, Any]]) -> None:
    lines = (json.dumps({"format": COMPLETIONS_FORMAT} | record) for record in completions)
    store.write_text(path, "".join(f"{line}\n" for line in lines))
