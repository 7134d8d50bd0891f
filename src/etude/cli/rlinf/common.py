"""Rules for what every kind of run has: the runner, the cluster, the optimiser and FSDP."""

from typing import Any

from etude.cli.rlinf.rules import (
    SHARED,
    SYSTEM,
    Keys,
    Part,
    Rule,
    Verdict,
    carried,
    lost,
    only,
    to,
)
from etude.run.placement_grammar import COMPONENTS

PLACEMENT = "cluster.component_placement"


def path_to(key: str, path: str, note: str = "") -> Verdict:
    """RLinf's examples hold stand-ins such as /path/to/model."""
    if not path or "path/to/" in path:
        return carried({key: None}, f"set {key}. {note}".strip(". "))
    return carried({key: path}, note)


def iterations(keys: Keys, per_epoch: int = 1) -> int:
    budget = int(keys["runner.max_epochs"]) * per_epoch
    return budget if (most := keys.get("runner.max_steps", -1)) < 0 else min(budget, most)


def _placement(_: Any, keys: Keys) -> Verdict:
    placed: dict[str, Any] = {}
    others = []
    for key in (key for key in keys if key.startswith(f"{PLACEMENT}.")):
        names, _, detail = key.removeprefix(f"{PLACEMENT}.").partition(".")
        asked = [name.strip() for name in names.split(",")]
        others += [name for name in asked if name not in COMPONENTS]
        if kept := ",".join(name for name in asked if name in COMPONENTS):
            placed[kept] = placed.get(kept, {}) | {detail: keys[key]} if detail else keys[key]
    note = f"Etude places no {' or '.join(dict.fromkeys(others))}" if others else ""
    return carried({PLACEMENT: placed}, note)


def _node_groups(groups: list[Any], _: Keys) -> Verdict:
    plain = [{key: value for key, value in g.items() if key != "hardware"} for g in groups]
    if plain != groups:
        return lost("a robot is described by env.robot", {"cluster.node_groups": plain})
    return carried({"cluster.node_groups": groups})


def _precision(precision: Any, keys: Keys) -> Verdict:
    """FSDP's casts come first. Without any, the model is left as it loads, which is in bf16."""
    if keys.get("actor.fsdp_config.amp_autocast.enabled"):
        precision = keys["actor.fsdp_config.amp_autocast.precision"]
    else:
        precision = keys.get("actor.fsdp_config.mixed_precision.param_dtype") or precision
    if "32" in str(precision):
        return carried({"backend.precision": "fp32"})
    half = str(precision) in ("fp16", "16", "16-mixed")
    return carried({"backend.precision": "bf16"}, "bf16 takes the place of fp16" * half)


def _every(key: str) -> Rule:
    return lambda count, _: carried({key: count}) if count > 0 else SYSTEM


def _backend(name: str, keys: Keys) -> Verdict:
    if name not in ("fsdp", "megatron"):
        return lost("backend.name has nothing like it")
    whole = name == "fsdp" and keys.get("actor.fsdp_config.sharding_strategy") == "no_shard"
    return carried({"backend.name": "ddp" if whole else name})


COMMON = Part(
    {
        "runner.task_type runner.max_steps": SHARED,
        "runner.only_eval": only(False, why="use `etude eval`"),
        "runner.{resume_dir,ckpt_path}": only(None, "", why="Etude reads no checkpoint of RLinf's"),
        "runner.save_interval": _every("train.checkpoint_every"),
        "runner.val_check_interval": _every("eval.every"),
        "runner.logger.project_name": to("log.project"),
        "runner.logger.logger_backends": lambda names, _: carried({"log.to": names or []}),
        "runner.{logger.*,experiment_name,output_dir,per_worker_log*} *.group_name": SYSTEM,
        "cluster.num_nodes": to("cluster.num_nodes"),
        "cluster.node_groups": _node_groups,
        f"{PLACEMENT}.*": _placement,
        "cluster.* weight_syncer.* *.enable_offload": SYSTEM,
        "actor.seed": to("seed"),
        "algorithm.clip_ratio_low": to("algorithm.clip"),
        "algorithm.clip_ratio_high": to("algorithm.clip_high"),
        "actor.optim.lr": to("algorithm.lr"),
        "actor.optim.adam_beta1": to("algorithm.adam_beta1"),
        "actor.optim.adam_beta2": to("algorithm.adam_beta2"),
        "actor.optim.adam_eps": to("algorithm.adam_eps"),
        "actor.optim.weight_decay": to("algorithm.weight_decay"),
        "actor.optim.clip_grad": to("algorithm.max_grad_norm"),
        "actor.optim.optimizer": only("adam", why="Etude has AdamW"),
        "actor.training_backend": _backend,
        "actor.model.precision": _precision,
        "actor.fsdp_config.{sharding_strategy,mixed_precision.param_dtype,amp_autocast.*}": SHARED,
        "actor.fsdp_config.gradient_checkpointing": to("backend.activation_checkpointing"),
        "actor.fsdp_config.cpu_offload": to("backend.cpu_offload"),
        "actor.fsdp_config.* rollout.model.precision": SYSTEM,
        "reward.use_reward_model": only(False, why="RLinf's reward models are not read"),
    },
    assumed={"actor.optim.adam_eps": 1e-8, "actor.optim.weight_decay": 0.01},
)
