"""Reads and writes pipelines in the layout of `diffusers`. No class that a file names is built."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from etude.core import store
from etude.core.errors import DamagedError, InputError, first_line
from etude.policies import lora
from etude.policies.checkpoints import read_json, require_fit, write_tensors
from etude.policies.diffusion.families import FAMILIES, Family

INDEX, ADAPTER, LORA_FILE = "model_index.json", "adapter", "pytorch_lora_weights.safetensors"
_CHECKSUMS, _CHECKSUMS_FORMAT = "checksums.json", 1
# Each with the settings under which it follows a flow from 1 to 0.
_SCHEDULERS: dict[str, dict[str, Any]] = {
    "FlowMatchEulerDiscreteScheduler": {"invert_sigmas": False, "stochastic_sampling": False},
    "UniPCMultistepScheduler": {"use_flow_sigmas": True, "prediction_type": "flow_prediction"},
}


def _hide_progress() -> None:
    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()


def read_pipeline(folder: Path, *, weights: bool = True) -> Family:
    """Load all of a pipeline, or nothing. Without `weights`, only build its transformers."""
    if not (index := read_json(folder / INDEX)):
        raise InputError(f"{folder} has no {INDEX}. Give the folder of a whole diffusers pipeline.")
    if (family := FAMILIES.get(name := str(index.get("_class_name")))) is None:
        raise InputError(f"{folder} is a {name}. Give a {' or a '.join(FAMILIES)}.")
    _hide_progress()
    stated = {part: entry for part, entry in index.items() if isinstance(entry, list) and entry[0]}
    parts: dict[str, Any] = {"scheduler": _scheduler(folder / "scheduler")}
    for part, kind in family.models.items():
        library = transformers if part.startswith("text_encoder") else diffusers
        if part in stated and stated[part] != [library.__name__, kind]:
            raise InputError(
                f"The {part} of {folder} is {'.'.join(map(str, stated[part]))}, and that of "
                f"{family.title} is {library.__name__}.{kind}. Code that comes with a pipeline "
                "is never run. Give one of the usual parts."
            )
        if part not in stated and part not in family.optional:
            raise InputError(f"{folder} has no {part}. Give a whole {family.title} pipeline.")
        wanted = part in stated and (weights or part.startswith("transformer"))
        parts[part] = _model(getattr(library, kind), folder / part, weights) if wanted else None
        if library is transformers:
            words = part.replace("text_encoder", "tokenizer")
            parts[words] = _tokenizer(folder / words) if wanted else None
    options = {key: index[key] for key in ("boundary_ratio", "expand_timesteps") if key in index}
    if (options.get("boundary_ratio") is None) != (parts.get("transformer_2") is None):
        raise InputError(
            f"{folder / INDEX} has only one of boundary_ratio and transformer_2. Give it both."
        )
    return family(**parts, **options)


def _unreadable(folder: Path, error: Exception) -> DamagedError:
    return DamagedError(
        f"{folder} can't be opened ({first_line(error)}). Its weights must be safetensors that fit "
        "its config. If a file is damaged, copy or download it again."
    )


def _scheduler(folder: Path) -> Any:
    config = read_json(folder / "scheduler_config.json")
    if (name := str(config.get("_class_name"))) not in _SCHEDULERS:
        raise InputError(f"{folder} holds a {name}. Save a {' or a '.join(_SCHEDULERS)} there.")
    scheduler = getattr(diffusers, name).from_config(config)
    for key, value in _SCHEDULERS[name].items():
        if scheduler.config[key] != value:
            raise InputError(f"{folder} has {key}={scheduler.config[key]}. Set it to {value}.")
    return scheduler


def _tokenizer(folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # each file's parser has exceptions of its own
        raise _unreadable(folder, error) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DamagedError(f"{folder} has no vocabulary. Copy or download it again.")
    return tokenizer


def _sharded_names(folder: Path) -> tuple[set[str], set[str]]:
    """Return the tensors that an index lists, which `diffusers` trusts, and those in its files."""
    listed = read_json(folder / "diffusion_pytorch_model.safetensors.index.json")
    shards, held = listed.get("weight_map", {}), set[str]()
    for name in set(shards.values()):
        with safe_open(folder / name, "pt") as file:
            held |= set(file.keys())
    return set(shards), held


def _model(cls: Any, folder: Path, weights: bool) -> Any:
    config = read_json(folder / "config.json")
    if (found := config.get("_class_name", cls.__name__)) != cls.__name__:
        raise InputError(f"{folder} holds a {found}, where a {cls.__name__} belongs. Give one.")
    if not weights:
        return cls.from_config(config)
    # Attention is named, because a config may otherwise name a kernel to download and run.
    own = {"attn_implementation": "eager", "dtype": torch.float32}
    options = own if issubclass(cls, transformers.PreTrainedModel) else {}
    options |= {"local_files_only": True, "use_safetensors": True, "output_loading_info": True}
    try:
        model, report = cls.from_pretrained(folder, ignore_mismatched_sizes=True, **options)
        listed, held = _sharded_names(folder)
    except MemoryError:
        raise
    except Exception as error:
        raise _unreadable(folder, error) from None
    require_fit(
        str(folder),
        lacking={*report["missing_keys"], *listed - held},
        spare={*report["unexpected_keys"], *held - listed},
        misshapen=[entry[0] for entry in report["mismatched_keys"]],
    )
    return model


def write_pipeline(family: Family, trained: Mapping[str, Any], folder: Path) -> None:
    """Write the pipeline with `trained` as its transformers, and their adapters merged in."""
    _hide_progress()
    family.pipeline.save_config(folder)
    for name, part in (family.pipeline.components | dict(trained)).items():
        if name in trained and lora.adapted_layers(part):
            with torch.device("meta"):
                plain = type(part).from_config(part.config)
            plain.load_state_dict(lora.plain_weights(part, adapted=True), assign=True)
            part = plain
        if part is not None:
            part.save_pretrained(folder / name)
        if isinstance(part, nn.Module):
            _list_checksums(folder / name)


def write_adapters(trained: Mapping[str, nn.Module], folder: Path) -> None:
    """Write what `load_lora_weights` reads. The second transformer's is in a folder of its name."""
    for name, transformer in trained.items():
        tensors: dict[str, Tensor] = {}
        for path, layer in lora.adapted_layers(transformer).items():
            # Without metadata the scale is read as 1, so it goes into the weights.
            up = layer.lora_B["default"].weight * layer.scaling["default"]
            tensors[f"transformer.{path}.lora_A.weight"] = layer.lora_A["default"].weight.detach()
            tensors[f"transformer.{path}.lora_B.weight"] = up.detach()
        (into := folder if name == "transformer" else folder / name).mkdir(exist_ok=True)
        write_tensors(tensors, into / LORA_FILE)
        _list_checksums(into)


def _list_checksums(folder: Path) -> None:
    store.write_manifest(folder / _CHECKSUMS, _CHECKSUMS_FORMAT, folder.glob("*.safetensors"))


def require_whole(folder: Path) -> None:
    """Verify the weights of a pipeline that Etude wrote."""
    for manifest in sorted(folder.rglob(_CHECKSUMS)):
        store.read_manifest(manifest, _CHECKSUMS_FORMAT)
