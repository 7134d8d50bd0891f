"""Checks of the policy and the loss, on a real batch and without a step."""

import resource
import sys
from collections.abc import Iterable

import torch
from torch import Tensor

from etude.backends.single import SingleBackend
from etude.core.batch import Batch, to_device
from etude.core.tree import leaves
from etude.run.checks.finding import Finding, verdict


def check_ratio(backend: SingleBackend, batch: Batch, served: bool = False) -> Finding:
    """`served` says that a server sampled, which computes in bfloat16 on an accelerator."""
    batch = to_device(batch, backend.runtime.device)
    if backend.algorithm.carries_state:
        batch["obs"] = {"seen": batch["obs"], "state": batch["state"]}
    shift = backend.score("policy", batch)["logprob"] - batch["logprob"]
    shift = shift[batch["weight"] > 0].flatten()
    worst = float(shift[shift.abs().nan_to_num(torch.inf).argmax()].exp())
    rounds = served and backend.runtime.device.type != "cpu"
    tolerance = 0.002 if backend.runtime.precision == "fp32" and not rounds else 0.5
    return verdict(
        "ratio",
        None
        if abs(worst - 1) <= tolerance
        else f"The probability ratio reaches {worst:.4g} before any update, and must be 1. "
        "act() and evaluate() score an action differently: look for clipping, dropout or noise in "
        "one of them.",
        f"The probability ratio starts at 1, within {abs(worst - 1):.1g}.",
    )


def check_gradients(backend: SingleBackend, minibatch: Batch) -> tuple[Finding, int]:
    """Run each update's backward pass. Also return the most bytes of activations that one kept."""
    parameters = {
        f"{model}.{name}".removeprefix("policy."): parameter
        for model, module in backend.models.items()
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }
    with torch.no_grad():  # a layer that starts at zero hides the gradient of those before it
        for parameter in parameters.values():
            if not parameter.any():
                parameter.normal_(std=1e-3)
    weights = {
        p.untyped_storage().data_ptr() for m in backend.models.values() for p in m.parameters()
    }
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    activations = 0
    for step in backend.steps.values():
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            step.backward(minibatch)
        activations = max(activations, sum(kept.values()))
    grads = {name: parameter.grad for name, parameter in parameters.items()}
    problem = None
    if broken := [
        name for name, grad in grads.items() if grad is not None and not grad.isfinite().all()
    ]:
        problem = f"Not finite in {_listed(broken)}. Look for a log, root or division of 0."
    elif idle := [name for name, grad in grads.items() if grad is None or not grad.any()]:
        problem = (
            f"No gradient reaches {_listed(idle)}. Look for a detach() or a layer that is never "
            "called; name what is meant to stay in policy.freeze."
        )
    return verdict(
        "gradients", problem, f"All {len(grads)} parameter tensors get one."
    ), activations


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def size_of(tensors: Iterable[object]) -> int:
    return sum(x.numel() * x.element_size() for x in tensors if isinstance(x, Tensor))


def process_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def estimate_memory(
    backend: SingleBackend,
    batch: Batch,
    *,
    loaded: int,
    batches: float,
    activations: float,
    generation: int,
) -> Finding:
    """Add up what is held at the worst moment, in learning or in generation.

    Args:
        loaded: Bytes that the process held once it had loaded its libraries and models.
        batches: How many times larger than `batch` a real one is.
    """
    parameters = [p for module in backend.models.values() for p in module.parameters()]
    weights, trained = size_of(parameters), size_of(p for p in parameters if p.requires_grad)
    parts = {
        "libraries": max(0, loaded - weights),
        "weights": weights,
        "optimiser": 2 * trained,
        "batch": 2 * batches * size_of(leaves(batch)),
    }
    if generation > trained + activations:
        parts["generation"] = generation
    else:
        parts |= {"gradients": trained, "activations": activations}
    detail = ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in parts.items())
    return Finding("memory", "note", f"Peak of about {sum(parts.values()) / 1e9:.2f} GB: {detail}.")
