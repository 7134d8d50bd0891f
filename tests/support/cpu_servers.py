"""Lets the wheels of vLLM and SGLang run beside a torch that was built for the CPU alone.

`make test-servers` links it into their environments as sitecustomize.py. It stands in for what
fails to import and for one hash. Models, caches, samplers and routes are the servers' own.
"""

import functools
import importlib.util
import os
import sys
import types

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling takes longer than the tests
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # one process fewer to start
# It describes operators that can't be loaded. Resizing images needs none of them.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")


class Kernels(types.ModuleType):
    """SGLang imports its compiled kernels, and on this path calls none."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name} is not installed")

        return absent


def unpinned(make):
    return functools.wraps(make)(lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs))


def noise(seeds, positions, columns):
    """Return 32 random bits for each column of each row, which its seed and position decide."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    rows = [np.random.default_rng(key).integers(2**32, size=len(columns)) for key in keys]
    return torch.from_numpy(np.stack(rows))


if importlib.util.find_spec("sglang") and not importlib.util.find_spec("sgl_kernel"):
    import numpy as np
    import torch

    sys.modules["sgl_kernel"] = Kernels("sgl_kernel")
    torch.library.define(
        "sgl_kernel::murmur_hash32_cpu", "(Tensor a, Tensor b, Tensor c) -> Tensor"
    )
    torch.library.impl("sgl_kernel::murmur_hash32_cpu", "cpu", noise)
    # Its Qwen-VL processor imports a model that names these.
    for name in ("sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate"):
        setattr(torch.ops.sgl_kernel, f"fused_{name}_cpu", None)
    torch.ops.sgl_kernel.fused_qkvzba_split_reshape_cat_contiguous_cpu = None
    # Its LoRA code pins memory, which takes an accelerator.
    torch.Tensor.pin_memory = lambda self: self
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
