"""Opens `transformers` models without running any code that comes with them."""

import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from etude.core.errors import DamagedError, InputError, first_line, suggest


def load_pretrained(name: str, *, weights: bool = True) -> tuple[Any, Any]:
    """Return the float32 model and the tokenizer of a folder or a hub name.

    Without `weights`, the model is built from its config alone.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers.logging.disable_progress_bar()
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise InputError(f"{name} has no config.json. Give a folder from save_pretrained().")
        try:
            return _open(str(path), weights, local=True)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each file's parser has exceptions of its own
            raise DamagedError(
                f"The model in {name} can't be opened ({first_line(error)}). If a file is damaged, "
                "copy or download it again."
            ) from None
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or ("/" in name and path.parent.is_dir()):
        beside = path.parent.iterdir() if path.parent.is_dir() else ()
        hint = suggest(name, [str(other) for other in beside if other.is_dir()])
        raise InputError(f"There is no model folder {name}. {hint or 'Check the path.'}")
    for local in (True, False):  # a cached model needs no network
        try:
            return _open(name, weights, local=local)
        except (InputError, MemoryError):
            if not local:
                raise
        except Exception as error:
            reason = first_line(error)
    raise InputError(
        f"'{name}' is not a folder here, and the Hugging Face hub gave no such model ({reason}). "
        "Check the name, the connection and, for a gated model, `hf auth login`."
    )


def _open(name: str, weights: bool, *, local: bool) -> tuple[Any, Any]:
    options = {"local_files_only": local, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name} is a '{config.model_type}' model. Give a causal language model.")
    # Named here, because a config may otherwise name a kernel to download and run.
    has_sdpa = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_sdpa
    form = {"dtype": torch.float32, "attn_implementation": "sdpa" if has_sdpa else "eager"}
    models, missing = transformers.AutoModelForCausalLM, []
    if weights:
        model, report = models.from_pretrained(
            name, weights_only=True, output_loading_info=True, **form, **options
        )
        missing = sorted(report["missing_keys"])
    else:
        model = models.from_config(config, trust_remote_code=False, **form)
    if missing:
        raise DamagedError(
            f"The model {name} lacks {len(missing)} of its weights, such as {missing[0]}. Give a "
            "complete causal language model."
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DamagedError(f"The model {name} has no tokenizer. Save one into the same folder.")
    return model, tokenizer
