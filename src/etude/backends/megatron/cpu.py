"""All that it takes to run Megatron-Core on a CPU: where it asks for CUDA, it gets the host."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Stream:
    """Also an event. The host does everything in order, so there is nothing to wait for."""

    def _itself(self, *_: Any) -> "_Stream":
        return self

    wait_stream = record_event = synchronize = _itself


class _OnHost(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.type and len(args) == 1 and not kwargs:  # the optimiser checks the name
            return func(*args).replace("torch.", "torch.cuda.")
        if kwargs and kwargs.get("device") == "cuda":
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs or {})


def _mixed(backward: Any) -> Any:
    """Megatron's linear layers bring back only CUDA's autocast for their backward pass."""

    def mixed(ctx: Any, grad: Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=grad.dtype == torch.bfloat16):
            return backward(ctx, grad)

    return staticmethod(mixed)


def _fetched(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    """Megatron makes an array of the experts' token counts only if it has to fetch them."""
    return value.numpy() if as_numpy and isinstance(value, Tensor) else value


@functools.cache
def _made_once(world: Any, ranks: tuple[int, ...], timeout: Any) -> Any:
    return world if len(ranks) == world.size() else dist.new_group(list(ranks), timeout)


def _group(ranks: list[int], timeout: Any = None, **_: Any) -> Any:
    """Megatron makes twenty groups of the same few ranks, and gloo keeps threads busy for each."""
    return _made_once(dist.group.WORLD, tuple(ranks), timeout)


_CUDA: dict[str, Any] = {
    "current_device": lambda: "cpu",
    "synchronize": lambda: None,
    "Stream": _Stream,
    "current_stream": _Stream,
    "stream": nullcontext,
}
_LINEAR = layers.LinearWithGradAccumulationAndAsyncCommunication, layers.LinearWithFrozenWeight


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Goes around every call into Megatron, and leaves torch as it was."""
    with ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # for its fused kernels
            stack.enter_context(patch.multiple(torch.cuda, **_CUDA))
            stack.enter_context(
                patch.object(token_dispatcher, "maybe_move_tensor_to_cpu", _fetched)
            )
            stack.enter_context(patch.object(parallel_state, "create_group", _group))
            for linear in _LINEAR:
                stack.enter_context(patch.object(linear, "backward", _mixed(linear.backward)))
            stack.enter_context(_OnHost())
        yield
