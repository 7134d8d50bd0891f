"""Refuses a backend that can't train a job's algorithm or model on its processes."""

from etude.core.errors import InputError, require
from etude.core.interfaces import Algorithm, EagerAlgorithm
from etude.run.tasks.base import Task


def require_fit(task: Task, algorithm: type[Algorithm], ranks: int) -> None:
    backend, name = task.recipe.backend, f"algorithm.name={task.recipe.algorithm.name}"
    if backend.name == "single" and ranks > 1:
        raise InputError(
            f"backend.name=single is for one process, and the actor has {ranks}. Set "
            "backend.name to ddp, fsdp or auto."
        )
    _require_layout(task, ranks)
    spread = ranks > 1 or backend.name in ("ddp", "fsdp", "megatron")
    if issubclass(algorithm, EagerAlgorithm) and spread:
        raise InputError(
            f"{name} takes its own optimiser steps, so its ranks would drift apart. Place one "
            "actor process with backend.name=single, or give it a loss() in place of update()."
        )
    split = backend.micro_batch_size or backend.micro_batch_tokens
    if algorithm.uses_batch_statistics and (spread or split or backend.activation_checkpointing):
        raise InputError(
            f"{name} normalises by the statistics of a whole minibatch, in one pass. Place one "
            "actor process with backend.name=single, and without micro-batches or activation "
            "checkpointing. Or use sac with algorithm.critic_layer_norm=true."
        )


def _require_layout(task: Task, ranks: int) -> None:
    backend = task.recipe.backend
    needed = backend.ranks_per_copy * backend.expert_parallel
    keys = "backend.tensor_parallel, pipeline_parallel and expert_parallel"
    if backend.name != "megatron":
        if needed > 1:
            raise InputError(f"{keys} are for backend.name=megatron. Set that, or them to 1.")
        return
    require("megatron", "megatron")
    if not task.is_language:
        raise InputError(
            "backend.name=megatron splits the layers of a language model, which this recipe "
            "does not train. Use fsdp."
        )
    if task.recipe.policy.lora:
        raise InputError(
            "Megatron's fused layers take no adapters. Set policy.lora=0, or backend.name=fsdp."
        )
    if backend.cpu_offload:
        raise InputError(
            "backend.name=megatron shares the optimiser out over the ranks, and can't keep it "
            "on the host. Set backend.cpu_offload=false, or backend.name=fsdp."
        )
    if ranks % needed:
        raise InputError(
            f"{keys} multiply to {needed}, and the actor has {ranks} process(es). Place a "
            f"multiple of that, such as cluster.component_placement.actor=0-{needed - 1}."
        )
