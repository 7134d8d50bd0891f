"""Writes keys.md from the config classes."""

import importlib
import json
import pkgutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from etude.core import registry
from etude.core.config import Config, fields, help_of
from etude.run import tasks
from etude.run.settings import Recipe
from etude.serve.policy.config import ServeConfig

HEAD = """# Keys

Every key of a recipe, from the classes that define it. `etude recipes NAME` prints only those of
one recipe, with its values. **For** names the kinds of task, policies or algorithms that have a
key, unless all do. A key marked ↻ may change when a run [resumes](runs.md#stopping-and-resuming).
`python docs/keys.py` writes this page.
"""


def _descendants(cls: type) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def owners() -> dict[str, dict[str, type[Config]]]:
    """Return the classes of whole recipes, of `policy` and of `algorithm`, each by name."""
    for module in pkgutil.walk_packages(tasks.__path__, f"{tasks.__name__}."):
        importlib.import_module(module.name)
    kinds = [cls for cls in _descendants(Recipe) if cls.__module__.startswith(tasks.__name__)]
    every = [cls for cls in _descendants(tasks.base.Task) if cls.__module__.startswith("etude.")]
    found: dict[str, dict[str, Any]] = {"": {c.__name__.removesuffix("Recipe"): c for c in kinds}}
    for section, kind in (("policy.", "model"), ("algorithm.", "algorithm")):
        parts = {
            name: registry.find(kind, name, section) for name in registry.built_in(kind, "etude")
        }
        for task in (task for task in every if section == "algorithm."):
            for name, path in task.variants.items():
                variant = registry.import_object(path, section)
                parts[f"{name} ({variant.__name__})"] = variant
        found[section] = {name: getattr(part, "Config", None) for name, part in parts.items()}
    usual = {"lm": "ModelConfig", "diffusion": "PipelineConfig"}
    configs = {
        task.PolicyConfig.__name__: task.PolicyConfig
        for task in every
        if hasattr(task, "PolicyConfig")
    }
    for name, config in found["policy."].items():
        found["policy."][name] = config or configs[usual.get(name, "NetworkConfig")]
    return found | {"serve.": {"policy server": ServeConfig}}


def _text(text: str) -> str:
    marks = {ord(mark): f"\\{mark}" for mark in "|*[]"} | {ord("<"): "&lt;"}
    return " ".join(text.split()).translate(marks)


class Key(NamedTuple):
    name: str
    owner: str
    type: Any
    default: str
    free: bool
    help: str


def keys(prefix: str, classes: dict[str, type[Config]]) -> Iterator[Key]:
    """Yield the keys of one entry of `owners`."""
    for owner, cls in sorted(classes.items()):
        for name, field, free in fields(cls, prefix):
            if prefix or not name.startswith(("policy.", "algorithm.")):
                default = json.dumps(field.get_default(call_default_factory=True), default=str)
                said = "" if name == f"{prefix}name" else help_of(cls, name.removeprefix(prefix))
                yield Key(name, owner, field.annotation, default, free, said)


def page() -> str:
    rows: dict[str, dict[str, list[tuple[str, str, bool]]]] = {}
    counts = {}
    for prefix, classes in owners().items():
        for key, owner, _, default, free, said in keys(prefix, classes):
            rows.setdefault(key, {}).setdefault(said, []).append((owner, default, free))
            counts[key] = 0 if prefix == "serve." else len(classes)
    lines, section = [HEAD], None
    for key in sorted(rows, key=lambda key: ("." in key, key)):
        if section != (section := key.partition(".")[0] if "." in key else "The run"):
            lines += [
                "",
                f"## {section}",
                "",
                "| Key | Default | Meaning | For |",
                "|---|---|---|---|",
            ]
        for said, users in rows[key].items():
            defaults = Counter(default for _, default, _ in users).most_common()
            default = f"`{defaults[0][0]}`".replace("|", "\\|") + ", or another" * (
                len(defaults) > 1
            )
            names = ", ".join(name for name, _, _ in users)
            if not said:
                default, said, names = "", f"{names}; a registered name; or module:Class.", ""
            names *= len(users) != counts[key]
            mark = " ↻" * all(free for _, _, free in users)
            lines.append(f"| `{key}`{mark} | {default} | {_text(said)} | {names} |")
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
