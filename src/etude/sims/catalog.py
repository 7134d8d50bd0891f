"""Finds the adapter that an `env.id` names, and opens it."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from .base import SimError, Simulator, known

ADAPTERS = {
    "metaworld": "metaworld:MetaWorld",
    "maniskill": "maniskill:ManiSkill",
    "libero": "libero:Libero",
    "libero-pro": "libero_variants:LiberoPro",
    "libero-plus": "libero_variants:LiberoPlus",
    "franka-sim": "franka_sim:FrankaSim",
    "genesis": "genesis:Genesis",
    "pusht": "pusht:PushT",
    "robotics": "robotics:Robotics",
    "robotwin": "robotwin:RoboTwin",
    "roboverse": "roboverse:RoboVerse",
    "behavior": "behavior:Behavior",
    "isaaclab": "isaaclab:IsaacLab",
    "calvin": "calvin:Calvin",
    "robocasa": "robocasa:RoboCasa",
    "robocasa365": "robocasa:RoboCasa365",
    "embodichain": "embodichain:EmbodiChain",
    "polaris": "polaris:Polaris",
}


def split(env_id: str) -> tuple[str, str]:
    name, _, task = env_id.partition("/")
    return name.lower(), task


def adapter(name: str) -> type[Simulator]:
    module, _, cls = ADAPTERS[known("The simulator", name, ADAPTERS)].partition(":")
    return getattr(importlib.import_module(f".{module}", __package__), cls)


def open_simulator(env_id: str, count: int, options: dict[str, Any]) -> Simulator:
    name, task = split(env_id)
    build: Any = adapter(name)
    taken = list(inspect.signature(build).parameters.values())[2:]
    if not any(each.kind is each.VAR_KEYWORD for each in taken):
        for option in options:
            if not taken:
                raise SimError(f"env.kwargs: {name} takes none.")
            known("env.kwargs", option, [each.name for each in taken])
    for each in (each for each in taken if isinstance(each.default, bool)):
        if not isinstance(value := options.get(each.name, each.default), bool):
            raise SimError(f"env.kwargs.{each.name}={value} is neither true nor false. Give one.")
    return build(task, count, **options)
