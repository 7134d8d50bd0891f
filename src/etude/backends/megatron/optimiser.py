"""Megatron's distributed optimiser, with the checkpoints of Etude's own."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from etude.backends.megatron import cpu
from etude.backends.megatron.stage import Stage
from etude.core.interfaces import AlgorithmConfig
from etude.core.ranks import Ranks
from etude.core.store import copy_weights

_MOMENTS = {"mean": "exp_avg", "square": "exp_avg_sq"}


class DistributedAdam:
    """Each copy of a model keeps the moments of one slice of its weights, laid end to end.

    Args:
        parameters: Those of the `transformers` model, by their names in a checkpoint.
    """

    def __init__(
        self, stage: Stage, parameters: dict[str, Tensor], config: AlgorithmConfig
    ) -> None:
        self.stage, self.parameters, self.steps = stage, parameters, 0
        buffers = DistributedDataParallelConfig(use_distributed_optimizer=True)
        settings = OptimizerConfig(
            lr=config.lr,
            weight_decay=config.weight_decay,
            adam_beta1=config.adam_beta1,
            adam_beta2=config.adam_beta2,
            adam_eps=config.adam_eps,
            clip_grad=config.max_grad_norm or 0.0,
            use_distributed_optimizer=True,
        )
        with cpu.running_on(stage.device):
            self._model = DistributedDataParallel(stage.network.config, buffers, stage.network)
            with torch.no_grad():  # no overrides, or norms and biases would not decay
                self._chain = get_megatron_optimizer(settings, [self._model], {}, False)
        self._adams = [each for each in self._chain.chained_optimizers if each.optimizer]
        self._slices: dict[Tensor, tuple[slice, dict[str, Tensor]]] = {}
        for each in self._adams:
            for parameter, (group, index) in each.model_param_group_index_map.items():
                mine = each.optimizer.param_groups[group]["params"][index]
                state = each.optimizer.state[mine]
                state.update({moment: torch.zeros_like(mine) for moment in _MOMENTS.values()})
                span = each._get_model_param_range_map(parameter)["param"]
                self._slices[parameter] = slice(span.start, span.end), state
        self._count(0)

    def _count(self, steps: int) -> None:
        self.steps = steps
        for _, state in self._slices.values():  # where torch's Adam counts
            state["step"] = torch.tensor(float(steps))
        for group in self._groups():  # and where that of Transformer Engine or Apex does
            group["step"] = steps

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._adams for group in each.optimizer.param_groups]

    def zero_grad(self) -> None:
        self._model.zero_grad_buffer()

    def step(self, lr: float) -> Tensor:
        """Add up the ranks' gradients and apply them. Return the norm before clipping."""
        for group in self._groups():
            group["lr"] = lr
        with cpu.running_on(self.stage.device):
            finalize_model_grads([self._model])
            _, norm, _ = self._chain.step()
        self.steps += 1
        return torch.tensor(norm)

    def tensors(self) -> Iterator[Tensor]:
        """Yield what it keeps on the device beside the weights."""
        for buffer in self._model.buffers + self._model.expert_parallel_buffers:
            yield buffer.grad_data
        for _, state in self._slices.values():
            yield from (state[moment] for moment in _MOMENTS.values())

    @contextmanager
    def _editing(self, moment: str, parameter: Tensor) -> Iterator[Tensor]:
        """Yield a moment in its parameter's shape, with zeros where other ranks keep it."""
        values = parameter.new_zeros(parameter.shape)
        span, state = self._slices.get(parameter, (slice(0), {moment: values.view(-1)[:0]}))
        values.view(-1)[span] = state[moment]
        yield values
        state[moment].copy_(values.view(-1)[span])

    def _read(self, moment: str, parameter: Tensor) -> Tensor:
        dense = getattr(parameter, "allreduce", True)
        group = parallel_state.get_data_parallel_group()
        group = group if dense else parallel_state.get_expert_data_parallel_group()
        with self._editing(moment, parameter) as values:
            return Ranks.of(group).sum(values)

    def _names(self) -> dict[str, str]:
        """Return each parameter's name in its model, and in a checkpoint."""
        return {name.partition(".")[2]: name for name in self.parameters}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"steps": self.steps}
        names = self._names()
        for kind, moment in _MOMENTS.items():
            shares = self.stage.weights.shares(names, functools.partial(self._read, moment))
            state[kind] = {names[name]: share for name, share in shares}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count(state["steps"])
        for kind, moment in _MOMENTS.items():
            # These have no values, so this only checks that all fits.
            copy_weights(self.parameters, state[kind], "The checkpoint's optimiser")
            stored = {name: state[kind][key] for name, key in self._names().items()}
            self.stage.weights.load(stored, functools.partial(self._editing, moment))
