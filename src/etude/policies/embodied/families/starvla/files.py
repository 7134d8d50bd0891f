"""Reads a run folder of StarVLA, and builds its framework without the base model's weights."""

import contextlib
import importlib
import io
import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import yaml
from omegaconf import OmegaConf

from etude.core import hub
from etude.core.errors import InputError, first_line

SETTINGS = "starvla.yaml"  # in Etude's own folders, where config.yaml would look like a recipe
FRAMEWORKS = {name: name for name in ("QwenOFT", "QwenGR00T", "QwenPI", "QwenPI_v3")}
FRAMEWORKS["QwenFM"] = "QwenPI"
# By `model_type`: the name from which upstream tells the model, its module, and its class.
_BASES = {
    "qwen2_5_vl": ("Qwen2.5-VL", "QWen2_5", "Qwen2_5_VLForConditionalGeneration"),
    "qwen3_vl": ("Qwen3-VL", "QWen3", "Qwen3VLForConditionalGeneration"),
}
_INSTALL = (
    "In an environment of its own, install transformers==4.57.1 accelerate diffusers einops peft "
    "qwen-vl-utils timm, and put a clone of github.com/starVLA/starVLA on PYTHONPATH."
)


def settings(folder: Path) -> dict[str, Any] | None:
    """Return StarVLA's config, or None if the folder has none."""
    for file in (folder / SETTINGS, folder / "config.yaml"):
        with contextlib.suppress(OSError, yaml.YAMLError, KeyError, TypeError):
            found = yaml.safe_load(file.read_bytes())
            if isinstance(found["framework"]["action_model"], dict):
                return found
    return None


def weights_file(folder: Path) -> Path:
    """Return the final model, or else the checkpoint with the most steps."""
    for place in ("final_model", "checkpoints"):
        files = [f for f in (folder / place).glob("*") if f.suffix in (".pt", ".safetensors")]
        if files:
            return max(files, key=lambda f: (list(map(int, re.findall(r"\d+", f.stem))), f.name))
    raise InputError(
        f"{folder} has no .pt or .safetensors file in final_model/ or checkpoints/. Give the whole "
        "folder of a run of StarVLA."
    )


def upstream(module: str) -> Any:
    """Import a module of StarVLA, without its taking over logging or joining a process group."""
    try:
        with mock.patch("logging.config.dictConfig"), mock.patch.dict(os.environ, WORLD_SIZE="-1"):
            return importlib.import_module(f"starVLA.{module}")
    except ModuleNotFoundError as error:
        raise InputError(f"This needs '{error.name}', which is missing. {_INSTALL}") from None


def framework(stated: dict[str, Any], base: str) -> Any:
    """Return upstream's model, whose weights mean nothing yet. `base` gives only small files."""
    name = stated["framework"].get("name")
    if name not in FRAMEWORKS:
        raise InputError(
            f"Etude lacks StarVLA's framework {name}. Give a model of: {', '.join(FRAMEWORKS)}."
        )
    code = upstream(f"model.framework.VLM4A.{FRAMEWORKS[name]}")
    transformers = importlib.import_module("transformers")
    if not transformers.__version__.startswith("4.57."):  # others give other hidden states
        raise InputError(
            f"starvla does not run on transformers {transformers.__version__}. {_INSTALL}"
        )
    hub.no_telemetry()
    try:
        sizes = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
        processor = transformers.AutoProcessor.from_pretrained(base, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"The base model {base} can't be read ({first_line(error)}). Set policy.base_vlm to a "
            "folder or a hub name with its config and processor, such as Qwen/Qwen3-VL-4B-Instruct."
        ) from None
    if (kind := type(sizes).model_type) not in _BASES:
        raise InputError(f"The base model {base} is a '{kind}'. Give Qwen2.5-VL or Qwen3-VL.")
    called, module, architecture = _BASES[kind]
    with transformers.modeling_utils.no_init_weights():
        model = getattr(transformers, architecture)._from_config(sizes, attn_implementation="sdpa")
    model.float().tie_weights()
    given: dict[str, Any] = {
        loader: SimpleNamespace(from_pretrained=lambda *_, part=part, **__: part)
        for loader, part in ((architecture, model), ("AutoProcessor", processor))
    }
    config = OmegaConf.merge(stated, {"framework": {"qwenvl": {"base_vlm": called}}})
    upstream("model.framework.share_tools").apply_config_compat(config)
    interface = upstream(f"model.modules.vlm.{module}")
    with mock.patch.multiple(interface, **given), contextlib.redirect_stdout(io.StringIO()):
        return code.FRAMEWORK_REGISTRY[name](config)
