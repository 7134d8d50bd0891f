"""Finds other projects' checkpoints, tells their family, and loads them whole or not at all."""

import json
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from etude.core import registry
from etude.core.errors import DamagedError, InputError, first_line, require, suggest
from etude.policies.embodied.config import ChunkConfig

_OF_THE_USER = ("remote_code", *ChunkConfig.of_one_run)  # no file has a say in these


def locate(name: str) -> Path:
    """Return a folder, or the download of a hub name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.is_dir():
        hint = suggest(name, map(str, path.parent.glob("*/")))
        raise InputError(f"There is no model folder {name}. {hint or 'Check the path.'}")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        return Path(require("huggingface_hub", "vla").snapshot_download(name))
    except OSError as error:
        raise InputError(
            f"'{name}' is not a folder here, and the Hugging Face hub gave no such model "
            f"({first_line(error)}). Check the name, the connection and, for a gated model, "
            "`hf auth login`."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """Return nothing for a file that is not there."""
    if not path.is_file():
        return {}
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedError(f"{path} is damaged ({error}). Copy or download it again.") from None
    return found if isinstance(found, dict) else {}


def stated_keys(folder: Path) -> dict[str, Any]:
    """Return the `name` of a checkpoint's family with the keys that it implies, or nothing."""
    for name in registry.built_in("model", __package__):
        family = registry.find("model", name, "policy.name")
        if (keys := family.stated_keys(folder)) is not None:
            return {key: keys[key] for key in keys if key not in _OF_THE_USER} | {"name": name}
    return {}


def read_tensors(*files: Path) -> dict[str, Tensor]:
    """Read safetensors, or files of torch that hold nothing but tensors."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            safe = file.suffix == ".safetensors"
            tensors |= load_file(file) if safe else torch.load(file, "cpu", weights_only=True)
        except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise DamagedError(
                f"{file} can't be read as tensors ({first_line(error)}). Copy or download it again."
            ) from None
    return tensors


def read_model(folder: Path, stem: str = "model") -> dict[str, Tensor]:
    """Read `model.safetensors`, or the shards that its index lists."""
    index = read_json(folder / f"{stem}.safetensors.index.json").get("weight_map")
    names = sorted({Path(name).name for name in index.values()}) if index else None
    return read_tensors(*(folder / name for name in names or [f"{stem}.safetensors"]))


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    save_file({n: x.cpu().contiguous().clone() for n, x in tensors.items()}, path, {"format": "pt"})


def load_exactly(module: nn.Module, tensors: Mapping[str, Tensor], what: str) -> None:
    """Change nothing unless every tensor has its place. Of tied ones, one name is enough."""
    mine = module.state_dict(keep_vars=True)
    given = {id(mine[name]) for name in tensors if name in mine}
    faults = {
        "lacks": [name for name, x in mine.items() if id(x) not in given],
        "has no place for": [name for name in tensors if name not in mine],
        "has another shape for": [
            f"{name} ({list(x.shape)}, not {list(mine[name].shape)})"
            for name, x in tensors.items()
            if name in mine and x.shape != mine[name].shape
        ],
    }
    if found := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
        raise InputError(
            f"{what} does not fit its own config: it {', and '.join(found)}. Nothing was loaded. "
            "Give a whole checkpoint of this family."
        )
    module.load_state_dict(tensors, strict=False)


def _some(names: Iterable[str]) -> str:
    first = sorted(names)
    return ", ".join(first[:3]) + (f" and {len(first) - 3} more" if len(first) > 3 else "")
