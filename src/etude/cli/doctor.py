"""`etude doctor`."""

import platform
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

import etude
from etude.core.devices import ACCELERATORS
from etude.core.errors import InputError, install_hint
from etude.core.graph import find_compiler
from etude.envs import pool
from etude.envs.factory import EnvConfig, EnvFactory
from etude.envs.render import write_gif

_EXTRAS = {
    "sim": ("mujoco", "envpool"),
    "render": ("pygame-ce",),
    "llm": ("transformers", "pyarrow"),
    "math": ("math-verify",),
    "tasks": ("reasoning-gym",),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
    "swanlab": ("swanlab",),
}


def _extra(name: str) -> str:
    try:
        return ", ".join(f"{package} {metadata.version(package)}" for package in _EXTRAS[name])
    except metadata.PackageNotFoundError as error:
        return f"{error.name} is missing. {install_hint(name)}"


def _rendering() -> str:
    """Draw a frame for real, as having the libraries does not mean that they work."""
    try:
        factory = EnvFactory(EnvConfig(id="Hopper-v5"))
    except InputError:
        return "not tried, as it needs the extra `sim`"
    with tempfile.TemporaryDirectory() as folder:
        return (
            write_gif(factory, 0, np.zeros((1, 3), np.float32), Path(folder, "try.gif")) or "works"
        )


def report() -> str:
    devices = [
        f"{count} × {row.kind} ({row.vendor})"
        for row in ACCELERATORS[:-1]
        if (count := row.count())
    ]
    rows = {
        "etude": etude.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "gymnasium": metadata.version("gymnasium"),
        "devices": ", ".join([*devices, f"cpu ({pool.available_cores()} cores)"]),
        "compiler": find_compiler()
        or "none, so small networks train slowly. Install g++ or clang.",
        "rendering": _rendering(),
        **{f"[{name}]": _extra(name) for name in _EXTRAS},
    }
    return "\n".join(f"{name:<15}{text}" for name, text in rows.items())
