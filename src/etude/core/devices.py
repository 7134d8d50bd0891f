"""Where and in what precision the maths runs. No other module names a vendor."""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

import torch

from etude.core.errors import EtudeError, InputError, first_line, suggest

Precision = Literal["fp32", "bf16"]
_CPU = torch.device("cpu")
_BROKEN: dict[str, str] = {}  # a second import would find the plug-in half registered


def _load(plugin: str) -> bool:
    if plugin not in _BROKEN:
        try:
            return bool(importlib.import_module(plugin))
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == plugin):
                _BROKEN[plugin] = f"{plugin} is installed but failed to load: {first_line(error)}"
    return False


@dataclass(frozen=True)
class Accelerator:
    name: str
    vendor: str
    kind: str  # the device type, as torch spells it
    backend: str
    interface: str | None
    visible: tuple[str, ...] = ()
    resource: str | None = None
    plugins: tuple[str, ...] = ()
    hidden: str = ""  # the value of `visible` that shows no device
    ascending: bool = False  # the driver needs a rising list, or counts in that order anyway

    def count(self) -> int:
        return self._probe()[0]

    def problem(self) -> str | None:
        """Say why an installed plug-in or driver does not work."""
        return self._probe()[1]

    def _probe(self) -> tuple[int, str | None]:
        if self.plugins and not any(map(_load, self.plugins)):
            return 0, next((_BROKEN[name] for name in self.plugins if name in _BROKEN), None)
        if self.name in ("cuda", "rocm"):
            # torch_xmlir and torch_supa both make torch.cuda report their own devices.
            taken = any(row.count() for row in ACCELERATORS if row.plugins)
            if taken or bool(torch.version.hip) != (self.name == "rocm"):
                return 0, None
        try:
            module = getattr(torch, self.kind)
            return module.device_count() if module.is_available() else 0, None
        except Exception as error:
            return 0, f"torch.{self.kind} failed to count its devices: {first_line(error)}"

    def showing(self, indices: Sequence[int], environ: Mapping[str, str]) -> dict[str, str]:
        """Return variables that show a new process only `indices` of what `environ` shows."""
        ids = [str(index) for index in indices]
        name = next((name for name in self.visible if name in environ), None)
        if name and (environ[name] or self.name != "xpu"):  # an empty mask masks nothing
            listed = (entry.strip() for entry in environ[name].split(","))
            shown = list(takewhile(lambda entry: entry not in ("", "-1", self.hidden), listed))
            if not all(0 <= index < len(shown) for index in indices):
                raise InputError(f"{name}={environ[name]} shows too few devices for {indices}.")
            ids = [self._ordered(shown)[index] for index in indices]
        values = dict.fromkeys(self.visible, ",".join(self._ordered(ids)) or self.hidden)
        return values | {f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in self.visible}

    def _ordered(self, ids: list[str]) -> list[str]:
        return sorted(ids, key=lambda entry: entry.zfill(8)) if self.ascending else ids


ACCELERATORS = (
    Accelerator("cuda", "NVIDIA CUDA", "cuda", "nccl", "NCCL_SOCKET_IFNAME",
                ("CUDA_VISIBLE_DEVICES",), "GPU"),
    # HIP and Level Zero can read an empty list as every device.
    Accelerator("rocm", "AMD ROCm", "cuda", "nccl", "NCCL_SOCKET_IFNAME",
                ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "GPU", hidden="-1"),
    Accelerator("ascend", "Huawei Ascend", "npu", "hccl", "HCCL_SOCKET_IFNAME",
                ("ASCEND_RT_VISIBLE_DEVICES",), "NPU", ("torch_npu",), ascending=True),
    Accelerator("musa", "Moore Threads MUSA", "musa", "mccl", "MCCL_SOCKET_IFNAME",
                ("MUSA_VISIBLE_DEVICES",), None, ("torch_musa",)),
    # torch_xmlir answers to "nccl" with a backend of its own, built on BKCL.
    Accelerator("kunlunxin", "Kunlunxin", "cuda", "nccl", "BKCL_SOCKET_IFNAME",
                ("CUDA_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES"), None, ("torch_xmlir",)),
    Accelerator("biren", "Biren SUPA", "supa", "bccl", "BCCL_SOCKET_IFNAME",
                ("SUPA_VISIBLE_DEVICES",), None, ("torch_supa", "torch_br")),
    Accelerator("xpu", "Intel XPU", "xpu", "xccl", None,
                ("ZE_AFFINITY_MASK",), "GPU", hidden="999", ascending=True),
    Accelerator("mps", "Apple Metal", "mps", "gloo", "GLOO_SOCKET_IFNAME", (), "GPU"),
    Accelerator("cpu", "CPU", "cpu", "gloo", "GLOO_SOCKET_IFNAME"),
)  # fmt: skip


def detect() -> tuple[Accelerator, int]:
    """Return the first row that is present, and how many devices it has."""
    return next((row, count) for row in ACCELERATORS if (count := row.count()))


def by_name(name: str) -> Accelerator:
    rows = {row.name: row for row in ACCELERATORS}
    if name not in rows:
        raise InputError(f"'{name}' is not an accelerator. {suggest(name, rows)}")
    return rows[name]


def of_device(device: torch.device) -> Accelerator:
    return _find(str(device))


def _find(name: str) -> Accelerator:
    kind, _, index = name.partition(":")
    if not (rows := [row for row in ACCELERATORS if row.kind == kind]):
        kinds = ["auto", *(row.kind for row in ACCELERATORS)]
        hint = suggest("cuda" if kind.lower() == "gpu" else kind, kinds)  # not the nearest, xpu
        raise InputError(f"device={name} is not a kind of device. {hint}")
    for row in rows:
        if (index or "0").isdecimal() and int(index or 0) < row.count():
            return row
    found = ", ".join(f"{count} × {row.kind}" for row in ACCELERATORS if (count := row.count()))
    causes = "".join(f"{problem}. " for row in rows if (problem := row.problem()))
    if (plugins := rows[0].plugins) and not any(map(_load, plugins)):
        causes = f"It needs the package {' or '.join(plugins)}. {causes}"
    raise InputError(f"device={name} is not here; torch finds {found}. {causes}Use device=auto.")


def choose_device(name: str, *, small: bool = False) -> torch.device:
    """Resolve the `device` key. `auto` keeps a small network on the CPU, where it is faster."""
    if name == "auto":
        return _CPU if small else torch.device(detect()[0].kind)
    _find(name)  # torch can only parse a plug-in's device type once the plug-in is loaded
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

    def select(self) -> None:
        if self.device.type not in ("cpu", "mps") and self.device.index is not None:
            getattr(torch, self.device.type).set_device(self.device.index)

    def release(self) -> None:
        if self.device.type != "cpu":
            getattr(torch, self.device.type).empty_cache()

    def wait(self) -> None:
        if self.device.type == "mps":
            torch.mps.synchronize()
        elif self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize(self.device.index)


def blas_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast."""
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    libraries = torch.backends.mkl, torch.backends.mkldnn
    wasted = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)
    return wasted and all(library.is_available() for library in libraries)


def collectives(device: torch.device) -> str:
    """Return the backends of a process group: gloo for what the host holds, and the device's."""
    backend = of_device(device).backend
    return "gloo" if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}"


def explain_out_of_memory(error: BaseException) -> EtudeError | None:
    signs = ("can't allocate memory", "out of memory")
    worded = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    if not (worded or isinstance(error, MemoryError | torch.OutOfMemoryError)):
        return None
    return EtudeError(
        f"Out of memory ({first_line(error)[:160]}). Lower backend.micro_batch_size, or set "
        "backend.activation_checkpointing=true, backend.precision=bf16 or backend.cpu_offload="
        "true. In generation, lower rollout.batch_size."
    )
