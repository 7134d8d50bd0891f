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
_DETACHED = "the critic reads the backbone's features, so its loss does not train the action expert"
_POOLED = close("Etude's critic is a small network on the backbone's features")
_ATTACHED = carried({"policy.value_gradient": True}, _POOLED.note)
# What RLinf's code states for each config_name: the actions that the model predicts, and keys.
_PI05 = {"name": "pi05", "state_in_prompt": False}
_PI_CONFIGS: dict[str, tuple[int, Keys]] = {
    "pi0_libero": (50, {"name": "pi0", "relative_actions": 6}),
    "pi0_maniskill": (50, {"name": "pi0"}),
    "pi0_metaworld": (5, {"name": "pi0"}),
    "pi05_libero": (10, _PI05),
    "pi05_maniskill": (10, _PI05),
    "pi05_metaworld": (5, _PI05),
}


def _simulator(keys: Keys) -> str:
    return str(keys["env.train.env_type"])


def _has_lora(keys: Keys) -> bool:
    return bool(keys[f"{_MODEL}.is_lora"])


def _named(name: str, **more: object) -> Verdict:
    return carried({"policy.name": name} | {f"policy.{key}": more[key] for key in more})


def _model(note: str = "") -> Rule:
    return lambda path, _: path_to("policy.model", path, note)


def _pi(config_name: str, keys: Keys) -> Verdict:
    if config_name not in _PI_CONFIGS:
        name = "pi05" if config_name.startswith("pi05") else "pi0"
        return lost("it names code that transforms states and actions", {"policy.name": name})
    horizon, settings = _PI_CONFIGS[config_name]
    horizon = keys.get(f"{_MODEL}.openpi.action_horizon", horizon)
    note = f"the chunk_size in the model's config.json must be {horizon}"
    return carried({f"policy.{key}": value for key, value in settings.items()}, note)


def _pi_critic_input(detached: bool | None, keys: Keys) -> Verdict:
    """A critic that reads the VLM is never detached from it."""
    if keys[f"{_MODEL}.openpi.value_after_vlm"]:
        return SHARED if keys[f"{_MODEL}.openpi.train_expert_only"] else _ATTACHED
    return SHARED if detached else lost(_DETACHED)


def _pi_entropy(bonus: float, keys: Keys) -> Verdict:
    """RLinf takes the mean over a chunk's entries, and Etude the sum at the level of the ratio."""
    if not bonus or keys[f"{_MODEL}.openpi.noise_method"] != "flow_noise":
        return UNUSED  # other noise depends on no weight
    if not has_critic(keys):
        return lost("GRPO has no entropy bonus")
    size, chunk = keys[f"{_MODEL}.action_dim"], keys[f"{_MODEL}.num_action_chunks"]
    summed = {"token_level": 1, "action_level": size, "chunk_level": size * chunk}
    return carried({"algorithm.entropy_coef": bonus / summed[keys["algorithm.logprob_type"]]})


def _flow_noise(method: str, _: Keys) -> Verdict:
    if method == "flow_noise":
        note = "the deviations come from the backbone's features, and in RLinf from the expert's"
        return carried({"policy.flow_noise": "learned"}, note)
    sde = method == "flow_sde"
    return carried({"policy.flow_noise": "sde"}) if sde else lost("see policy.flow_noise")


def _scored_steps(joint: bool, _: Keys) -> Verdict:
    return carried({"policy.noisy_steps": "averaged" if joint else "one"})


def _flow(section: str) -> Table:
    """The keys that RLinf's flow policies share, each in a section of its own."""
    at = f"{_MODEL}.{section}"
    return {
        f"{at}.noise_method": _flow_noise,
        f"{at}.noise_level": to("policy.noise_level"),
        f"{at}.noise_logvar_range": when(
            lambda keys: keys.get(f"{at}.noise_method") == "flow_noise", to("policy.noise_range")
        ),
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


def _top_k(count: int, _: Keys) -> Verdict:
    note = "Etude counts among the action tokens, and RLinf among all words"
    return carried({"policy.top_k": count}, note) if 0 < count < _ACTION_BINS else UNUSED


def _maniskill_gripper(setup: str, _: Keys) -> Verdict:
    if "panda" in setup:
        return UNUSED
    known = setup == "widowx_bridge"
    return carried({"env.kwargs.opens_above": 0.5}) if known else lost("RLinf has no such robot")


def _adapter(path: str | None, _: Keys) -> Verdict:
    if path is None:
        return UNUSED
    return path_to("policy.lora_from", path, "Its rank must be policy.lora")


_TOKENS: Table = {
    f"{_MODEL}.unnorm_key": to("policy.unnorm_key"),
    f"{_MODEL}.add_value_head": when(has_critic, _ATTACHED),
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
    f"{_SAMPLING}.top_k": _top_k,
    f"{_SAMPLING}.top_p": only(1, why="see policy.top_k"),
    f"{_SAMPLING}.{{repetition_penalty,max_new_tokens}}": UNUSED,
}

ANY_MODEL = Part(
    {
        f"{_MODEL}.model_type": lost("Etude has no such family"),
        f"{_MODEL}.model_path": _model(),
        f"{_MODEL}.num_action_chunks": to("policy.chunk"),
        f"{_MODEL}.add_value_head": SHARED,
        f"{_MODEL}.is_lora": only(False, why="LoRA adapts other layers in Etude"),
        f"{_MODEL}.{{lora_rank,lora_path}}": when(_has_lora, SHARED),
        f"{_MODEL}.policy_setup": when(
            lambda keys: _simulator(keys) == "maniskill", _maniskill_gripper
        ),
        f"{_MODEL}.action_dim": STATED,
        f"{_MODEL}.{{attn_implementation,low_cpu_mem_usage,trust_remote_code,no_split_*}}": SYSTEM,
    }
)
_WITH_LORA: Table = {
    f"{_MODEL}.is_lora": SHARED,
    f"{_MODEL}.lora_rank": when(_has_lora, to("policy.lora")),
    f"{_MODEL}.lora_path": when(_has_lora, _adapter),
}


_GROOT_LIBERO = carried(
    {
        "policy.robot": "new_embodiment",
        "policy.data_config": "examples.Libero.custom_data_config:LiberoDataConfig",
        "policy.remote_code": True,
        "policy.libero_gripper": True,
    },
    "NVIDIA calls that robot's weights new_embodiment, so write this for libero_franka in the "
    "model's experiment_cfg/metadata.json. policy.data_config is imported from NVIDIA's repository",
)


def _groot(family: Verdict, robot: Rule, assumed: Keys | None = None) -> Part:
    """Its critic reads layers of the action head, whatever detach_critic_input says."""
    at = f"{_MODEL}.rl_head_config"
    cameras = {"agentview": "image", "robot0_eye_in_hand": "wrist_image"}
    table: Table = {
        f"{_MODEL}.model_type": family,
        f"{_MODEL}.denoising_steps": to("policy.flow_steps"),
        f"{_MODEL}.embodiment_tag": robot,
        f"{_MODEL}.obs_converter_type": choice("env.cameras", {"libero": cameras}),
        f"{at}.add_value_head": when(has_critic, _ATTACHED),
        f"{at}.{{detach_critic_input,safe_get_logprob}}": UNUSED,
        f"{at}.action_noise_scale": only(0, why="the action that is scored is the one executed"),
    }
    return Part({**table, **_flow("rl_head_config")}, assumed or {})


def _later_groot(name: str, robot_key: str) -> Part:
    why = "its checkpoint says what is not trained: name that in policy.freeze"
    noise = {f"{_MODEL}.rl_head_config.action_noise_scale": 0.1}
    return _groot(lost(why, {"policy.name": name}), to(robot_key), noise)


def _starvla(framework: str, _: Keys) -> Verdict:
    if framework != "QwenOFT":
        return lost("RLinf explores otherwise with this head")
    return carried({"policy.log_std": -2.5})


_DEXBOTIC = Part(
    {
        f"{_MODEL}.model_type": _named(
            "dexbotic", robot="own", libero_gripper=False, quantiles=False
        ),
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
            "algorithm.entropy_bonus": _pi_entropy,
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
    "gr00t": _groot(
        _named("groot-n1.5", freeze=["backbone"]),
        lambda tag, _: _GROOT_LIBERO if tag == "libero_franka" else lost("set policy.data_config"),
    ),
    "gr00t_n1d6": _later_groot("groot-n1.6", "policy.robot"),
    "gr00t_n1d7": _later_groot("groot-n1.7", "policy.embodiment_tag"),
    "dexbotic_pi": _DEXBOTIC,
    "dexbotic_dm0": _DEXBOTIC,
    "evo1": Part(
        {
            f"{_MODEL}.model_type": lost(
                "Etude reads lerobot's port of Evo-1, and not its makers' checkpoints",
                {"policy.name": "evo1"},
            ),
            **_flow("rl_head_config"),
        }
    ),
    "starvla": Part(
        {
            f"{_MODEL}.model_type": _named("starvla"),
            f"{_MODEL}.starvla.framework_name": _starvla,
            f"{_MODEL}.policy_setup": choice("policy.gripper", {"libero": "low_opens"}),
            f"{_MODEL}.add_value_head": when(has_critic, _ATTACHED),
            f"{_MODEL}.starvla.enable_state_input": only(False, why="the checkpoint decides that"),
            f"{_SAMPLING}.do_sample": only(True, why="RL samples its actions"),
            f"{_MODEL}.{{num_steps,use_proprio}} {_SAMPLING}.*": UNUSED,  # by a regression head
            f"{_MODEL}.unnorm_key": to("policy.unnorm_key"),
            f"{_MODEL}.action_stats_source": choice(
                "policy.normalize", {"minmax": "min_max", "q01q99": "quantile"}
            ),
            f"{_MODEL}.starvla.{{expected_*,ckpt_path}}": STATED,
        },
        assumed={f"{_MODEL}.starvla.framework_name": None},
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
        f"{_MODEL}.{{model_path,hidden_dim}}": UNUSED,
        "env.train.reward_coef": only(1, why="a success pays 1"),
        "actor.optim.critic_warmup_steps": only(0, None, why="the policy learns from the start"),
        f"{_MODEL}.obs_dim": STATED,
        f"{_MODEL}.num_action_chunks": only(1, why="an MLP takes one action at a time"),
        "algorithm.reward_type": SHARED,
        "actor.optim.value_lr": lambda rate, keys: (
            SHARED if rate == keys["actor.optim.lr"] else lost("the critic learns at algorithm.lr")
        ),
        "algorithm.logprob_type": only(
            "action_level", "chunk_level", why="an action has one ratio"
        ),
    }
)
"""RLinf's MLP under PPO, with environments that reset themselves, is Etude's plain `ppo`."""
