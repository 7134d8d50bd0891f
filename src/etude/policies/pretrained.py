"""Opens `transformers` models without running any code that comes with them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from etude.core import hub
from etude.core.errors import DamagedError, InputError, first_line, require
from etude.policies.vision import FAMILIES, Sight

T = TypeVar("T")


@dataclass(frozen=True)
class Files:
    """The files of one model, in a folder or on the hub. If `local`, nothing is downloaded."""

    name: str
    local: bool

    @property
    def options(self) -> dict[str, Any]:
        return {"local_files_only": self.local, "trust_remote_code": False}

    def config(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(self.name, **self.options)
        _disarm(config)
        return config

    def model(self, auto: Any, config: Any, kind: str, *, weights: bool, **arguments: Any) -> Any:
        """Return the float32 model of an auto class. `kind` is what errors call it."""
        # Named here, because a config may otherwise name a kernel to download and run.
        attention = "sdpa" if auto._model_mapping[type(config)]._supports_sdpa else "eager"
        form = {"dtype": torch.float32, "attn_implementation": attention, **arguments}
        if not weights:
            return auto.from_config(config, trust_remote_code=False, **form)
        form |= {"config": config, "weights_only": True, "output_loading_info": True}
        # An auto class looks for adapters under options of their own, and would ask the hub.
        form["adapter_kwargs"] = {"local_files_only": self.local}
        model, report = auto.from_pretrained(self.name, **form, **self.options)
        if missing := sorted(report["missing_keys"]):
            raise DamagedError(
                f"The model {self.name} lacks {len(missing)} of its weights, such as {missing[0]}. "
                f"Give a complete {kind}."
            )
        return model

    def sight(self, config: Any, tokenizer: Any, max_pixels: int | None) -> Sight:
        """Also give the tokenizer the chat template that knows images, if that is kept apart."""
        stated = transformers.ProcessorMixin.get_processor_dict(self.name, **self.options)[0]
        tokenizer.chat_template = stated.get("chat_template") or tokenizer.chat_template
        # Pillow's resizing, so that a run sees the same pixels with and without torchvision.
        require("PIL", "llm")
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(self.name, **self.options)
        if max_pixels:
            least = min(processor.size["shortest_edge"], max_pixels)
            processor.size = type(processor.size)(shortest_edge=least, longest_edge=max_pixels)
        return Sight(processor, config)

    def tokenizer(self) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self.options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise DamagedError(
                f"The model {self.name} has no tokenizer. Save one into the same folder."
            )
        return tokenizer


def _disarm(config: Any) -> None:
    """A model builds its parts from their own configs, which may name code and kernels too."""
    vars(config).pop("auto_map", None)
    config._experts_implementation_internal = None
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _disarm(part)


def locate(name: str, read: Callable[[Files], T]) -> T:
    """Return what `read` makes of a folder or a hub name, and put its failures into words."""
    hub.no_telemetry()
    transformers.logging.disable_progress_bar()
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise InputError(f"{name} has no config.json. Give a folder from save_pretrained().")
        try:
            return _attempt(read, Files(str(path), local=True))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each file's parser has exceptions of its own
            raise DamagedError(
                f"The model in {name} can't be opened ({first_line(error)}). If a file is damaged, "
                "copy or download it again."
            ) from None
    hub.require_model_name(name, ownerless=True)
    with contextlib.suppress(Exception):
        return _attempt(read, Files(name, local=True))  # a cached model needs no network
    try:
        return _attempt(read, Files(name, local=False))
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise hub.no_such_model(name, error) from None


def _attempt(read: Callable[[Files], T], files: Files) -> T:
    try:
        return read(files)
    except ImportError as error:
        raise InputError(
            f"The model {files.name} needs a package that is missing ({first_line(error)}). "
            "Install it, or choose another model."
        ) from None


def load_pretrained(
    name: str, *, weights: bool = True, max_pixels: int | None = None
) -> tuple[Any, Any, Sight | None]:
    """Return the float32 language model of a folder or a hub name, its tokenizer and its sight.

    Without `weights`, the model is built from its config alone.
    """

    def read(files: Files) -> tuple[Any, Any, Sight | None]:
        config, kind = files.config(), "causal language model"
        if config.model_type in FAMILIES:
            auto, tokenizer = transformers.AutoModelForImageTextToText, files.tokenizer()
            model = files.model(auto, config, "vision-language model", weights=weights)
            return model, tokenizer, files.sight(config, tokenizer, max_pixels)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(
                f"{files.name} is a '{config.model_type}' model. Give a {kind}, or one of the "
                "vision-language models Qwen2.5-VL and Qwen3-VL."
            )
        model = files.model(transformers.AutoModelForCausalLM, config, kind, weights=weights)
        return model, files.tokenizer(), None

    return locate(name, read)
