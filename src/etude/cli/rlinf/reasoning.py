"""Rules for a language model, after RLinf's reasoning runner and its two actor workers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from etude.cli.rlinf.common import iterations, path_to
from etude.cli.rlinf.rules import (
    SHARED,
    STATED,
    SYSTEM,
    UNUSED,
    Keys,
    Part,
    Rule,
    Verdict,
    carried,
    choice,
    close,
    lost,
    only,
    to,
    when,
)

_SAMPLING = "algorithm.sampling_params"
_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_ARCHITECTURE = (
    "model_type,activation,add_bias_linear,normalization,position_embedding_type,init_method_std,"
    "multi_latent_attention,moe_router_topk,moe_router_pre_softmax,*seq_length*"
)
_KERNELS = (
    "*_fusion,attention_softmax_in_fp32,batch_p2p_comm,persist_layer_norm,sequence_parallel,"
    "moe_token_dispatcher_type,moe_grouped_gemm,use_cpu_initialization,recompute_*"
)


def _megatron(keys: Keys) -> bool:
    return bool(keys["actor.training_backend"] == "megatron")


def _is(estimator: str) -> Callable[[Keys], bool]:
    return lambda keys: keys["algorithm.adv_type"] == estimator


def _budget(epochs: int, keys: Keys) -> Verdict:
    """An epoch is a pass over the prompts, so they have to be counted."""
    prompts, path = keys["data.rollout_batch_size"], Path(keys["data.train_data_paths"][0])
    if path.suffix == ".jsonl" and path.is_file():
        with path.open("rb") as file:
            rows = sum(bool(line.strip()) for line in file)
        return carried({"train.iterations": iterations(keys, max(1, rows // prompts))})
    if (most := keys.get("runner.max_steps", -1)) >= 0:
        return carried({"train.iterations": most})
    note = f"the data is not here to count: set train.iterations to {epochs} * rows / {prompts}"
    return carried({"train.iterations": None}, note)


def _data(paths: list[str], _: Keys) -> Verdict:
    (first, *others) = paths
    return lost("put the files in one folder") if others else path_to("data.path", first)


def _test_data(paths: list[str], keys: Keys) -> Verdict:
    if not paths or paths == keys["data.train_data_paths"]:
        return close("Etude holds up to 1,500 prompts out to evaluate on; see data.held_out")
    return path_to("data.test_path", paths[0])


def _minibatch(count: int, keys: Keys) -> Verdict:
    samples = keys["data.rollout_batch_size"] * keys["algorithm.group_size"]
    return carried({"algorithm.minibatch_size": samples // count})


def _average(name: str, keys: Keys) -> Verdict:
    """RLinf takes the mean within each micro-batch, and then over the micro-batches."""
    if name == "seq-mean-token-mean":
        return carried({"algorithm.average": "sequence"})
    if name != "token-mean":
        return lost("algorithm.average=constant has that gradient, at another scale")
    if _megatron(keys) and keys.get("algorithm.use_valid_token_scale"):
        return carried({"algorithm.average": "token"})
    if (
        keys.get("runner.enable_dynamic_batch_size")
        or keys["algorithm.training_batch_size_per_gpu"] > 1
    ):
        return carried({"algorithm.average": "token"}, "RLinf's mean is within each micro-batch")
    note = "a micro-batch is one sequence, so in RLinf each sequence weighs the same"
    return carried({"algorithm.average": "sequence"}, note)


def _micro_batch(dynamic: bool, keys: Keys) -> Verdict:
    size = None if dynamic else keys["algorithm.training_batch_size_per_gpu"]
    tokens = keys["runner.max_tokens_per_mbs"] if dynamic else None
    return carried({"backend.micro_batch_size": size, "backend.micro_batch_tokens": tokens})


def _clip(clip: float, keys: Keys) -> Verdict:
    low, high = (keys.get(f"algorithm.clip_ratio_{end}") or clip for end in ("low", "high"))
    return carried({"algorithm.clip": low, "algorithm.clip_high": None if high == low else high})


def _kl(weight: float, keys: Keys) -> Verdict:
    """kl_beta is a term of the loss, and reinpp_kl_beta is taken from the reward."""
    in_reward = keys.get("algorithm.reinpp_kl_beta", 0) if _is("reinpp")(keys) else 0
    estimator = _ESTIMATORS.get(keys["algorithm.kl_penalty_type"])
    if not (weight or in_reward):
        return carried({"algorithm.kl_coef": 0.0})
    if (weight and in_reward) or not estimator:
        return lost("Etude has one KL term, by k1, k2 or k3")
    if weight and estimator != "k2" and not _megatron(keys):
        return lost("RLinf's FSDP worker swaps the policy and the reference in this estimator")
    place = "loss" if weight else "reward"
    settings = {"kl_coef": weight or in_reward, "kl_estimator": estimator, "kl_in": place}
    return carried({f"algorithm.{key}": value for key, value in settings.items()})


def _math_reward(scale: float, keys: Keys) -> Verdict:
    low, high = keys.get("reward.reward_min_val", -1), keys.get("reward.reward_max_val", 1)
    wrong, right = float(scale) * low, float(scale) * high
    return carried({"reward.scale": right - wrong, "reward.shift": wrong})


def _warmup(_: Any, keys: Keys) -> Verdict:
    """Megatron counts optimiser steps, and Etude iterations."""
    share = keys.get("actor.lr_sched.lr_warmup_fraction")
    steps = keys.get("actor.lr_sched.lr_warmup_iters", 0)
    if share is not None:
        steps = share and share * keys["actor.lr_sched.lr_decay_iters"]
    return carried({"algorithm.warmup": round(steps / keys["algorithm.n_minibatches"])})


def _experts(ranks: int, keys: Keys) -> Verdict:
    """Etude shares experts out over copies of the model, and RLinf over ranks."""
    split = keys["actor.model.tensor_model_parallel_size"]
    ranks *= keys.get("actor.model.expert_tensor_parallel_size") or split
    return carried({"backend.expert_parallel": max(1, ranks // split)})


def _critic_schedule(style: str, keys: Keys) -> Verdict:
    """Etude's multiplies the policy's schedule, and ends at 0."""
    if style == "constant":
        return SHARED
    own = {name: keys.get(f"critic.lr_sched.{name}") for name in ("min_lr", "lr_decay_iters")}
    if style != "linear" or own["min_lr"] or not own["lr_decay_iters"]:
        return lost("algorithm.critic_decay_steps takes the rate linearly to 0")
    return carried({"algorithm.critic_decay_steps": own["lr_decay_iters"]})


def _as_for_the_actor(key: str) -> Rule:
    why = "the critic's optimiser has the policy's settings"
    return lambda value, keys: SHARED if value == keys[f"actor.optim.{key}"] else lost(why)


_WHOLE_VOCABULARY = 2**18
_ADAM = ("adam_beta1", "adam_beta2", "adam_eps", "weight_decay", "clip_grad")

REASONING = Part(
    {
        "algorithm.{adv_type,loss_type} critic.use_critic_model": SHARED,
        "runner.max_epochs": _budget,
        "runner.val_check_interval": UNUSED,
        "data.type": only("math", why="see docs/language-data.md for images and choices"),
        "data.train_data_paths": _data,
        "data.val_data_paths": _test_data,
        "data.prompt_key": to("data.prompt_key"),
        "data.answer_key": to("data.answer_key"),
        # RLinf reads the prompt's column as it is, whatever turn markers it holds.
        "data.apply_chat_template": lambda chat, _: carried(
            {"data.chat": chat} | ({"data.layouts": False} if chat else {})
        ),
        "data.image_keys": to("data.image_keys"),
        "data.system_prompt": to("data.system_prompt"),
        "data.max_prompt_length": to("data.max_prompt_tokens"),
        "data.filter_prompt_by_length": lambda drops, _: (
            SHARED if drops else close("Etude drops prompts that are too long")
        ),
        "data.shuffle": only(True, why="prompts are always shuffled"),
        "data.{seed,num_workers,validation_shuffle,val_rollout_batch_size,dataset_name}": SYSTEM,
        "data.rollout_batch_size": to("algorithm.prompts"),
        "algorithm.group_size": to("algorithm.group_size"),
        "algorithm.n_minibatches": _minibatch,
        "algorithm.max_num_gen_batches": only(1, why="see algorithm.refills"),
        "algorithm.shuffle_rollout": lambda mixed, _: (
            close("Etude keeps a group in one minibatch") if mixed else UNUSED
        ),
        "runner.enable_dynamic_batch_size": _micro_batch,
        "runner.{max_tokens_per_mbs,seq_length} algorithm.training_batch_size_per_gpu": SHARED,
        "actor.{global,micro}_batch_size": UNUSED,  # RLinf works them out anew
        "algorithm.*_{batch_size,batch_size_per_gpu} algorithm.calculate_entropy": SYSTEM,
        "algorithm.loss_agg_func": _average,
        "algorithm.use_valid_token_scale": when(_megatron, SHARED),
        "algorithm.ratio_clip_eps": _clip,
        "algorithm.clip_ratio_{low,high}": SHARED,
        "algorithm.clip_ratio_c": to("algorithm.dual_clip"),
        "algorithm.early_stop_imp_ratio": when(
            _megatron,
            to("algorithm.max_ratio", "Etude judges each sequence, and RLinf a micro-batch a rank"),
        ),
        # Reinforce++ has whitened them already.
        "algorithm.normalize_advantages": when(
            _is("reinpp"), UNUSED, to("algorithm.normalize_advantage")
        ),
        "algorithm.use_reinpp_baseline": only(False, why="see reinforce++-baseline"),
        "algorithm.kl_beta": _kl,
        "algorithm.{kl_penalty_type,reinpp_kl_beta,importance_sampling_clip}": SHARED,
        "algorithm.entropy_bonus": only(0, why="there is no entropy bonus for text"),
        "algorithm.importance_sampling_fix": lambda fixes, keys: carried(
            {"algorithm.engine_cap": keys["algorithm.importance_sampling_clip"] if fixes else None}
        ),
        "algorithm.recompute_logprobs": lambda again, _: (
            SHARED if again else close("the ratio is to the trainer's own probabilities")
        ),
        "algorithm.gamma": when(_is("gae"), to("algorithm.gamma")),
        "algorithm.gae_lambda": when(_is("gae"), to("algorithm.gae_lambda")),
        "algorithm.value_cliprange": when(_is("gae"), to("algorithm.value_clip")),
        "algorithm.critic_warmup_steps": only(0, why="the policy learns from the start"),
        f"{_SAMPLING}.do_sample": only(True, why="RL samples its answers"),
        f"{_SAMPLING}.temperature": to("rollout.temperature"),
        f"{_SAMPLING}.top_p": to("rollout.top_p"),
        f"{_SAMPLING}.top_k": lambda k, _: (
            lost("use rollout.top_p") if 0 < k < _WHOLE_VOCABULARY else UNUSED
        ),
        f"{_SAMPLING}.repetition_penalty": only(1, why="nothing is penalised"),
        f"{_SAMPLING}.max_new_tokens": to("rollout.max_new_tokens"),
        f"{_SAMPLING}.min_new_tokens": UNUSED,
        "reward.reward_type": choice("reward.name", {"math": "math"}),
        "reward.reward_scale": when(
            lambda keys: keys["reward.reward_type"] == "math", _math_reward, SHARED
        ),
        "reward.reward_{min,max}_val": SHARED,
        "rollout.model.model_path": lambda path, _: path_to("policy.model", path),
        "rollout.rollout_backend": choice("rollout.engine", {"sglang": "sglang", "vllm": "vllm"}),
        "rollout.gpu_memory_utilization": to("rollout.server.memory"),
        "rollout.max_running_requests": to("rollout.batch_size"),
        "rollout.{tensor,pipeline}_parallel_size": lambda count, _: (
            close("name the server's devices in rollout.server.devices") if count > 1 else SYSTEM
        ),
        "rollout.{eos,padding}": only(None, why="the tokenizer's own hold"),
        "rollout.{sglang.*,vllm.*,cuda_graph_*,detokenize,disable_log_stats,distributed_*}": SYSTEM,
        "rollout.{enforce_eager,print_outputs,return_logprobs,validate_*,weight_reload}": SYSTEM,
        "actor.model.model_path": lambda path, keys: (
            SHARED
            if path == keys["rollout.model.model_path"]
            else lost("one model acts and learns")
        ),
        f"{{actor,critic,rollout}}.model.{{{_ARCHITECTURE}}} *.tokenizer.*": STATED,
        "actor.model.megatron_checkpoint": only(None, why="give a Hugging Face folder"),
        "actor.model.is_lora": only(False, why="set policy.lora"),
        "actor.model.moe_{aux_loss_coeff,router_bias_update_rate}": only(
            0, why="Etude does not balance the experts"
        ),
        "actor.model.moe_router_load_balancing_type": only(
            "aux_loss", "none", why="experts are not balanced"
        ),
        "actor.model.recompute_granularity": when(
            _megatron, lambda how, _: carried({"backend.activation_checkpointing": bool(how)})
        ),
        "actor.model.tensor_model_parallel_size": when(_megatron, to("backend.tensor_parallel")),
        "actor.model.pipeline_model_parallel_size": when(
            _megatron, to("backend.pipeline_parallel")
        ),
        "actor.model.expert_model_parallel_size": when(_megatron, _experts),
        "actor.model.expert_tensor_parallel_size": SHARED,
        f"{{actor,critic}}.model.{{{_KERNELS}}} inference.*": SYSTEM,
        "{actor,critic}.{megatron.*,mcore_gpt,spec_name,offload_*,calculate_flops}": SYSTEM,
        "{actor,critic}.enable_dp_load_balance": SYSTEM,
        "{actor,critic}.optim.{bf16,fp16,loss_scale*,overlap_*,use_*,optimizer_*}": SYSTEM,
        "actor.lr_sched.lr_decay_style": when(
            _megatron, choice("algorithm.lr_schedule", {"constant": "constant"})
        ),
        "actor.lr_sched.lr_warmup_{fraction,iters}": when(_megatron, _warmup),
        "actor.lr_sched.{lr_decay_iters,lr_warmup_init,max_lr,min_lr} actor.optim.min_lr": UNUSED,
        "critic.optim.lr": to("algorithm.critic_lr"),
        **{f"critic.optim.{key}": _as_for_the_actor(key) for key in _ADAM},
        "critic.lr_sched.lr_decay_style": _critic_schedule,
        "critic.lr_sched.{start,end}_weight_decay": _as_for_the_actor("weight_decay"),
        "critic.lr_sched.lr_warmup_{fraction,iters}": only(0, why="both have one warm-up"),
        "critic.lr_sched.* critic.optim.{min_lr,optimizer}": SHARED,
        "critic.{seed,training_backend,model.precision,model.*_parallel_size}": SYSTEM,
    },
    assumed={
        "algorithm.n_minibatches": 1,
        "algorithm.training_batch_size_per_gpu": 1,
        "algorithm.clip_ratio_c": 3.0,
        "data.apply_chat_template": False,
        "runner.enable_dynamic_batch_size": False,
        "reward.reward_scale": 1.0,
    },
)
