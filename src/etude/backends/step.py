"""One optimiser step of one update, run eagerly or as a single compiled graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from etude.backends.adam import Adam
from etude.core.batch import Batch, select
from etude.core.console import say
from etude.core.errors import InputError
from etude.core.graph import Graph, NotCompilable
from etude.core.interfaces import Outputs, Update

if TYPE_CHECKING:
    from etude.backends.single import SingleBackend

_AS_IT_IS = nullcontext()


def weighted_sum(name: str, values: Tensor, weight: Tensor) -> Tensor:
    """Sum a loss term that is given for each token, for each sample, or as a mean."""
    if values.shape != weight.shape[: values.ndim]:
        raise InputError(
            f"The loss returned '{name}' with shape {list(values.shape)}. Return one value for "
            f"each sample, {list(weight.shape)}; look for [B, 1] broadcast against [B]."
        )
    weight = weight.reshape(*values.shape, -1).sum(-1)
    return (torch.where(weight != 0, values, 0.0) * weight).sum()


class Step:
    """Runs an `Update` on the minibatches of one batch after another."""

    def __init__(self, name: str, update: Update, backend: "SingleBackend") -> None:
        self.name, self.update, self.ctx = name, update, backend
        self.algorithm, self.models = backend.algorithm, backend.modules
        self.runtime, self.micro_batch_size = backend.runtime, backend.config.micro_batch_size
        if not self._parameters():
            raise InputError(f"The update '{name}' has no parameter to train. Check policy.freeze.")
        self.optimiser = self._build_optimiser()
        self.fell_back = False
        self._graphs: dict[int, Graph] = {}  # by minibatch size, as the last may be smaller
        self._bound: set[int] = set()
        self._names: list[str] = []
        self._results: list[Any] = []

    def _build_optimiser(self) -> Adam:
        offload = self.ctx.config.cpu_offload
        config, scales = self.algorithm.config, self.update.part_scales
        return Adam(self._parameters(), config, self.ctx.ranks, offload, scales)

    def _parameters(self) -> dict[str, Tensor]:
        trained = nn.ModuleDict({name: self.models[name] for name in self.update.trains})
        return {name: p for name, p in trained.named_parameters() if p.requires_grad}

    def __call__(self, batch: Batch, rows: Tensor, lr: float) -> bool:
        """Take the step. Return false if its gradient is known not to be finite."""
        sound = True
        lr = self.update.rate(lr, self.optimiser.steps)
        with self._mode():
            if self.runtime.compile and not self.fell_back and (graph := self._graph(batch, rows)):
                self._results.append(graph(rows, self.optimiser.next_rates(lr))[0])
            else:
                terms = self.backward(select(batch, rows))
                norm = self.optimiser.step(lr)
                self._results.append(self._stack(terms | {"grad_norm": norm}))
                sound = bool(norm.isfinite())
        return sound

    @contextmanager
    def _training(self) -> Iterator[None]:
        self.models.train()
        yield
        self.models.eval()

    def _mode(self) -> Any:
        return self._training() if self.update.train_mode else _AS_IT_IS

    def finish_batch(self) -> dict[str, np.ndarray]:
        """Return each metric's value at each of the batch's steps."""
        results, self._results = self._results, []
        self._bound.clear()
        if not results:
            return {}
        if len(results) == 1:
            return dict(zip(self._names, results[0].numpy(force=True)[:, None], strict=False))
        if len(results[0]) == len(results[-1]):
            table = torch.stack(results)
        else:  # a metric appeared part of the way through
            table = nn.utils.rnn.pad_sequence(results, True, torch.nan)
        return dict(zip(self._names, table.cpu().numpy().T, strict=False))

    def backward(self, minibatch: Batch) -> Outputs:
        """Accumulate a minibatch's gradient in `grad`, and return its weighted terms."""
        parts = list(map(self._accumulate, self.ctx.micro_batches(self._normalised(minibatch))))
        if not parts:  # all were skipped; momentum still moves the weights, as it would have
            for parameter in self.optimiser.parameters.values():
                parameter.grad = torch.zeros_like(parameter)
            return {"loss": torch.zeros((), device=self.runtime.device)}
        return combine(parts)

    def _normalised(self, minibatch: Batch) -> Batch:
        """Return the rows to compute. Normalising first gives every split the same gradient."""
        weight = minibatch["weight"]
        total = self.ctx.sum(weight.flatten()).clamp(min=1e-12)
        minibatch = self.algorithm.prepare_step(minibatch | {"weight": weight / total}, self.ctx)
        if "skip" in minibatch:
            minibatch = select(minibatch, (~minibatch["skip"]).nonzero()[:, 0])
        return minibatch

    def _terms(self, part: Batch) -> Outputs:
        return self._weighted(self._outputs(part), part)

    def _outputs(self, part: Batch) -> Outputs:
        with self.runtime.autocast():
            return self.update.forward(self.ctx.models, part)

    def _weighted(self, outputs: Outputs, part: Batch) -> Outputs:
        result = self.update.loss(outputs, part)
        terms = result if isinstance(result, dict) else {"loss": result}
        if not isinstance(terms.get("loss"), Tensor):
            raise InputError("loss() must return a tensor, or a dict with one under 'loss'.")
        if not terms["loss"].requires_grad:
            raise InputError("The loss does not depend on any parameter. Look for a detach().")
        return {"": part["weight"].sum()} | {
            name: weighted_sum(name, torch.as_tensor(value), part["weight"])
            for name, value in terms.items()
        }

    def _accumulate(self, part: Batch) -> Outputs:
        terms = self._terms(part)
        terms["loss"].backward(inputs=list(self.optimiser.parameters.values()))
        return {name: value.detach() for name, value in terms.items()}

    def _stack(self, terms: Outputs) -> Tensor:
        self._names = list(dict.fromkeys([*self._names, *terms]))
        missing = torch.full_like(terms["loss"], torch.nan)
        return torch.stack([terms.get(name, missing).detach().float() for name in self._names])

    def _graph(self, batch: Batch, rows: Tensor) -> Graph | None:
        size = rows.shape[0]
        if size not in self._bound:
            fixed = {
                "batch": without_python_values(batch | {"meta": None}),
                "moments": self.optimiser.moments,
                "state": self.algorithm.state,
            }
            try:
                if size in self._graphs:
                    self._graphs[size].bind(fixed)
                else:
                    moving = [rows, torch.empty(3, device=rows.device)]
                    self._graphs[size] = Graph(
                        self._traced, self.models, fixed, moving, [self.algorithm]
                    )
            except NotCompilable as reason:
                say(f"The update '{self.name}' runs uncompiled, because {reason}.")
                self.fell_back = True
                return None
            self._bound.add(size)
        return self._graphs[size]

    @contextmanager
    def _traced_state(self, inputs: dict[str, Tensor]) -> Iterator[None]:
        """Let the algorithm see a graph's inputs as its state, and write back what it assigns."""
        real_state, self.algorithm.state = self.algorithm.state, dict(inputs)
        try:
            yield
            for name, tensor in self.algorithm.state.items():
                if tensor is not inputs[name]:
                    inputs[name].copy_(tensor.detach())
        finally:
            self.algorithm.state = real_state

    def _traced(self, fixed: dict[str, Any], rows: Tensor, rates: Tensor) -> Outputs:
        with self._traced_state(fixed["state"]):
            minibatch = self._normalised(select(fixed["batch"], rows))
            parts = list(map(self._terms, self.ctx.micro_batches(minibatch)))
        terms, parameters = combine(parts), self._parameters()
        gradients = torch.autograd.grad(terms["loss"], list(parameters.values()), allow_unused=True)
        norm = self.optimiser.traced_step(parameters, gradients, fixed["moments"], rates)
        return {"metrics": self._stack(terms | {"grad_norm": norm})}


def without_python_values(value: Any) -> Any:
    """In a graph they would keep their first value for ever; missing, they stop the trace."""
    if not isinstance(value, dict):
        return value
    kept = {k: v for k, v in value.items() if isinstance(v, Tensor | dict | tuple)}
    return type(value)({key: without_python_values(item) for key, item in kept.items()})


def combine(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up micro-batches. Metrics are means over the rows computed, whose weight is under ""."""
    totals = {n: sum((p.get(n, 0) for p in parts[1:]), parts[0][n]) for n in parts[0]}
    computed = totals.pop("")
    computed = computed.clamp(min=1e-12) if isinstance(computed, Tensor) else max(computed, 1e-12)
    return {name: total if name == "loss" else total / computed for name, total in totals.items()}
