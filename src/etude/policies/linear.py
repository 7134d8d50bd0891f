"""Float32 linear layers on the CPU through oneDNN.

torch sends them to MKL, which repacks the weights for every token of a decode. On many rows MKL is
the faster, except where `blas_is_slow`. The arithmetic is float32 either way.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from etude.core.devices import blas_is_slow
from etude.policies.lora import adapted_layers

_SMALLEST = 2**16  # below this many weights, the call costs more than it saves


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _product(grad, weight.T) if needs_x else None,
            _product(rows.T, x.reshape(-1, x.shape[-1]).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class FastLinear(nn.Linear):
    packed: Tensor | None = None

    def applies(self) -> bool:
        weight = self.weight
        plain = type(weight) is nn.Parameter and weight.dtype == torch.float32
        return plain and weight.is_cpu and not torch.is_autocast_enabled("cpu")

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            return _product(input, self.packed, self.bias)
        if not (blas_is_slow() and self.applies() and input.numel()):
            return super().forward(input)
        result: Tensor = _Product.apply(input, self.weight, self.bias)
        return result


def use_fast_linear(model: nn.Module) -> None:
    """Switch a model's large linear layers over. Their weights and names stay as they are."""
    # oneDNN keeps half a megabyte for each of the last 1,024 shapes, and every batch has new ones.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    if torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST:
                module.__class__ = FastLinear


@contextmanager
def packed_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """Keep a copy of the weights in the kernel's layout, while they don't change or learn.

    A layer's adapter is added into the copy, and so costs nothing meanwhile.
    """
    layers = [m for m in model.modules() if isinstance(m, FastLinear) and m.applies()]
    adapted = {outer.base_layer: outer for outer in adapted_layers(model).values()}
    try:
        for layer in layers:
            weight = layer.weight.detach()
            if outer := adapted.get(layer):
                weight = weight + outer.get_delta_weight("default").detach()
                outer.forward = layer.forward
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        yield
    finally:
        for layer in layers:
            layer.packed = None
        for outer in adapted.values():
            vars(outer).pop("forward", None)
