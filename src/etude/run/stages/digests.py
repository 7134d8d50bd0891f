"""What tells one stage from another: for the name of a run, and to skip what is done."""

import hashlib
from pathlib import Path
from typing import Any

from etude.core.config import added_defaults, fields
from etude.core.own_files import own_packages
from etude.run import named, resume
from etude.run.fingerprint import arguments_fingerprints, code_fingerprints
from etude.run.job import Job
from etude.run.stages.plan import Stage

_INPUTS = (
    "data.path",
    "policy.model",
    "reward.model",
    "data.test_path",
    "algorithm.teacher",
    "data.labels",
    "agent.search.path",
    "agent.search.model",
    "policy.backbone",
    "policy.lora_from",
    "env.world.model",
    "env.world.data",
)
_OLDER_THAN_STAGES = (
    "train.max_staleness",
    "algorithm.importance_cap",
    "algorithm.clip_high",
    "algorithm.dual_clip",
)


def _unsaid(job: Job) -> dict[str, Any]:
    """Return the defaults of the keys that earlier runs with stages lack."""
    added = added_defaults(job.Recipe).keys() - _OLDER_THAN_STAGES
    return {key: field.default for key, field, _ in fields(job.Recipe) if key in added}


def settings(job: Job) -> dict[str, Any]:
    """Leave those keys out, so that they do not make a finished stage look at its run again."""
    unsaid = _unsaid(job)

    def said(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for name, value in section.items():
            if isinstance(value, dict) and value:
                if inner := said(value, f"{prefix}{name}."):
                    kept[name] = inner
            elif prefix + name not in unsaid or unsaid[prefix + name] != value:
                kept[name] = value
        return kept

    found = said(job.settings(), "")
    return found | {"train": found["train"] | {"max_time": None}}


def naming(stage: Stage, job: Job) -> list[Any]:
    """Return what a stage adds to the name of its run's folder."""
    learning = resume.naming(resume.learning_settings(job.Recipe, job.settings()), _unsaid(job))
    learning |= arguments_fingerprints(job.task.given)
    own = settings(job).get("label" if stage.job == "label" else "collect")
    return [learning, [stage.references(), own]]


def inputs(stage: Stage, settings: dict[str, Any]) -> str:
    """Stamp the files that a stage reads and no stage writes. The stage itself judges a change."""
    stamp = hashlib.sha256()
    for key in (key for key in _INPUTS if key not in stage.references()):
        value: Any = settings
        for name in key.split("."):
            value = (value or {}).get(name)
        if value:
            root = Path(value).expanduser()
            for file in filter(Path.is_file, sorted([root, *root.rglob("*")])):
                stat = file.stat()
                stamp.update(f"{stat.st_size} {stat.st_mtime_ns};".encode())
    return stamp.hexdigest()


def code(job: Job) -> dict[str, str]:
    """Stamp the user's modules and objects that a stage may use. It judges a change itself."""
    settings, given = job.settings(), job.task.given
    stamps = arguments_fingerprints(given) | code_fingerprints(named.objects(settings, given))
    for _, files in own_packages(named.modules(settings)):
        for path in (path for path in files if path.endswith(".py")):
            stamps[path] = hashlib.sha256(files[path].read_bytes()).hexdigest()
    return dict(sorted(stamps.items()))
