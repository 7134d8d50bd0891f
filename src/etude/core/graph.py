"""Traces a function, backward pass and all, into one compiled graph.

Small networks spend their time in dispatch rather than arithmetic, and one graph removes it.
This is the only file that uses torch's private compiler interfaces.
"""

import os
import random
import shutil
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from etude.core.errors import first_line
from etude.core.tree import fill, leaves, walk

_NOT_USERS = ("builtins", "abc", "torch.", "etude.")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_FRESH = object()


class NotCompilable(Exception):
    """The function must run eagerly. The message says why."""


def find_compiler() -> str | None:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


class _Caller(nn.Module):
    """Lets `functional_call` swap a module's tensors around any function."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class Graph:
    """`function(fixed, *moving)`, compiled for the shapes that it was first given.

    The module's parameters and buffers and every tensor in `fixed` are inputs, never constants,
    and the function may write to them. Python values do become constants, so `bind` watches the
    plain attributes of the module's parts and of `watched`.

    Args:
        function: Returns a dict of tensors.
        module: Holds every parameter and buffer that the function uses.
        fixed: Nested tensors that stay the same over many calls.
        moving: Examples of the contiguous tensors that each call brings.
        watched: Other objects whose attributes the function may read.

    Raises:
        NotCompilable: If there is no compiler, or the function does not trace.
    """

    seconds_compiling: ClassVar[float] = 0.0

    def __init__(
        self,
        function: Callable[..., dict[str, Any]],
        module: nn.Module,
        fixed: Any,
        moving: Sequence[Tensor],
        watched: Sequence[object] = (),
    ) -> None:
        if find_compiler() is None:
            raise NotCompilable("there is no C++ compiler; install g++ or clang")
        started = time.monotonic()
        self._caller = _Caller(module, function)
        # Where each tensor is kept rather than the tensor, as a buffer may be assigned anew.
        self._slots = [
            (name, getattr(self._caller.get_submodule(path), table), key)
            for table, named in (
                ("_parameters", self._caller.named_parameters()),
                ("_buffers", self._caller.named_buffers()),
            )
            for name, _ in named
            for path, _, key in [name.rpartition(".")]
        ]
        self._direct: Callable[[list[Tensor]], Sequence[Tensor]] | None = None
        self._constants = [
            (owner, name, _FRESH if _can_change(value) else value, _frozen_into_a_graph(value))
            for owner in (*module.modules(), *watched)
            for name, value in _own_attributes(owner).items()
        ]
        try:
            with _compiler_conditions():
                self._build(fixed, moving)
        except NotCompilable:
            raise
        except Exception as error:  # a real fault shows again, with its traceback, when run eagerly
            raise NotCompilable(f"it does not trace: {first_line(error)[:160]}") from error
        finally:
            Graph.seconds_compiling += time.monotonic() - started
        self._given: list[Any] = [_FRESH] * len(self._shapes)
        self._bound = self._given.copy()
        self.bind(fixed)

    def _inputs(self, fixed: Any) -> dict[Any, Any]:
        return {name: table[key] for name, table, key in self._slots} | dict(walk(fixed))

    def _build(self, fixed: Any, moving: Sequence[Tensor]) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        inputs = self._inputs(fixed)
        names = [name for name, value in inputs.items() if isinstance(value, Tensor)]

        def flat(*tensors: Tensor) -> list[Tensor]:
            given = inputs | dict(zip(names, tensors, strict=False))
            held = {
                name: given[name].detach().requires_grad_(inputs[name].requires_grad)
                for name in names
                if isinstance(name, str)
            }
            after = dict(held)
            tree = fill(fixed, (value for name, value in given.items() if isinstance(name, tuple)))
            result = torch.func.functional_call(self._caller, after, (tree, *tensors[len(names) :]))
            for name, tensor in after.items():
                if tensor is not held[name]:  # a buffer that was assigned rather than written to
                    given[name].copy_(tensor.detach())
            return [leaf.detach() for leaf in leaves(result)]

        examples = [
            torch.empty(x.shape, dtype=x.dtype, device=x.device)
            for x in (*(inputs[name] for name in names), *moving)
        ]
        generators = _generator_states()
        traced = make_fx(flat, _decompositions(), tracing_mode="fake")(*examples)
        if generators != _generator_states():
            raise NotCompilable("it draws from NumPy's or Python's generator; draw from torch's")
        self._require_same_constants()

        traced.graph.eliminate_dead_code()
        self._shapes: dict[Any, tuple[torch.Size, torch.dtype]] = {}
        used = []
        placeholders = traced.graph.find_nodes(op="placeholder")
        for name, node, example in zip(names, placeholders, examples, strict=False):
            if node.users:
                self._shapes[name] = example.shape, example.dtype
                used.append(example)
            else:  # so that it costs nothing, and its shape is free to change
                traced.graph.erase_node(node)
        traced.recompile()
        self._run = _compile(traced, [*used, *examples[len(names) :]])

    def _require_same_constants(self) -> None:
        for owner, name, first, snapshot in self._constants:
            held = vars(owner)
            now = held[name] if name in held else getattr(type(owner), name, None)
            if now is not first and _frozen_into_a_graph(now) != snapshot:
                raise NotCompilable(
                    f"{type(owner).__name__}.{name} changes during the run; keep it "
                    "as a tensor in the algorithm's `state` or in a buffer"
                )

    def bind(self, fixed: Any) -> None:
        """Point the graph at new fixed tensors, or raise `NotCompilable` if it no longer holds."""
        self._require_same_constants()
        inputs = self._inputs(fixed)
        for place, (name, expected) in enumerate(self._shapes.items()):
            tensor: Any = inputs.get(name)
            if tensor is self._given[place] and tensor.data_ptr() == self._bound[place].data_ptr():
                continue
            if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != expected:
                raise NotCompilable(f"the shape of {name} changes from batch to batch")
            if isinstance(name, str) and not tensor.is_contiguous():  # a copy would get the writes
                raise NotCompilable(f"{name.removeprefix('module.')} is not contiguous in memory")
            self._given[place], self._bound[place] = tensor, tensor.detach().contiguous()

    def __call__(self, *moving: Tensor) -> Sequence[Tensor]:
        """Return the leaves of the function's result, in order."""
        if self._direct is None:
            outputs, self._direct = _call_and_unwrap(self._run, [*self._bound, *moving])
            return outputs
        return self._direct([*self._bound, *moving])


def _can_change(value: Any) -> bool:
    """Say whether it takes more than its identity to know that a value is still the same."""
    if isinstance(value, BaseModel):
        return not value.model_config.get("frozen")
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return isinstance(value, dict | list | np.ndarray | np.random.Generator)


def _own_attributes(owner: object) -> dict[str, Any]:
    found = {name: vars(owner)[name] for name in vars(owner).keys() - _MODULE_INTERNALS}
    for base in type(owner).__mro__:
        if base.__module__.startswith(_NOT_USERS):
            break
        found = {name: value for name, value in vars(base).items() if name[0] != "_"} | found
    return found


def _frozen_into_a_graph(value: Any, depth: int = 3) -> Any:
    """Return a snapshot of the Python values in `value`."""
    if type(value) in (int, float, bool, str) or isinstance(value, np.generic | BaseModel):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if depth and isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        snapshots = ((key, _frozen_into_a_graph(item, depth - 1)) for key, item in items)
        return [(key, snapshot) for key, snapshot in snapshots if snapshot is not None]
    return None


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


@contextmanager
def _compiler_conditions() -> Iterator[None]:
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


def _decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten

    def is_thin(a: Tensor, b: Tensor) -> bool:
        # For a thin product, calling BLAS costs more than a loop that fuses with its neighbours.
        sizes = (*a.shape[-2:], b.shape[-1])
        return a.is_cpu and a.dtype == torch.float32 and min(sizes) <= 4 and max(sizes) <= 1024

    def mm(a: Tensor, b: Tensor) -> Any:
        return (a[:, :, None] * b[None]).sum(1) if is_thin(a, b) else NotImplemented

    def bmm(a: Tensor, b: Tensor) -> Any:
        return (a[..., None] * b[:, None]).sum(2) if is_thin(a, b) else NotImplemented

    def addmm(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
        product = NotImplemented if scales else mm(a, b)
        return product if product is NotImplemented else product + bias

    def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
        # The plain operator does not declare that it writes to the running statistics.
        if mean is None:
            return NotImplemented
        return aten._native_batch_norm_legit(x, weight, bias, mean, var, *rest)

    return {
        aten.mm.default: mm,
        aten.bmm.default: bmm,
        aten.addmm.default: addmm,
        aten.native_batch_norm.default: batch_norm,
    }


def _compile(traced: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    from torch import _inductor
    from torch._inductor.utils import fresh_cache

    options = {
        "cpp_wrapper": all(example.is_cpu for example in examples),
        "cpp.use_decompose_tanh": True,
        "compile_threads": 1,
        "size_asserts": False,  # `bind` checks shapes once, not on every call
    }
    compiled: Any
    with torch.no_grad():
        try:
            compiled = _inductor.compile(traced, examples, options)
        except Exception:
            # A process that was killed while compiling can leave half a library in the cache.
            with fresh_cache():
                compiled = _inductor.compile(traced, examples, options)
    return compiled


def _call_and_unwrap(compiled: Callable[..., Any], inputs: list[Tensor]) -> tuple[Any, Any]:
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
