"""AdamW with gradient clipping, in an eager and a traceable form over the same state."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from etude.core.interfaces import AlgorithmConfig
from etude.core.ranks import Ranks
from etude.core.shards import is_sharded, local
from etude.core.store import copy_weights


def _flushed(moment: Tensor) -> Tensor:
    """A dead unit's moments decay to subnormal numbers and stay, which slows a CPU severalfold."""
    return moment.masked_fill(moment.abs() < 1e-30, 0.0)


class Adam:
    """Keeps the moments of named parameters. A parameter without a gradient is left alone.

    Args:
        ranks: Those over which sharded parameters are spread.
        offload: Keep the moments in host memory, and bring in one parameter's at a time.
        part_scales: Factors of the rate, by how parameters' names begin.
    """

    def __init__(
        self,
        parameters: dict[str, Tensor],
        config: AlgorithmConfig,
        ranks: Ranks | None = None,
        offload: bool = False,
        part_scales: Sequence[tuple[str, float]] = (),
    ) -> None:
        self._factors = {
            name: next((factor for part, factor in part_scales if name.startswith(part)), 1.0)
            for name in parameters
        }
        self.parameters, self.config = parameters, config
        self.ranks, self.offload = ranks or Ranks(), offload
        self._sharded = any(map(is_sharded, parameters.values()))
        self.device = next(iter(parameters.values())).device
        self.steps = 0
        self._numbers = np.zeros(3, np.float32)
        self._rates = torch.from_numpy(self._numbers)
        self._moments: dict[str, dict[str, Tensor]] = {}

    @property
    def moments(self) -> dict[str, dict[str, Tensor]]:
        if not self._moments:  # made late, so that `etude check` does not pay for them
            device = "cpu" if self.offload else None
            for kind in ("mean", "square"):
                self._moments[kind] = {
                    name: torch.zeros_like(p, device=None if is_sharded(p) else device)
                    for name, p in self.parameters.items()
                }
        return self._moments

    def step(self, lr: float) -> Tensor:
        """Apply and drop each parameter's `grad`. Return the norm before clipping."""
        grads = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        norm = self._norm(list(grads.values()))
        # The fused kernel divides by the scale as it reads, which saves a pass over the gradient.
        scale = (1 / self._shrink(norm)).float()
        kinds = (self.parameters, grads, self.moments["mean"], self.moments["square"])
        by_rate: dict[float, list[list[Tensor]]] = {}
        for name in grads:
            if (row := [local(kind[name]) for kind in kinds])[0].numel():
                by_rate.setdefault(lr * self._factors[name], []).append(row)
        with torch.no_grad():
            for rate, rows in by_rate.items():
                if self.offload:
                    for parameter, grad, *moments in rows:
                        near = [moment.to(parameter.device, copy=True) for moment in moments]
                        self._apply([[parameter, grad, *near]], rate, scale)
                        torch._foreach_copy_(moments, near)
                else:
                    self._apply(rows, rate, scale)
        self.steps += 1
        for parameter in self.parameters.values():
            parameter.grad = None
        return norm

    def _norm(self, grads: list[Tensor]) -> Tensor:
        def length(tensors: list[Tensor]) -> Tensor:
            return torch.nn.utils.get_total_norm(tensors, foreach=True).to(self.device)

        if not self._sharded:
            return length(grads)
        spread = self.ranks.sum(length([local(g) for g in grads if is_sharded(g)]).square())
        return (spread + length([g for g in grads if not is_sharded(g)]).square()).sqrt()

    def _apply(self, rows: list[list[Tensor]], lr: float, scale: Tensor) -> None:
        parameters, grads, means, squares = map(list, zip(*rows, strict=True))
        config, device = self.config, parameters[0].device
        adamw(
            parameters,
            grads,
            means,
            squares,
            [],
            list(torch.full((len(rows),), float(self.steps), device=device)),
            fused=True,
            grad_scale=scale.to(device),
            amsgrad=False,
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            lr=lr,
            weight_decay=config.weight_decay,
            eps=config.adam_eps,
            maximize=False,
        )

    def move(self, device: torch.device) -> None:
        for moments in () if self.offload else self._moments.values():
            for name, moment in moments.items():
                moments[name] = moment.to(device)

    def next_rates(self, lr: float) -> Tensor:
        """Count a step, and return the numbers of it that `traced_step` takes until the next."""
        self.steps += 1
        self._numbers[:] = (
            lr / (1 - self.config.adam_beta1**self.steps),
            1 / math.sqrt(1 - self.config.adam_beta2**self.steps),
            1 - lr * self.config.weight_decay,
        )
        return self._rates if self.device.type == "cpu" else self._rates.to(self.device)

    def traced_step(
        self,
        parameters: dict[str, Tensor],
        gradients: Sequence[Tensor | None],
        moments: dict[str, dict[str, Tensor]],
        rates: Tensor,
    ) -> Tensor:
        """Do what `step` does, in plain tensor maths on the tensors given."""
        beta1, beta2 = self.config.adam_beta1, self.config.adam_beta2
        step_size, correction, decay = rates.unbind()
        grads = {n: g for n, g in zip(parameters, gradients, strict=True) if g is not None}
        with torch.no_grad():
            norm = sum((g.square().sum() for g in grads.values()), rates.new_zeros(())).sqrt()
            shrink = self._shrink(norm)
            for name, grad in grads.items():
                mean, square, grad = moments["mean"][name], moments["square"][name], grad * shrink
                mean.copy_(_flushed(beta1 * mean + (1 - beta1) * grad))
                square.copy_(_flushed(beta2 * square + (1 - beta2) * grad * grad))
                change = step_size * mean / (square.sqrt() * correction + self.config.adam_eps)
                stepped = parameters[name] * decay - change
                if (factor := self._factors[name]) != 1:
                    stepped = parameters[name].lerp(stepped, factor)
                parameters[name].copy_(stepped)
        return norm

    def _shrink(self, norm: Tensor) -> Tensor:
        if self.config.max_grad_norm is None:
            return torch.ones_like(norm)
        return (self.config.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, **self.moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for kind, tensors in self.moments.items():
            copy_weights(tensors, state[kind], "The checkpoint's optimiser")
