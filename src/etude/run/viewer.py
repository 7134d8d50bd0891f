"""Writes a run's episodes as one HTML page, which shows them as text and needs no network."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from etude.core import store

VIEWER_FORMAT = 1


def _policy(template: str) -> str:
    """Return a Content-Security-Policy that allows the template's own script and style only."""
    rules = ["default-src 'none'", "base-uri 'none'", "form-action 'none'"]
    for tag in ("script", "style"):
        source = template.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join([*rules, "require-trusted-types-for 'script'"])


def _embedded(data: dict[str, Any]) -> str:
    """Return ASCII JSON without any '<', and with NaN and the infinities as strings."""
    finite = json.loads(json.dumps(data), parse_constant=str)
    return json.dumps(finite, separators=(",", ":")).replace("<", "\\u003c")


def write_viewer(path: Path, title: str, batches: Sequence[dict]) -> None:
    """Write the page whole or not at all.

    Args:
        batches: Each has a `label` and `episodes`. An episode has `group`, `prompt`, `answer`,
            `expected`, `reward`, `failure`, `parts`, `ending`, `advantage`, `trained` and
            `sequences`, each of them an `agent` (0 leads) and its `spans`. A span has `sampled`,
            `text` and a count of `tokens`. A sampled one also lists, by token, `pieces`,
            `logprobs` and optionally `weights` (0 is not trained) and `advantages`.
    """
    template = resources.files("etude.run").joinpath("viewer.html").read_text(encoding="utf-8")
    data = _embedded({"format": VIEWER_FORMAT, "title": title, "batches": list(batches)})
    # The data goes in last, so that nothing in it is taken for a placeholder.
    page = template.replace("{{policy}}", _policy(template)).replace("{{data}}", data)
    store.write_text(path, page)
