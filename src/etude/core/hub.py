"""What comes before and after asking the Hugging Face hub for something."""

import os
import re
from pathlib import Path

from etude.core.errors import InputError, first_line, require, suggest


def require_model_name(name: str, *, ownerless: bool = False) -> None:
    """Refuse a mistyped path before the hub hears of it.

    Args:
        ownerless: Whether a name such as `gpt2` will do.
    """
    beside, hint = Path(name).expanduser().parent, "Check the path."
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and (ownerless or "/" in name):
        if "/" not in name or not beside.is_dir() or _is_cached(name):
            return
        hint += f" For the hub's model of that name, first run `hf download {name}`."
    hint = f"{suggest(name, map(str, beside.glob('*/')))} {hint}".lstrip()
    raise InputError(f"There is no model folder {name}. {hint}")


def _is_cached(name: str) -> bool:
    try:
        from huggingface_hub.constants import HF_HUB_CACHE
    except ImportError:
        return False
    return Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}").is_dir()


def no_telemetry() -> None:
    """With it on, the hub's client sends a request even for what is cached."""
    if os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") == "1":
        # It read that variable when it was imported, which may have been before.
        vars(require("huggingface_hub.constants", "vla"))["HF_HUB_DISABLE_TELEMETRY"] = True


def no_such_model(name: str, error: Exception) -> InputError:
    return InputError(
        f"'{name}' is not a folder here, and the Hugging Face hub gave no such model "
        f"({first_line(error)}). Check the name, the connection and, for a gated model, "
        "`hf auth login`."
    )
