"""Writes a language model or its adapter for other libraries, with a model card."""

import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from etude.core import store
from etude.core.errors import InputError
from etude.core.scores import describe
from etude.policies.language import LanguagePolicy
from etude.run.samples import fenced
from etude.run.stored import Stored, open_stored
from etude.run.tasks.language import models

_SETTINGS = ("seed", "policy", "data", "reward", "rollout", "algorithm")
_PRIVATE = ("url", "server")
_PATHS = ("model", "teacher", "path", "test_path")


def export(policy: LanguagePolicy, stored: Stored | None, form: str, folder: Path) -> None:
    if form == "hf":
        models.save_whole(policy, folder)
    elif stored is None or not stored.card["recipe"]["policy"].get("lora"):
        raise InputError("This model has no adapter, as policy.lora was 0. Choose the format hf.")
    else:
        _adapter(policy, stored, folder)
    if stored:
        store.write_text(folder / "README.md", _card(stored, form, policy.sight is not None))


def _adapter(policy: LanguagePolicy, stored: Stored, folder: Path) -> None:
    base = stored.card["recipe"]["policy"]["model"]
    if (start := Path(base).is_dir() and open_stored(base)) and start.trained_weights is not None:
        raise InputError(
            f"This adapter goes on top of the checkpoint {start.folder}, which peft can't open. "
            "Choose the format hf."
        )
    if policy.lora_rank:
        policy.save_adapter(folder)
    else:
        kept = stored.folder / models.ADAPTER
        manifest = store.read_manifest(kept / models.ADAPTER_MANIFEST, models.ADAPTER_FORMAT)
        for name in (Path(name).name for name in manifest["checksums"]):
            shutil.copyfile(kept / name, folder / name)
    policy.tokenizer.save_pretrained(folder)


def _shareable(value: Any) -> Any:
    """Leave out what is unset, and what tells of this machine: addresses, and folders."""
    if isinstance(value, dict):
        stated = {k: v for k, v in value.items() if k not in _PRIVATE and v not in (None, [], {})}
        names = {k: Path(v).name for k, v in stated.items() if k in _PATHS and str(v)[:1] == "/"}
        return {key: _shareable(item) for key, item in stated.items()} | names
    if isinstance(value, list):
        return list(map(_shareable, value))
    return value


def _scores(stored: Stored) -> list[str]:
    """A run's summary is of its final model alone."""
    path = stored.folder.parent / "summary.json"
    summary = json.loads(path.read_bytes()) if path.is_file() else {}
    if summary.get("iterations") != stored.card.get("iteration"):
        return []
    labels = {"eval_before": "Before training", "eval": "After training"}
    return [f"- {text}: {describe(summary[key])}" for key, text in labels.items() if key in summary]


def _card(stored: Stored, form: str, sees: bool) -> str:
    recipe = stored.card["recipe"]
    base = recipe["policy"]["model"]
    about = {
        "library_name": "peft" if form == "adapter" else "transformers",
        "pipeline_tag": "image-text-to-text" if sees else "text-generation",
        "base_model": None if Path(base).is_absolute() else base,
        "tags": ["etude", recipe["algorithm"]["name"].rpartition(":")[2]],
    }
    auto = "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"
    opening = f"model = transformers.{auto}.from_pretrained(FOLDER)"
    if form == "adapter":
        opening = opening.replace("FOLDER", "BASE")
        opening += "\nmodel = peft.PeftModel.from_pretrained(model, FOLDER)"
    settings = _shareable({name: recipe[name] for name in _SETTINGS})
    scores = _scores(stored)
    blocks = [
        f"---\n{yaml.safe_dump({k: v for k, v in about.items() if v}, sort_keys=False)}---",
        "# A LoRA adapter" if form == "adapter" else "# A post-trained model",
        f"Etude trained it for {int(stored.card['iteration'])} iterations. The licence and the "
        "limits of the model that it started from apply.",
        fenced(opening, "python"),
        *(["## Held-out scores, with 95% intervals", "\n".join(scores)] if scores else []),
        "## Settings",
        "Prompt it as `data.system_prompt` and `data.template` did, where they are set.",
        fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).rstrip(), "yaml"),
    ]
    return "\n\n".join(blocks) + "\n"
