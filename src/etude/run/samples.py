"""Writes samples.md, in which prompts and completions stay plain text."""

import re
from pathlib import Path
from typing import Any

from etude.core import store
from etude.core.console import printable


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"


def write_samples(path: Path, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
    earlier = {sample["prompt"]: sample for sample in before}
    blocks = ["# Held-out prompts, before and after training"]
    for number, sample in enumerate(after, start=1):
        blocks += [f"## Prompt {number}", _fenced(sample["prompt"])]
        if sample["answers"]:
            blocks += ["Right answer:", _fenced("\n".join(sample["answers"]))]
        for label, shown in (("Before", earlier.get(sample["prompt"])), ("After", sample)):
            if shown:
                blocks += [f"{label}, reward {shown['reward']:g}:", _fenced(shown["completion"])]
    store.write_text(path, "\n\n".join(blocks) + "\n")
