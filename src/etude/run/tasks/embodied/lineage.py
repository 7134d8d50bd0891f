"""What a run takes over from a stored policy: its keys, its embodiment and its weights."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from etude.core import registry, shards, store
from etude.core.embodiment import Embodiment, Normalization, require_match
from etude.core.errors import DamagedError, InputError
from etude.core.recipe import Draft, escape
from etude.policies import checkpoints
from etude.policies.embodied import building, families
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.families.base import recognise
from etude.policies.embodied.tokens import ParallelTokens
from etude.run.stored import Stored, open_stored

_EXPORT = "embodiment.json"
_EXPORTED_KEYS = ("chunk", "prompt_tokens", "relative_actions", "state_in_prompt")


def networks() -> list[str]:
    return registry.built_in("model", "etude.policies.embodied")


def published_keys(model: str | Path) -> dict[str, Any]:
    """Return the policy's keys that a published policy's folder states, or nothing for another."""
    try:
        checkpoints.read_json((folder := Path(model).expanduser()) / "config.json")
    except (OSError, DamagedError):  # whoever opens it will say so
        return {}
    if not folder.is_dir() or not (keys := recognise(folder)):
        return {}
    keys |= {key: value for key, value in _export(model).items() if key in _EXPORTED_KEYS}
    return {key: value for key, value in keys.items() if value is not None}


def write_export(folder: Path, card: dict[str, Any], config: ChunkConfig) -> None:
    keys = {key: getattr(config, key) for key in _EXPORTED_KEYS if hasattr(config, key)}
    store.write_manifest(folder / _EXPORT, 1, [], **card, **keys)


def _export(model: str | Path) -> dict[str, Any]:
    path = Path(model, _EXPORT).expanduser()
    return store.read_manifest(path, 1) if path.is_file() else {}


def exported(model: str | Path | None) -> Stored | None:
    """Return what Etude noted beside a model in another format. It is no way to its weights."""
    return Stored(Path(model), card) if model and (card := _export(model)) else None


def trained_episodes(model: Stored | None) -> set[str]:
    return set(model.card.get("trained_episodes", ())) if model else set()


def inherit(draft: Draft, named: bool) -> None:
    """Give the policy's keys that the recipe leaves unset the values of `policy.model`.

    Args:
        named: Whether the network was passed as an object.
    """
    model = draft.lookup("policy.model")
    usual = ChunkConfig.model_fields.keys() - ChunkConfig.added_keys
    if not model or all(f"policy.{key}" in draft.values for key in usual):
        return
    if (stored := open_stored(model)) is None:
        if (name := draft.lookup("policy.name")) in registry.built_in("model", families.__name__):
            model = registry.find("model", name, "policy.name").locate(model)  # it states keys too
        stated = published_keys(model)
        if name in (None, stated.get("name")):  # or it is refused by name
            for key, value in stated.items():
                draft.values.setdefault(f"policy.{key}", value)
        return
    describe(stored)
    keys = stored.card["recipe"]["policy"]
    if ":" in keys["name"] and not (named or "policy.name" in draft.values):
        raise InputError(
            f"{model} names policy.name={keys['name']}, and using that runs code. If you trust "
            "it, set that key yourself."
        )
    for key, value in keys.items():
        if key not in (*ChunkConfig.of_one_run, "remote_code"):
            draft.values.setdefault(f"policy.{key}", escape(value))


def describe(stored: Stored) -> tuple[Embodiment, Normalization]:
    if "embodiment" not in stored.card:
        raise InputError(
            f"{stored.folder} holds no embodied policy. Give a run of `sft` or the like."
        )
    try:
        card = stored.card
        return Embodiment(**card["embodiment"]), Normalization(**card["normalization"])
    except (KeyError, TypeError) as error:
        raise DamagedError(f"The embodiment of {stored.folder} is damaged ({error!r}).") from None


def starting_weights(start: Stored, config: Any) -> dict[str, Tensor]:
    keys = {"relative_actions": 0} | start.card["recipe"]["policy"]
    same = {"regression", "gaussian"}, {"auto", describe(start)[1].kind}
    # The weights might fit, and mean something else.
    for key in ("head", "bins", "normalize", "relative_actions"):
        both = {keys.get(key), mine := getattr(config, key, None)}
        if len(both) > 1 and both not in same:
            raise InputError(
                f"policy.model={config.model} has policy.{key}={keys.get(key)}, and this "
                f"recipe has {mine}. Leave the key unset."
            )
    if start.trained_weights is None:
        return building.plain_weights(building.read(start.folder), keys)
    if start.card["frozen"]:
        raise InputError(
            f"policy.model: the checkpoint {start.folder} leaves out frozen weights. Finish its "
            "run, or give its best/ or model/ folder."
        )
    return {name: shards.gathered(tensor) for name, tensor in start.trained_weights.items()}


def fingerprint(start: Stored) -> str:
    manifest = (
        start.card
        if start.trained_weights is None
        else json.loads((start.folder / "checkpoint.json").read_bytes())
    )
    return str(sorted(manifest["checksums"].values()))


def require_same_tokens(student: Any, teacher: Any, name: str) -> None:
    """Refuse a teacher to whom the student's action tokens would mean other actions."""
    require_match(("the policy", student.embodiment), (name, teacher.embodiment), "env")
    if not all(isinstance(p.network.head, ParallelTokens) for p in (student, teacher)):
        raise InputError(f"{name} and the policy must both have a head of tokens. Set policy.head.")
    meanings = [
        {
            "policy.bins": policy.network.head.bins,
            "policy.chunk": policy.chunk,
            "policy.relative_actions": policy.config.relative_actions,
            "the scale of actions": (policy.action_shift.tolist(), policy.action_scale.tolist()),
        }
        for policy in (student, teacher)
    ]
    for what in (what for what, value in meanings[0].items() if value != meanings[1][what]):
        raise InputError(
            f"{name} differs from the policy in {what}, so their tokens are other actions. Start "
            "both from the same fine-tuned run."
        )
    if student.caches:
        raise InputError(f"{name} must see the images itself. Set policy.cache_features=false.")
