"""The user's own parts that a recipe's settings name: as objects, and as modules."""

from typing import Any

import gymnasium as gym

from etude.core import registry
from etude.core.tree import leaves

Settings = dict[str, Any]


def _texts(settings: Settings) -> list[str]:
    return [value for value in leaves(settings) if isinstance(value, str)]


def gym_spec(settings: Settings) -> Any:
    return gym.registry.get(settings.get("env", {}).get("id"))


def registered(settings: Settings) -> dict[str, dict[str, Any]]:
    texts = _texts(settings)
    return {
        kind: {name: part for name, part in parts.items() if name in texts}
        for kind, parts in registry.registered().items()
    }


def objects(settings: Settings, given: dict[str, Any]) -> list[Any]:
    """Return the parts that no other process could import by their names."""
    named = (part for parts in registered(settings).values() for part in parts.values())
    return [*given.values(), *named, getattr(gym_spec(settings), "entry_point", None)]


def modules(settings: Settings) -> list[str]:
    """Return whatever may be a module's name."""
    texts = [*_texts(settings), getattr(gym_spec(settings), "entry_point", None)]
    named = [text.partition(":")[0] for text in texts if isinstance(text, str) and ":" in text]
    return list(map(registry.module_name, [*named, *registry.extension_modules()]))
