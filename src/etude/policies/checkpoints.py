"""Finds other projects' checkpoints, and loads them whole or not at all."""

import json
import pickle
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from etude.core import hub
from etude.core.errors import DamagedError, InputError, first_line, require


def locate(name: str) -> Path:
    """Return a folder, or the download of a hub name."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    hub.require_model_name(name)
    hub.no_telemetry()
    try:
        return Path(require("huggingface_hub", "vla").snapshot_download(name))
    except OSError as error:
        raise hub.no_such_model(name, error) from None


def read_json(path: Path) -> dict[str, Any]:
    """Return nothing for a file that is not there."""
    if not path.is_file():
        return {}
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedError(f"{path} is damaged ({error}). Copy or download it again.") from None
    return found if isinstance(found, dict) else {}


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
    lacking = [name for name, x in mine.items() if id(x) not in given]
    misshapen = [
        f"{name} ({list(x.shape)}, not {list(mine[name].shape)})"
        for name, x in tensors.items()
        if name in mine and x.shape != mine[name].shape
    ]
    require_fit(what, lacking, tensors.keys() - mine.keys(), misshapen)
    module.load_state_dict(tensors, strict=False)


def require_fit(
    what: str, lacking: Collection[str], spare: Collection[str], misshapen: Collection[str]
) -> None:
    """Refuse a checkpoint if any of these names a tensor."""
    faults = {"lacks": lacking, "has no place for": spare, "has another shape for": misshapen}
    if found := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
        raise InputError(
            f"{what} does not fit its own config: it {', and '.join(found)}. Nothing was loaded. "
            "Give a whole checkpoint of this family."
        )


def _some(names: Iterable[str]) -> str:
    first = sorted(names)
    return ", ".join(first[:3]) + (f" and {len(first) - 3} more" if len(first) > 3 else "")
