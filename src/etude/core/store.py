"""Folders that are written whole or not at all, and hold only JSON and safetensors."""

import hashlib
import json
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from etude.core import disk, shards
from etude.core.errors import DamagedError, InputError, first_line
from etude.core.ledger import Ledger, StoredLedger


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    disk.write_bytes(path, text.encode(errors="replace"))


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n")


def remove_folder(path: Path) -> None:
    """Remove a folder so that no half of it is ever seen under its name."""
    doomed = path.with_name(f".{path.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        path.rename(doomed)
        shutil.rmtree(doomed)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces `path` once all of it is on disk."""
    draft, old = (path.with_name(f".{path.name}.{end}") for end in ("partial", "old"))
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.rglob("*"):
            disk.sync(file)
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        draft.rename(path)
        disk.sync(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    except Exception as error:
        if cause := disk.as_os_error(error, path):
            raise cause from error
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_manifest(
    path: Path, version: int, files: Iterable[Path], known: Mapping[str, str] = {}, /, **fields: Any
) -> None:
    """List `files` with their checksums, of which other processes may have taken the `known`."""
    checksums = {file.name: known.get(file.name) or checksum(file) for file in sorted(files)}
    write_json(path, {"format": version, "checksums": checksums, **fields})


def read_manifest(
    path: Path, version: int, needs: Callable[[str], bool] = lambda _: True
) -> dict[str, Any]:
    """Return a manifest, once its format is known to be readable and the files it `needs` whole."""
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if manifest["format"] > version:
            raise InputError(
                f"{path} has format {manifest['format']}, and this Etude reads up to {version}. "
                "Upgrade Etude."
            )
        wrong = [
            file
            for name, expected in manifest["checksums"].items()
            if needs(name)
            if not (file := path.parent / Path(name).name).is_file() or checksum(file) != expected
        ]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{path} is damaged ({first_line(error)}).") from None
    if wrong:
        raise DamagedError(f"{wrong[0]} is damaged: it is missing or differs from its checksum.")
    return manifest


def _strip(state: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """Return nested dicts and lists with a mark in place of each tensor, and the tensors."""
    tensors: dict[str, Tensor] = {}

    def strip(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: strip(item, f"{name}/{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strip(item, f"{name}/{i}") for i, item in enumerate(value)]
        if isinstance(value, Ledger):
            return {"$ledger": value.name, "rows": [value.rows.start, value.rows.stop]}
        if not isinstance(value, Tensor):
            return value
        tensors[name] = value
        if shards.is_sharded(value):
            return {"$pieces": name, "shape": list(value.shape)}
        return {"$tensor": name}

    return strip(state, ""), tensors


def _save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    apart: dict[str, Tensor] = {}
    storages: set[int] = set()
    for name, value in tensors.items():
        tensor = value.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    save_file(apart, path)


def save_state(folder: Path, state: dict[str, Any]) -> None:
    """Write nested dicts and lists: whole tensors to safetensors, the rest to JSON."""
    plain, tensors = _strip(state)
    (folder / "state.json").write_text(json.dumps(plain))
    kept = {name: x for name, x in tensors.items() if not shards.is_sharded(x)}
    _save_tensors(kept, folder / "state.safetensors")


def save_shard(folder: Path, state: dict[str, Any], rank: int) -> Path | None:
    """Write this rank's rows of the sharded tensors, which `save_state` leaves out."""
    mine = {
        f"{name}@{shards.held_rows(tensor).start}": shards.local(tensor)
        for name, tensor in _strip(state)[1].items()
        if shards.is_sharded(tensor) and shards.held_rows(tensor)
    }
    if not mine:
        return None
    _save_tensors(mine, path := folder / f"shard-{rank:05d}.safetensors")
    disk.sync(path)
    return path


def load_state(folder: Path) -> dict[str, Any]:
    """Map the tensors, so that only the rows that are used are ever read."""
    tensors = load_file(folder / "state.safetensors")
    pieces: dict[str, list[tuple[int, Tensor]]] = {}
    for file in folder.glob("shard-*.safetensors"):
        for key, rows in load_file(file).items():
            name, _, start = key.rpartition("@")
            pieces.setdefault(name, []).append((int(start), rows))

    def restore(item: dict[str, Any]) -> Any:
        if "$ledger" in item:
            return StoredLedger(item["$ledger"], range(*item["rows"]), folder)
        if "$pieces" in item:
            return shards.Pieces(torch.Size(item["shape"]), pieces[item["$pieces"]])
        return tensors[item["$tensor"]] if "$tensor" in item else item

    state: dict[str, Any] = json.loads((folder / "state.json").read_bytes(), object_hook=restore)
    return state


def weights(module: nn.Module, *, frozen: bool = True) -> dict[str, Tensor]:
    """Return parameters and buffers by name, tied ones once, and frozen ones only if asked."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if frozen or not isinstance(tensor, nn.Parameter) or tensor.requires_grad:
            unique.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in unique.values()}


def slot(module: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """Return the table and key at which a tensor is kept, as a buffer may be assigned anew."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    return owner._buffers if key in owner._buffers else owner._parameters, key


def frozen_checksums(module: nn.Module) -> dict[str, int]:
    """Identify the weights that a checkpoint leaves out."""
    return {
        name: zlib.crc32(shards.whole(p).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        for name, p in module.named_parameters()
        if not p.requires_grad
    }


def require_same_frozen(module: nn.Module, stored: dict[str, int], checkpoint: Path) -> None:
    for name, found in frozen_checksums(module).items():
        if stored.get(name, found) != found:
            raise InputError(
                f"{checkpoint} leaves out the frozen '{name}', which is now different. Give the "
                "seed and the policy.model that its run started from, or use its model/ folder."
            )


def copy_weights(into: dict[str, Tensor], stored: Mapping[str, Any], what: str) -> None:
    """Load in place, so that whatever refers to the tensors stays valid."""
    for name, tensor in into.items():
        if name not in stored or stored[name].shape != tensor.shape:
            found = f"has shape {list(stored[name].shape)}" if name in stored else "is missing"
            raise InputError(
                f"{what} does not fit: '{name}' {found} there, and {list(tensor.shape)} is needed. "
                "Use the policy and the settings that it was trained with."
            )
    for name, tensor in into.items():
        for start, rows in getattr(stored[name], "pieces", None) or [(0, stored[name])]:
            shards.write_rows(tensor, start, rows)
