"""Splits a recipe with `stages:` into a draft recipe for each of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, suggest
from etude.core.recipe import Draft, read_recipe

JOBS = {"collect": "collect", "train": None, "label": None, "eval": "vla-ppo"}
"""Each with the recipe that it extends unless it names another."""
_REFERENCE = re.compile(r"(?<!\\)\$\{stages\.([\w-]+)\}")
# What all stages share goes only to those that have a use for it.
_SHARED = {
    "collect": (
        "kind",
        "seed",
        "device",
        "env",
        "teleop",
        "collect",
        "log",
        "train.max_time",
        "train.allow_changes",
    ),
    "label": ("device", "data", "label", "rollout", "backend", "log", "train.allow_changes"),
    "eval": ("kind", "device", "env", "eval", "rollout", "backend"),
}


@dataclass
class Stage:
    name: str
    job: str
    base: Draft
    layers: list[tuple[dict[str, Any], str]]
    shared: set[str] = field(default_factory=set)
    """The keys that it has from outside `stages`."""

    def draft(self, run: Path) -> Draft:
        """Return its recipe, with `${stages.NAME}` standing for that stage's folder in `run`."""

        def resolved(value: Any) -> Any:
            if not isinstance(value, str):
                return value
            folder = str(run / "stages").replace("${", "\\${")
            return type(value)(_REFERENCE.sub(lambda match: f"{folder}/{match[1]}", value))

        draft = Draft(self.name, dict(self.base.values), dict(self.base.origins))
        for settings, origin in self.layers:
            draft.update({key: resolved(value) for key, value in settings.items()}, origin)
        if self.job != "eval":
            draft.update({"out": resolved(f"${{stages.{self.name}}}")})
        return draft

    def references(self) -> dict[str, Any]:
        """Return the keys that name another stage."""
        merged = {key: value for settings, _ in self.layers for key, value in settings.items()}
        return {key: value for key, value in merged.items() if _REFERENCE.search(str(value))}


def has_stages(draft: Draft) -> bool:
    return any(
        str(key).split(".")[0] == "stages" for layer in draft.layers for key in layer.settings
    )


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    draft = Draft("")
    draft.update(settings)
    return {key: value for key, value in draft.values.items() if key in draft.origins}


def _by_stage(settings: Mapping[str, Any], where: str) -> dict[str, dict[str, Any]]:
    """Read `stages`, as a list with names or as a mapping, and keys such as `stages.rl.seed`."""
    listed, found = settings.get("stages") or {}, dict[str, dict[str, Any]]()
    if isinstance(listed, list) and all(isinstance(s, Mapping) and "name" in s for s in listed):
        entries = [(str(s["name"]), {k: v for k, v in s.items() if k != "name"}) for s in listed]
    elif isinstance(listed, Mapping) and all(isinstance(s, Mapping) for s in listed.values()):
        entries = [(str(name), dict(own)) for name, own in listed.items()]
    else:
        raise InputError(
            f"{where}stages must be a list, each with a `name`, such as `- name: sft`."
        )
    for name, own in entries:
        if not re.fullmatch(r"\w[\w-]*", name) or name.lower() in map(str.lower, found):
            raise InputError(f"{where}'{name}' can't name a stage. Give each its own word.")
        found[name] = own
    for key, value in settings.items():
        if (parts := str(key).split(".", 2))[0] == "stages" and len(parts) > 1:
            if len(parts) == 2 and not isinstance(value, Mapping):
                raise InputError(f"{key} is a stage. Set one of its keys, such as {key}.seed=1.")
            found.setdefault(parts[1], {}).update({parts[2]: value} if parts[2:] else value)
    return found


def plan(draft: Draft) -> list[Stage]:
    """Later files and the command line win. Within one of them, a stage's own keys do."""
    layers = []
    for layer in draft.layers:
        shared = {k: v for k, v in layer.settings.items() if str(k).split(".")[0] != "stages"}
        own = _by_stage(layer.settings, f"{layer.origin}: " if layer.origin else "")
        layers.append((_flat(shared), own, layer))
        if layers[-1][0].get("train.resume_from") not in (None, "null"):
            raise InputError(
                "train.resume_from would start every stage from one checkpoint. Name the stage, "
                "as in stages.NAME.train.resume_from."
            )
    stages: list[Stage] = []
    names = list(dict.fromkeys(name for _, own, _ in layers for name in own))
    for name in names:
        heads = {k: (v, layer) for _, own, layer in layers for k, v in own.get(name, {}).items()}
        job = str(heads["job"][0]) if "job" in heads else "train"
        if job not in JOBS:
            raise InputError(f"stages.{name}.job={job} is unknown. {suggest(job, JOBS)}")
        if not heads.keys() & {"job", "extends"}:
            hint = suggest(name, [stage.name for stage in stages])
            raise InputError(f"The stage '{name}' has neither a `job` nor `extends`. {hint}")
        parent, beside = JOBS[job], None
        if "extends" in heads:
            parent, beside = heads["extends"][0], heads["extends"][1].folder
        base = read_recipe(str(parent), beside=beside) if parent else Draft(name)
        if has_stages(base):
            raise InputError(
                f"stages.{name} extends {parent}, which has stages. List them instead."
            )
        stage = Stage(name, job, base, [])
        for shared, own, layer in layers:
            linked, wanted = stage.references(), _SHARED.get(job, ("",))
            common = {k: v for k, v in shared.items() if k.startswith(wanted) and k not in linked}
            mine = {k: v for k, v in own.get(name, {}).items() if k not in ("job", "extends")}
            stage.shared = (stage.shared | common.keys()) - _flat(mine).keys()
            stage.layers += [(common, layer.origin), (_flat(mine), layer.origin)]
        for key, value in stage.references().items():
            for other in set(_REFERENCE.findall(str(value))) - {s.name for s in stages}:
                hint = suggest(other, [s.name for s in stages])
                raise InputError(
                    f"stages.{name}.{key} names '{other}', which is no earlier stage. {hint}"
                )
        stages.append(stage)
    if not stages:
        raise InputError("stages is empty. List one, or remove the key.")
    return stages
