"""Traces a function, backward pass and all, into one compiled graph.

Small networks spend their time in dispatch rather than arithmetic, and one graph removes it.
"""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import compress, count, repeat
from operator import getitem, is_not, ne
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from etude.core import compiler
from etude.core.constants import Constants
from etude.core.errors import first_line
from etude.core.store import slot
from etude.core.tree import fill, leaves, walk

_follow: Callable[[Any, Any], Any] = partial(reduce, getitem)  # `pick`, without Python


class NotCompilable(Exception):
    """The function must run eagerly. The message says why."""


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
        if compiler.find_compiler() is None:
            raise NotCompilable("there is no C++ compiler; install g++ or clang")
        started = time.monotonic()
        self._caller = _Caller(module, function)
        named = (*self._caller.named_parameters(), *self._caller.named_buffers())
        self._slots = {name: slot(self._caller, name) for name, _ in named}
        self._direct: Callable[[list[Tensor]], Sequence[Tensor]] | None = None
        self._constants = Constants([*module.modules(), *watched])
        try:
            with compiler.conditions():
                self._build(fixed, moving)
        except NotCompilable:
            raise
        except Exception as error:  # a real fault shows again, with its traceback, when run eagerly
            raise NotCompilable(f"it does not trace: {first_line(error)[:160]}") from error
        finally:
            Graph.seconds_compiling += time.monotonic() - started
        self._names = list(self._shapes)
        self._tables: dict[Any, Any] = {name: table for name, (table, _) in self._slots.items()}
        self._paths = [
            (name, self._slots[name][1]) if name in self._slots else (None, *name)
            for name in self._names
        ]
        self._given: list[Any] = [None] * len(self._names)
        self._bound, self._addresses = self._given.copy(), self._given.copy()
        self.bind(fixed)

    def _build(self, fixed: Any, moving: Sequence[Tensor]) -> None:
        inputs: dict[Any, Any] = {name: table[key] for name, (table, key) in self._slots.items()}
        inputs |= walk(fixed)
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
        traced = compiler.trace(flat, examples)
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
        self._run = compiler.build(traced, [*used, *examples[len(names) :]])

    def _require_same_constants(self) -> None:
        if name := self._constants.changed():
            raise NotCompilable(
                f"{name} changes during the run; keep it as a tensor in the algorithm's `state` "
                "or in a buffer"
            )

    def bind(self, fixed: Any) -> None:
        """Point the graph at new fixed tensors, or raise `NotCompilable` if it no longer holds."""
        self._require_same_constants()
        # Off-policy, this follows every step, so a tensor that has stayed costs no Python.
        root = {None: fixed, **self._tables}
        try:
            found = list(map(_follow, self._paths, repeat(root)))
            addresses = list(map(Tensor.data_ptr, found))
        except (LookupError, TypeError):
            raise NotCompilable("a tensor that it reads is missing from a later batch") from None
        moved = map(max, map(is_not, found, self._given), map(ne, addresses, self._addresses))
        for place in compress(count(), moved):
            name, tensor = self._names[place], found[place]
            if (tensor.shape, tensor.dtype) != self._shapes[name]:
                raise NotCompilable(f"the shape of {name} changes from batch to batch")
            if isinstance(name, str) and not tensor.is_contiguous():  # a copy would get the writes
                raise NotCompilable(f"{name.removeprefix('module.')} is not contiguous in memory")
            bound = self._bound[place] = tensor.detach().contiguous()
            self._given[place], self._addresses[place] = tensor, bound.data_ptr()

    def __call__(self, *moving: Tensor) -> Sequence[Tensor]:
        """Return the leaves of the function's result, in order."""
        if self._direct is None:
            outputs, self._direct = compiler.call_and_unwrap(self._run, [*self._bound, *moving])
            return outputs
        return self._direct([*self._bound, *moving])


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]
