"""Where and in what precision the maths runs. No other module names a vendor."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch

from etude.core.errors import InputError, suggest

Precision = Literal["fp32", "bf16"]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Accelerator:
    kind: str
    """The device type, as torch spells it."""
    vendor: str

    def count(self) -> int:
        module = getattr(torch, self.kind, None)
        return module.device_count() if module is not None and module.is_available() else 0


ACCELERATORS = (
    Accelerator("cuda", "NVIDIA CUDA or AMD ROCm"),
    Accelerator("xpu", "Intel XPU"),
    Accelerator("mps", "Apple Metal"),
    Accelerator("cpu", "CPU"),
)


def choose_device(name: str, *, small: bool = False) -> torch.device:
    """Resolve the `device` key. `auto` keeps a small network on the CPU, where it is faster."""
    present = {row.kind: count for row in ACCELERATORS if (count := row.count())}
    if name == "auto":
        return torch.device("cpu" if small else next(iter(present)))
    kind, _, index = name.partition(":")
    if kind not in (row.kind for row in ACCELERATORS):
        hint = suggest(kind, ["auto", *(row.kind for row in ACCELERATORS)])
        raise InputError(f"device={name} is not a kind of device. {hint}")
    if not (index or "0").isdecimal() or int(index or 0) >= present.get(kind, 0):
        found = ", ".join(f"{count} × {kind}" for kind, count in present.items())
        raise InputError(f"device={name} is not here; torch finds {found}. Use device=auto.")
    return torch.device(name)


@dataclass(frozen=True)
class Runtime:
    """How acting and learning both run, so that they compute the same probabilities."""

    device: torch.device = _CPU
    precision: Precision = "fp32"
    compile: bool = False

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("can't allocate memory", "out of memory")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
