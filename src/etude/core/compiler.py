"""Traces a function of tensors and compiles it.

This is the only file that uses torch's private compiler interfaces.
"""

import os
import shutil
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from etude.core.devices import blas_is_slow

_SMALL = 2**16  # multiplications, up to which calling BLAS costs what it saves
_WIDE = 2**22  # those below which setting oneDNN up costs what it saves


def find_compiler() -> str | None:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def conditions() -> Iterator[None]:
    """Trace and compile inside this."""
    # Argument checks in torch.distributions branch on data, which no trace can follow.
    validating = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    # The compiler inherits the mask, so Ctrl-C does not turn into a failure to compile.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            import torch._inductor.compile_fx as _  # noqa: F401 - it draws random numbers

            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        torch.distributions.Distribution.set_default_validate_args(validating)


def trace(function: Callable[..., Any], examples: list[Tensor]) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    aten = torch.ops.aten
    replaced: dict[Any, Callable[..., Any]] = {
        aten.mm.default: _product,
        aten.bmm.default: _product,
        aten.addmm.default: _product_with_bias,
        aten.native_batch_norm.default: _batch_norm,
    }
    return make_fx(function, replaced, tracing_mode="fake")(*examples)


def _product(a: Tensor, b: Tensor) -> Any:
    if not (a.is_cpu and a.dtype == torch.float32):
        return NotImplemented
    rows, terms, columns = sizes = (*a.shape[-2:], b.shape[-1])
    if min(sizes) <= 4:
        return _thin_product(a, b) if max(sizes) <= 1024 else NotImplemented
    if rows <= 16 and rows * terms * columns <= _SMALL:  # as in acting
        return _dots(_stored(a), _stored(b.mT).mT)
    if rows * terms * columns >= _WIDE and blas_is_slow():
        return _wide_product(a, b)
    return NotImplemented


def _thin_product(a: Tensor, b: Tensor) -> Tensor:
    """Calling BLAS would cost more than a loop that fuses with its neighbours."""
    if a.shape[-1] <= 4:
        a, b = _stored(a), _stored(b)
    elif b.shape[-1] <= 4:
        b = _stored(b.mT).mT
    else:
        a = _stored(a)
    return _dots(a, b)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a[..., None] * b[..., None, :, :]).sum(-2)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 3:
        return torch.stack([_wide_product(*pair) for pair in zip(a, b, strict=True)])
    weight = b.mT if b.is_contiguous() else _stored(b.mT)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(_stored(a), weight, None, "none", [], "")
    return product


def _stored(x: Tensor) -> Tensor:
    """Have it laid out in rows, once, rather than computed again for each term of a product."""
    from torch._inductor.inductor_prims import force_stride_order

    kept: Tensor = force_stride_order(x, torch.empty(x.shape, device="meta").stride())
    return kept


def _product_with_bias(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _product(a, b)
    return product if product is NotImplemented else product + bias


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    """The plain operator does not declare that it writes to the running statistics."""
    if mean is None:
        return NotImplemented
    return torch.ops.aten._native_batch_norm_legit(x, weight, bias, mean, var, *rest)


def build(traced: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    from torch import _inductor
    from torch._inductor.lowering import fallback_handler, lowerings
    from torch._inductor.utils import fresh_cache

    options = {
        "cpp_wrapper": all(example.is_cpu for example in examples),
        "cpp.use_decompose_tanh": True,
        "memory_planning": True,  # one allocation for what lies between the kernels
        "compile_threads": 1,
        "size_asserts": False,  # a `Graph` checks shapes once, not on every call
    }
    # The compiler's own rule for oneDNN's product takes only weights that never change.
    as_they_are = [torch.ops.mkldnn._linear_pointwise.default] if blas_is_slow() else []
    rules = {operator: fallback_handler(operator, False) for operator in as_they_are}
    compiled: Any
    with torch.no_grad(), mock.patch.dict(lowerings, rules):
        try:
            compiled = _inductor.compile(traced, examples, options)
        except Exception:
            # A process that was killed while compiling can leave half a library in the cache.
            with fresh_cache():
                compiled = _inductor.compile(traced, examples, options)
    return compiled


def call_and_unwrap(compiled: Callable[..., Any], inputs: list[Tensor]) -> tuple[Any, Any]:
    """Call a graph once. Return its outputs, and the quickest way to call it with a list.

    torch's wrappers take as long as a small graph does. They are left out from now on if this
    call shows that they passed the very same tensors in and out.
    """
    from torch._inductor.output_code import CompiledFxGraph

    seen, wrapped = [], CompiledFxGraph.__call__

    def watching(graph: Any, given: list[Tensor]) -> Any:
        arguments = list(given)  # the call empties it
        seen.append((graph, arguments, wrapped(graph, given)))
        return seen[-1][2]

    with mock.patch.object(CompiledFxGraph, "__call__", watching):
        outputs = compiled(*inputs)
    if len(seen) == 1 and all(tensor.is_cpu for tensor in inputs):
        graph, arguments, results = seen[0]
        if list(map(id, [*arguments, *results])) == list(map(id, [*inputs, *outputs])):
            return outputs, graph.current_callable
    return outputs, lambda given: compiled(*given)
