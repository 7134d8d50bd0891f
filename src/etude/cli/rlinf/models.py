"""Rules for a robot's `actor.model`, by its `model_type`."""

from etude.cli.rlinf.common import path_to
from etude.cli.rlinf.embodied import has_critic
from etude.cli.rlinf.rules import (
    SHARED,
    STATED,
    SYSTEM,
    UNUSED,
    Keys,
    Part,
    Rule,
    Table,
    Verdict,
    carried,
    choice,
    close,
    lost,
    only,
    to,
    when,
)

_MODEL, _SAMPLING = "actor.model", "rollout.sampling_params"
_ACTION_BINS = 256
_DETACHED = "the critic's loss does not reach the policy"
_POOLED = close("Etude's critic is a small network on the backbone's features")


def _simulator(keys: Keys) -> str:
    return str(keys["env.train.env_type"])


def _has_lora(keys: Keys) -> bool:
    return bool(keys[f"{_MODEL}.is_lora"])


def _named(name: str, **more: object) -> Verdict:
    return carried({"policy.name": name} | {f"policy.{key}": more[key] for key in more})


def _model(note: str = "") -> Rule:
    return lambda path, _: path_to("policy.model", path, note)


def _pi(config_name: str, _: Keys) -> Verdict:
    return _named("pi05" if config_name.startswith("pi05") else "pi0")


def _pi_critic_input(detached: bool | None, keys: Keys) -> Verdict:
    """π0.5's critic can read the VLM, through which no gradient passes if that is frozen."""
    pi = f"{_MODEL}.openpi"
    after_vlm = keys.get(f"{pi}.value_after_vlm") and keys[f"{pi}.config_name"].startswith("pi05")
    return (
        SHARED if detached or (after_vlm and keys[f"{pi}.train_expert_only"]) else lost(_DETACHED)
    )


def _scored_steps(joint: bool, _: Keys) -> Verdict:
    if joint:
        return lost("RLinf averages the log-probabilities of the denoising steps, and Etude sums")
    return carried({"policy.noisy_steps": "one"})


def _flow(section: str) -> Table:
    """The keys that RLinf's flow policies share, each in a section of its own."""
    at = f"{_MODEL}.{section}"
    return {
        f"{at}.noise_method": choice(
            "policy.flow_noise", {"flow_sde": "sde", "flow_noise": "learned"}
        ),
        f"{at}.noise_level": to("policy.noise_level"),
        f"{at}.noise_logvar_range": to("policy.noise_range"),
        f"{at}.joint_logprob": _scored_steps,
        f"{at}.{{num_steps,denoising_steps}}": to("policy.flow_steps"),
        f"{at}.train_expert_only": lambda frozen, _: carried(
            {"policy.freeze": ["backbone"] * frozen}
        ),
        f"{at}.detach_critic_input": when(has_critic, only(True, why=_DETACHED)),
        f"{at}.{{value_after_vlm,use_vlm_value}}": when(
            has_critic, lambda after_vlm, _: SHARED if after_vlm else _POOLED
        ),
        f"{at}.{{value_vlm_mode,chunk_critic_input,add_value_head,action_chunk}}": SHARED,
        f"{at}.noise_anneal": only(False, why="the noise stays as it is"),
        f"{at}.noise_params": when(lambda keys: keys.get(f"{at}.noise_anneal"), SHARED),
        f"{at}.ignore_last": only(False, why="any denoising step may explore"),
        f"{at}.safe_get_logprob {_MODEL}.safe_get_logprob": only(False, why="a step is a normal"),
        f"{at}.disable_dropout": only(True, why="dropout is always off"),
        f"{at}.{{action_env_dim,action_horizon,num_images_in_input,padding_value}}": STATED,
        f"{_MODEL}.{{num_steps,noise_level,use_proprio,model_name}}": UNUSED,
        "algorithm.entropy_bonus": only(0, why="a flow's entropy has another scale"),
    }


def _openvla(name: str, **more: object) -> Rule:
    """RLinf neither crops nor uses Lanczos, and turns the gripper for each simulator."""

    def rule(_: str, keys: Keys) -> Verdict:
        gripper = {"libero": "low_opens", "maniskill": "high_opens"}.get(_simulator(keys), "as_is")
        return _named(name, center_crop=False, lanczos=False, gripper=gripper, **more)

    return rule


def _libero_cameras(count: int, _: Keys) -> Verdict:
    return carried({"env.kwargs.cameras": ["agentview", "robot0_eye_in_hand"][:count]})


def _test_temperature(temperature: float, keys: Keys) -> Verdict:
    if temperature == keys[f"{_SAMPLING}.temperature_train"]:
        return carried({"eval.temperature": temperature})
    return close("evaluation takes the likeliest action") if temperature > 0 else SYSTEM


_TOKENS: Table = {
    f"{_MODEL}.unnorm_key": to("policy.unnorm_key"),
    f"{_MODEL}.add_value_head": when(has_critic, lost(_DETACHED)),
    f"{_MODEL}.policy_setup": when(
        lambda keys: _simulator(keys) == "maniskill",
        only("widowx_bridge", why="set policy.gripper for this robot"),
    ),
    f"{_MODEL}.{{use_proprio,use_film}}": only(False, why="action tokens come from images alone"),
    f"{_MODEL}.{{center_crop,value_type}}": UNUSED,
    f"{_MODEL}.{{vocab_size,hidden_size,image_size,add_bias_linear,add_qkv_bias}}": STATED,
    f"{_MODEL}.max_prompt_length": SYSTEM,
    f"{_SAMPLING}.do_sample": only(True, why="RL samples its actions"),
    f"{_SAMPLING}.temperature_train": to("policy.temperature"),
    f"{_SAMPLING}.temperature_eval": _test_temperature,
    f"{_SAMPLING}.top_k": lambda k, _: lost("any bin is drawn") if 0 < k < _ACTION_BINS else UNUSED,
    f"{_SAMPLING}.top_p": only(1, why="any bin is drawn"),
    f"{_SAMPLING}.{{repetition_penalty,max_new_tokens}}": UNUSED,
}
_CHECK = "say in policy.freeze what the checkpoint does not train, and name its robot and cameras"

ANY_MODEL = Part(
    {
        f"{_MODEL}.model_type": lost("Etude has no such family"),
        f"{_MODEL}.model_path": _model(),
        f"{_MODEL}.num_action_chunks": to("policy.chunk"),
        f"{_MODEL}.add_value_head": SHARED,
        f"{_MODEL}.is_lora": only(False, why="LoRA adapts other layers in Etude"),
        f"{_MODEL}.{{lora_rank,lora_path}}": when(_has_lora, SHARED),
        f"{_MODEL}.policy_setup": when(
            lambda keys: _simulator(keys) == "maniskill", lost("Etude does not round the gripper")
        ),
        f"{_MODEL}.action_dim": STATED,
        f"{_MODEL}.{{attn_implementation,low_cpu_mem_usage,trust_remote_code,no_split_*}}": SYSTEM,
    }
)
_WITH_LORA: Table = {
    f"{_MODEL}.is_lora": SHARED,
    f"{_MODEL}.lora_rank": when(_has_lora, to("policy.lora")),
    f"{_MODEL}.lora_path": when(_has_lora, only(None, why="merge that adapter into the model")),
}


def _groot(name: str, robot_key: str) -> Part:
    table: Table = {
        f"{_MODEL}.model_type": lost(_CHECK, {"policy.name": name}),
        f"{_MODEL}.denoising_steps": to("policy.flow_steps"),
        f"{_MODEL}.embodiment_tag": to(robot_key),
        f"{_MODEL}.obs_converter_type": SHARED,
    }
    return Part({**table, **_flow("rl_head_config")})


_DEXBOTIC = Part(
    {
        f"{_MODEL}.model_type": _named("dexbotic", robot="own", libero_gripper=False),
        **_flow("dexbotic"),
    },
    assumed={f"{_MODEL}.dexbotic.joint_logprob": False},
)
MODELS = {
    "openpi": Part(
        {
            f"{_MODEL}.model_type": SHARED,
            f"{_MODEL}.model_path": _model(
                "It must be in the format of transformers, not openpi's"
            ),
            f"{_MODEL}.openpi.config_name": _pi,
            f"{_MODEL}.openpi.use_dsrl": only(False, why="start from the recipe dsrl"),
            f"{_MODEL}.openpi.dsrl_*": UNUSED,
            **_flow("openpi"),
            f"{_MODEL}.openpi.detach_critic_input": when(has_critic, _pi_critic_input),
        },
        assumed={
            f"{_MODEL}.openpi.{key}": False
            for key in ("joint_logprob", "detach_critic_input", "value_after_vlm")
        },
    ),
    "openvla": Part(
        {
            f"{_MODEL}.model_type": _openvla("openvla"),
            f"{_MODEL}.num_images_in_input": only(1, why="OpenVLA takes one camera"),
            **_TOKENS,
            **_WITH_LORA,
        }
    ),
    "openvla_oft": Part(
        {
            f"{_MODEL}.model_type": _openvla(
                "openvla-oft", head="parallel_tokens", stop_token=False
            ),
            f"{_MODEL}.implement_version": only("rlinf", why="set policy.stop_token and .proprio"),
            f"{_MODEL}.num_images_in_input": when(
                lambda keys: _simulator(keys) == "libero",
                _libero_cameras,
                only(1, why="name the cameras in env.kwargs.cameras"),
            ),
            f"{_MODEL}.action_dim": when(
                lambda keys: _simulator(keys) == "metaworld" and keys[f"{_MODEL}.action_dim"] == 7,
                carried({"policy.action_dims": [0, 1, 2, 6]}),
                STATED,
            ),
            **_TOKENS,
            **_WITH_LORA,
        }
    ),
    "gr00t": _groot("groot-n1.5", "policy.robot"),
    "gr00t_n1d6": _groot("groot-n1.6", "policy.robot"),
    "gr00t_n1d7": _groot("groot-n1.7", "policy.embodiment_tag"),
    "dexbotic_pi": _DEXBOTIC,
    "dexbotic_dm0": _DEXBOTIC,
    "evo1": Part(
        {f"{_MODEL}.model_type": lost(_CHECK, {"policy.name": "evo1"}), **_flow("rl_head_config")}
    ),
    "starvla": Part(
        {
            f"{_MODEL}.model_type": lost(_CHECK, {"policy.name": "starvla"}),
            f"{_MODEL}.unnorm_key": to("policy.unnorm_key"),
            f"{_MODEL}.action_stats_source": choice(
                "policy.normalize", {"minmax": "min_max", "q01q99": "quantile"}
            ),
            f"{_MODEL}.starvla.{{expected_*,framework_name,ckpt_path}}": STATED,
        }
    ),
}

MLP = Part(
    {
        # Its widths are fixed in RLinf's code, whatever hidden_dim says.
        f"{_MODEL}.model_type": carried(
            {
                "policy.hidden": [256, 256, 256],
                "policy.log_std": -0.5,
                "policy.normalize_obs": False,
                "algorithm.normalize_reward": False,
            }
        ),
        f"{_MODEL}.{{model_path,hidden_dim,policy_setup}}": UNUSED,
        f"{_MODEL}.obs_dim": STATED,
        f"{_MODEL}.num_action_chunks": only(1, why="an MLP takes one action at a time"),
        "algorithm.reward_type": SHARED,
        "actor.optim.value_lr": lambda rate, keys: (
            SHARED if rate == keys["actor.optim.lr"] else lost("the critic learns at algorithm.lr")
        ),
        "algorithm.logprob_type": only(
            "action_level", "chunk_level", why="an action has one ratio"
        ),
        "algorithm.bootstrap_type": choice(
            "algorithm.bootstrap", {"standard": "time_limit", "always": "always"}
        ),
    }
)
"""RLinf's MLP under PPO, with environments that reset themselves, is Etude's plain `ppo`."""
