"""Rules for PPO and GRPO on a robot's policy, after RLinf's embodied actor and env workers."""

from etude.cli.rlinf.common import iterations, path_to
from etude.cli.rlinf.rules import (
    SHARED,
    SYSTEM,
    UNUSED,
    Keys,
    Part,
    Verdict,
    carried,
    choice,
    close,
    lost,
    only,
    to,
    when,
)

_LEVELS = {"chunk_level": "chunk", "action_level": "action", "token_level": "dimension"}
_NO_CAP = 1e30
_OTHER_TASKS = "Etude evaluates the tasks that it trains on; give others to `etude eval`"


def has_critic(keys: Keys) -> bool:
    return bool(keys["algorithm.adv_type"] == "gae")


def _is_async(keys: Keys) -> bool:
    return bool(keys["algorithm.loss_type"] == "decoupled_actor_critic")


def _clips_twice(keys: Keys) -> bool:
    """The other workers leave clip_ratio_c out of their call to the loss."""
    return _is_async(keys) or keys["actor.model.model_type"] in ("gr00t_n1d6", "gr00t_n1d7")


def _resets(keys: Keys) -> bool:
    return bool(keys["env.train.auto_reset"])


def _co_trains(keys: Keys) -> bool:
    return bool(keys.get("actor.enable_sft_co_train"))


def _time_limit(steps: int, keys: Keys) -> Verdict:
    steps = steps if _resets(keys) else min(steps, keys["env.train.max_steps_per_rollout_epoch"])
    return carried({"env.max_episode_steps": steps})


def _episodes_to_test(envs: int, keys: Keys) -> Verdict:
    return carried({"eval.episodes": int(envs) * int(keys.get("env.eval.rollout_epoch", 1))})


def _schedule(name: str, keys: Keys) -> Verdict:
    if name in ("constant", "torch_constant"):
        return carried({"algorithm.lr_schedule": "constant"})
    if name != "cosine" or keys["actor.optim.total_training_steps"] != iterations(keys):
        return lost("Etude's linear and cosine schedules span the whole budget")
    return carried({"algorithm.lr_schedule": "cosine"})


def _decays(keys: Keys) -> bool:
    return "cosine" in keys["actor.optim.lr_scheduler"]


def _floor(share: float | None, _: Keys) -> Verdict:
    return carried({"algorithm.lr_floor": share}) if share else UNUSED


def _warmup(steps: int, keys: Keys) -> Verdict:
    if steps < 0:
        share = keys.get("actor.optim.lr_warmup_steps_ratio", 0)
        steps = int(share * keys.get("actor.optim.total_training_steps", 0))
    note = "Etude's schedule falls during the warm-up too" if _decays(keys) else ""
    return carried({"algorithm.warmup": steps}, note) if steps else UNUSED


def _critic_warmup(steps: int | None, _: Keys) -> Verdict:
    note = "weight decay and Adam's count go on meanwhile, and RLinf starts Adam afresh after it"
    return carried({"algorithm.critic_warmup": steps}, note) if steps else UNUSED


def _staleness(versions: int | None, _: Keys) -> Verdict:
    if versions is None:
        return close("RLinf's async worker fails without it, so this recipe is on-policy")
    return carried({"train.max_staleness": versions})


def _bound_on_log_ratio(bound: float | None, keys: Keys) -> Verdict:
    """Far above, the clips have left no gradient. Far below, it is e^-20 of the advantage."""
    idle = bound is None or (abs(bound) >= 20 and keys["algorithm.clip_ratio_c"])
    return UNUSED if idle else lost("Etude sets no bound on the log of a ratio")


def _rollout_steps(epochs: int, keys: Keys) -> Verdict:
    steps = int(epochs) * int(keys["env.train.max_steps_per_rollout_epoch"])
    note = "RLinf pads an episode that ends early, and Etude fills that time with more episodes"
    if _resets(keys):
        note = "Etude plays the last episode to its end, and RLinf goes on with it next time"
        note *= keys["actor.model.model_type"] != "mlp_policy"
    return carried({"algorithm.rollout_steps": steps}, note)


def _discount(gamma: float, keys: Keys) -> Verdict:
    chunk = keys["actor.model.num_action_chunks"]
    if keys["algorithm.reward_type"] != "chunk_level" or chunk == 1:
        return carried({"algorithm.gamma": gamma})
    note = f"RLinf discounts each chunk and Etude each action, so it takes the power 1/{chunk}"
    return carried({"algorithm.gamma": round(gamma ** (1 / chunk), 8)}, note)


def _average(resets: bool, keys: Keys) -> Verdict:
    """Where episodes are masked after their end, the loss divides each by its length."""
    masked = not (resets or keys.get("env.train.ignore_terminations"))
    return carried({"algorithm.average": "sequence"}) if masked else SHARED


def _critic_rate(rate: float, keys: Keys) -> Verdict:
    scale = rate / keys["actor.optim.lr"]
    return SHARED if scale == 1 else carried({"algorithm.critic_lr_scale": round(scale, 8)})


def _entropy(bonus: float, keys: Keys) -> Verdict:
    if bonus and keys["algorithm.entropy_type"] != keys["algorithm.logprob_type"]:
        return lost("Etude sums the entropy at algorithm.logprob_level")
    return carried({"algorithm.entropy_coef": bonus})


def _groups(size: int, keys: Keys) -> Verdict:
    episodes = keys["env.train.total_num_envs"] * keys["env.train.rollout_epoch"]
    return carried({"algorithm.group_size": size, "algorithm.prompts": episodes // size})


def _starts(size: int, keys: Keys) -> Verdict:
    """RLinf's MetaWorld, and most of ManiSkill's tasks, pass over the start that they are given."""
    if size not in (1, keys["algorithm.group_size"]):
        return lost("a group has one start, or one for each episode")
    simulator, task = keys["env.train.env_type"], keys.get("env.train.init_params.id", "")
    obeys = "InScene" in task if simulator == "maniskill" else simulator != "metaworld"
    if size > 1 and obeys and keys["env.train.use_fixed_reset_state_ids"]:
        return SHARED
    note = "RLinf compares episodes from different starts here, which may not have been meant"
    return carried({"algorithm.shared_start": False}, note)


def _band(filters: bool, keys: Keys) -> Verdict:
    """RLinf bounds a group's mean return, which is its share of successes times their reward."""
    if not filters:
        return UNUSED
    if keys["env.train.env_type"] not in ("libero", "metaworld"):
        return lost("algorithm.success_band bounds the share of successes, and not the return")
    pay = keys["env.train.reward_coef"]
    ends = (keys[f"algorithm.rewards_{end}_bound"] / pay for end in ("lower", "upper"))
    return carried({"algorithm.success_band": [round(min(max(x, 0.0), 1.0), 8) for x in ends]})


EMBODIED = Part(
    {
        "algorithm.{adv_type,loss_type}": SHARED,
        "runner.max_epochs": lambda _, keys: carried({"train.iterations": iterations(keys)}),
        "runner.weight_sync_interval": only(1, why="Etude sends the weights after every update"),
        "runner.{eval_policy_path,max_prompt_length,seq_length}": UNUSED,
        "env.train.total_num_envs": to("env.num_envs"),
        "env.train.max_episode_steps": _time_limit,
        "env.train.max_steps_per_rollout_epoch": SHARED,
        "env.train.ignore_terminations": only(False, why="an episode ends at its success"),
        "env.train.is_eval": only(False, why="training draws its own starts"),
        "env.train.{seed,use_ordered_reset_state_ids,video_cfg.*,data_collection.*}": SYSTEM,
        "env.eval.total_num_envs": _episodes_to_test,
        "env.eval.task_suite_name": lambda name, keys: (
            SYSTEM if name == keys["env.train.task_suite_name"] else close(_OTHER_TASKS)
        ),
        "env.eval.*": SYSTEM,
        "actor.micro_batch_size": to("backend.micro_batch_size"),
        "actor.num_gpus": UNUSED,
        "actor.enable_sft_co_train": SHARED,
        "actor.sft_loss_weight": when(_co_trains, to("algorithm.demo_coef")),
        "actor.sft_data_path": when(_co_trains, lambda path, _: path_to("data.path", path)),
        "algorithm.update_epoch": to("algorithm.epochs"),
        "algorithm.logprob_type": choice("algorithm.logprob_level", _LEVELS),
        "algorithm.clip_ratio_c": when(_clips_twice, to("algorithm.dual_clip")),
        "algorithm.clip_log_ratio_{min,max}": when(
            lambda keys: _clips_twice(keys) and not _is_async(keys), _bound_on_log_ratio
        ),
        "algorithm.entropy_type": SHARED,
        # No embodied worker reads these. The simulator pays by env.train.reward_coef.
        "algorithm.{kl_beta,kl_penalty,loss_agg_func,ratio_clip_eps,reward_coef}": UNUSED,
        "algorithm.{sampling_params.*,length_params.*,rollout_epoch,eval_rollout_epoch}": UNUSED,
        "algorithm.staleness_threshold": when(_is_async, _staleness),
        "algorithm.behave_weight_threshold": when(
            lambda keys: _is_async(keys) and keys.get("algorithm.staleness_threshold") is not None,
            lambda cap, _: carried({"algorithm.importance_cap": cap or _NO_CAP}),
        ),
        "algorithm.rollout_store_size_per_rank": only(1, why="a batch is one rollout"),
        "rollout.recompute_logprobs": when(
            lambda keys: _is_async(keys) and not keys["rollout.recompute_logprobs"],
            close("Etude computes the proximal log-probabilities, which RLinf then interpolates"),
        ),
        "actor.optim.lr_scheduler": _schedule,
        "actor.optim.lr_warmup_steps": _warmup,
        "actor.optim.{lr_warmup_steps_ratio,total_training_steps}": SHARED,
        "actor.optim.min_lr_rate": when(_decays, _floor),
        "actor.optim.min_lr": when(
            lambda keys: _decays(keys) and keys.get("actor.optim.min_lr_rate") is None,
            only(None, 0, why="set algorithm.lr_floor, which is a share of the rate"),
        ),
        "actor.optim.num_cycles": when(_decays, only(0.5, why="the rate falls once")),
        "rollout.pipeline_stage_num": to("rollout.pipeline_stages"),
        "rollout.model.model_path": lambda path, keys: (
            SHARED if path == keys["actor.model.model_path"] else lost("one model acts and learns")
        ),
        "rollout.{backend,generation_backend,enable_*,enforce_eager,gpu_memory_*}": SYSTEM,
        "rollout.unnorm_key data.rollout_batch_size critic.use_critic_model": UNUSED,
    },
    assumed={
        "algorithm.update_epoch": 1,
        "algorithm.clip_ratio_c": 3.0,
        "algorithm.staleness_threshold": None,
        "algorithm.behave_weight_threshold": None,
        "env.train.rollout_epoch": 1,
        "actor.optim.lr_scheduler": "constant",
        "actor.optim.lr_warmup_steps": -1,
    },
)

PPO = Part(
    {
        "actor.global_batch_size": to("algorithm.minibatch_size"),
        "env.train.rollout_epoch": _rollout_steps,
        "env.train.auto_reset": _average,
        "algorithm.group_size": UNUSED,
        "env.train.use_fixed_reset_state_ids": when(
            lambda keys: _resets(keys) and keys["env.train.use_fixed_reset_state_ids"],
            close("each episode draws its start, where RLinf may keep one for an iteration"),
        ),
        "env.train.group_size": only(1, why="PPO's environments each draw their own start"),
        "algorithm.reward_type": choice(
            "algorithm.reward_level", {"chunk_level": "chunk", "action_level": "action"}
        ),
        "algorithm.gamma": _discount,
        "algorithm.gae_lambda": to("algorithm.gae_lambda"),
        "algorithm.value_clip": to("algorithm.value_clip"),
        "algorithm.huber_delta": to("algorithm.huber_delta"),
        "algorithm.bootstrap_type": when(
            _resets,
            choice("algorithm.bootstrap", {"standard": "time_limit", "always": "always"}),
            carried({"algorithm.bootstrap": "never"}),
        ),
        # RLinf's estimator is not handed this key, and always whitens.
        "algorithm.normalize_advantages": carried(
            {"algorithm.normalize_advantage": True},
            "Etude whitens each minibatch, and RLinf each rank's share of the batch",
        ),
        "algorithm.entropy_bonus": _entropy,
        "algorithm.filter_rewards": only(False, why="only GRPO drops groups"),
        "algorithm.rewards_{lower,upper}_bound": UNUSED,
        "actor.optim.value_lr": _critic_rate,
        "actor.optim.critic_warmup_steps": _critic_warmup,
    },
    assumed={
        "algorithm.gamma": 1.0,
        "algorithm.gae_lambda": 1.0,
        "algorithm.bootstrap_type": "standard",
    },
)

GRPO = Part(
    {
        "actor.global_batch_size": to(
            "algorithm.minibatch_size",
            "RLinf counts the padding after an episode's end too, so it takes more steps",
        ),
        "algorithm.group_size": _groups,
        "env.train.rollout_epoch": SHARED,
        "env.train.group_size": _starts,
        "env.train.use_fixed_reset_state_ids": SHARED,
        "env.train.auto_reset": only(False, why="a group plays one episode from its start"),
        "algorithm.filter_rewards": _band,
        "algorithm.rewards_{lower,upper}_bound": SHARED,
        "algorithm.entropy_bonus": only(0, why="GRPO has no entropy bonus"),
        # An episode has one advantage at either level, which only PPO would whiten.
        "algorithm.{reward_type,normalize_advantages,gamma,gae_lambda,bootstrap_type}": UNUSED,
        "algorithm.{value_clip,huber_delta} actor.optim.value_lr": UNUSED,
        "actor.optim.critic_warmup_steps": only(0, None, why="the policy learns from the start"),
    }
)
