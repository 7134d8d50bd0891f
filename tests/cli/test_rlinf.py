"""The configs here are made up, in the shape of RLinf's."""

import re
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from etude.cli.rlinf import convert
from etude.cli.rlinf.hydra import Unresolved, compose
from etude.cli.rlinf.translation import translate
from etude.core.config import fields
from etude.core.errors import InputError
from etude.core.recipe import read_recipe
from etude.run.job import Job

PAGE = Path(__file__).parents[2] / "docs" / "coming-from.md"
ROBOT = {
    "runner.task_type": "embodied",
    "runner.max_epochs": 70,
    "algorithm.adv_type": "gae",
    "algorithm.loss_type": "actor_critic",
    "algorithm.reward_type": "chunk_level",
    "algorithm.logprob_type": "token_level",
    "algorithm.gamma": 0.81,
    "env.train.env_type": "libero",
    "env.train.task_suite_name": "libero_goal",
    "env.train.total_num_envs": 12,
    "env.train.rollout_epoch": 3,
    "env.train.max_episode_steps": 40,
    "env.train.max_steps_per_rollout_epoch": 40,
    "env.train.auto_reset": False,
    "actor.global_batch_size": 24,
    "actor.optim.lr": 3e-5,
    "actor.model.model_type": "openpi",
    "actor.model.model_path": "/path/to/it",
    "actor.model.num_action_chunks": 2,
    "actor.model.openpi.config_name": "pi05_libero",
    "actor.model.openpi.train_expert_only": True,
    "actor.model.openpi.value_after_vlm": True,
}
GROUPS = {key: value for key, value in ROBOT.items() if "openpi" not in key} | {
    "algorithm.adv_type": "grpo",
    "algorithm.loss_type": "actor",
    "algorithm.group_size": 4,
    "algorithm.filter_rewards": True,
    "algorithm.rewards_lower_bound": 1,
    "algorithm.rewards_upper_bound": 5,
    "env.train.reward_coef": 4,
    "actor.model.model_type": "openvla_oft",
    "actor.model.num_images_in_input": 1,
    "rollout.sampling_params.temperature_train": 1.3,
}
PLATES = {key: value for key, value in ROBOT.items() if "suite" not in key} | {
    "algorithm.bootstrap_type": "always",
    "algorithm.entropy_bonus": 0.28,
    "env.train.env_type": "maniskill",
    "env.train.auto_reset": True,
    "env.train.use_rel_reward": True,
    "env.train.init_params.id": "PutOnPlateInScene25Main-v3",
    "env.train.init_params.obs_mode": "rgb+segmentation",
    "env.train.init_params.obj_set": "train",
    "env.train.init_params.sim_config.control_freq": 5,
    "actor.model.action_dim": 7,
    "actor.model.policy_setup": "widowx_bridge",
    "actor.model.openpi.joint_logprob": True,
    "actor.model.openpi.noise_method": "flow_noise",
}
TEXT = {
    "runner.task_type": "reasoning",
    "runner.max_epochs": 3,
    "algorithm.adv_type": "grpo",
    "algorithm.loss_type": "actor",
    "algorithm.group_size": 6,
    "algorithm.n_minibatches": 2,
    "algorithm.loss_agg_func": "token-mean",
    "algorithm.ratio_clip_eps": 0.1,
    "algorithm.clip_ratio_high": 0.3,
    "algorithm.kl_penalty_type": "low_var_kl",
    "algorithm.early_stop_imp_ratio": 4,
    "data.rollout_batch_size": 5,
    "data.train_data_paths": ["sums.jsonl"],
    "reward.reward_type": "math",
    "reward.reward_scale": 2,
    "rollout.model.model_path": "some/model",
    "actor.training_backend": "megatron",
}


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def config(keys):
    nested = OmegaConf.create()
    for key, value in keys.items():
        OmegaConf.update(nested, key, value)
    return write("rlinf.yaml", OmegaConf.to_yaml(nested))


def converted(keys):
    """Return the validated recipe, and the keys that are lost."""
    write("recipe.yaml", convert(file := config(keys)))
    return Job(read_recipe("recipe.yaml"), blank=True).recipe, translate(file).having("lost")


def test_defaults_are_merged_in_order_under_their_packages():
    write("env/cube.yaml", "defaults: [plain]\nsteps: 5\ninner: {limit: '${..steps}'}")
    write("env/plain.yaml", "steps: 1\nseed: 7")
    write("optim/slow.yaml", "lr: 1e-5")
    write("optim/fast.yaml", "lr: 1e-3")
    write("extra/wide.yaml", "# @package _global_\nwidth: 9")
    write("base.yaml", "defaults: [{optim: slow}]\nname: base\nwidth: 1")
    lines = ["base", "env/cube@env.train", "env@env.eval: cube", "_self_", "extra: wide"]
    lines += ["optional gone: x", "none: null", "override optim: fast", "override hydra/log: out"]
    body = "\nname: mine\nwidth: 2\nenv: {train: {steps: 8}}\nhydra: {run: {dir: .}}"
    found = compose(write("top.yaml", "defaults:\n- " + "\n- ".join(lines) + body))
    assert found == {
        "name": "mine",
        "width": 9,
        "optim.lr": 0.001,
        "env.train.steps": 8,
        "env.train.inner.limit": 8,
        "env.train.seed": 7,
        "env.eval.steps": 5,
        "env.eval.inner.limit": 5,
        "env.eval.seed": 7,
    }


def test_the_search_path_is_found_with_or_without_its_variable(monkeypatch):
    write("repo/examples/embodiment/config/model/a.yaml", "size: 1")
    write("elsewhere/config/model/a.yaml", "size: 2")
    text = "defaults: [model/a@actor]\nhydra:\n  searchpath:\n  - file://${oc.env:EMBODIED_PATH}/config"
    file = write("repo/examples/mine/run.yaml", text)
    monkeypatch.delenv("EMBODIED_PATH", raising=False)
    assert compose(file) == {"actor.size": 1}
    monkeypatch.setenv("EMBODIED_PATH", "elsewhere")
    assert compose(file) == {"actor.size": 2}


def test_rlinfs_resolvers_work_and_are_gone_afterwards():
    text = (
        "n: 7\na: ${multiply:${n},2}\nb: ${int_div:${n},2}\nc: ${subtract:${n},2}\nd: ${not:${n}}"
    )
    found = compose(write("a.yaml", text + "\ne: ${eval:'1'}\nf: ${f}\ng: ???\nh: {i: '${h}'}"))
    assert [found[key] for key in "abcd"] == [14, 3, 5, False]
    assert all(isinstance(found[key], Unresolved) for key in ("e", "f", "g", "h.i"))
    assert not OmegaConf.has_resolver("multiply")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [env/gone@env.train]", "env/gone.yaml, which is not in"),
        ("defaults: [a]", "among its own defaults"),
        ("defaults: a", "is not a list"),
        ("defaults: [3]", "no entry of `defaults`"),
        ("defaults: [listed]\nx: {y: 1}", "does not merge"),
        ("x: !!python/object/apply:os.getcwd []", "broken YAML"),
        ("env_type: libero", "no whole config"),
        ("runner: {task_type: embodied}\nalgorithm: {loss_type: embodied_sac}", "recipes sac`"),
    ],
)
def test_what_can_not_be_converted_is_refused_with_its_cause(text, message):
    write("listed.yaml", "x: [1]")
    with pytest.raises(InputError, match=message):
        convert(write("a.yaml", text))


def test_ppo_on_chunks():
    recipe, lost = converted(ROBOT | {"algorithm.clip_ratio_c": 3, "algorithm.kl_beta": 0.1})
    algorithm = recipe.algorithm
    assert not lost and recipe.policy.noisy_steps == "one"
    assert converted(ROBOT | {"actor.optim.value_lr": 6e-4})[0].algorithm.critic_lr_scale == 20
    assert (algorithm.gamma, algorithm.rollout_steps, algorithm.minibatch_size) == (0.9, 120, 24)
    assert (algorithm.bootstrap, algorithm.average) == ("never", "sequence")
    assert algorithm.dual_clip is None and algorithm.logprob_level == "dimension"
    assert (algorithm.weight_decay, algorithm.adam_eps, algorithm.epochs) == (0.01, 1e-8, 1)
    assert (recipe.env.id, recipe.env.states) == ("libero/goal", "official")
    assert (recipe.policy.name, recipe.policy.freeze) == ("pi05", ["backbone"])
    assert recipe.policy.model is None and recipe.train.iterations == 70


def test_asynchronous_ppo_on_actions_with_resets():
    changes = {"algorithm.loss_type": "decoupled_actor_critic", "env.train.auto_reset": True}
    changes |= {"algorithm.staleness_threshold": 2, "algorithm.reward_type": "action_level"}
    recipe, _ = converted(ROBOT | changes)
    algorithm = recipe.algorithm
    assert (algorithm.gamma, algorithm.dual_clip, recipe.train.max_staleness) == (0.81, 3, 2)
    assert (algorithm.bootstrap, algorithm.average) == ("time_limit", "token")
    assert algorithm.importance_cap > 1e9  # RLinf drops nothing unless it is told to
    recipe, _ = converted(ROBOT | changes | {"algorithm.staleness_threshold": None})
    assert recipe.train.max_staleness == 0


def test_grpo_on_chunks():
    keys = {"rollout.sampling_params.top_k": 50, "actor.model.is_lora": True}
    keys |= {"actor.model.lora_rank": 8, "actor.model.lora_path": "/adapter"}
    recipe, lost = converted(GROUPS | keys)
    assert (recipe.policy.top_k, recipe.policy.lora, recipe.policy.lora_from) == (50, 8, "/adapter")
    assert not lost and recipe.env.kwargs["cameras"] == ["agentview"]
    assert (recipe.algorithm.prompts, recipe.algorithm.success_band) == (9, (0.25, 1))
    assert (recipe.policy.temperature, recipe.policy.gripper) == (1.3, "low_opens")


def test_what_a_config_name_stands_for_is_carried():
    pi05 = converted(ROBOT)[0].policy
    pi0 = converted(ROBOT | {"actor.model.openpi.config_name": "pi0_libero"})[0].policy
    assert (pi05.state_in_prompt, pi05.relative_actions, pi0.relative_actions) == (False, 0, 6)


def test_rlinfs_own_task_with_its_reward_for_stages():
    recipe, lost = converted(PLATES)
    assert not lost and recipe.env.id == "maniskill/rlinf.envs.maniskill:PutOnPlateInScene25Main-v3"
    assert recipe.env.kwargs == {
        "cameras": ["3rd_view_camera"],
        "joints_only": True,
        "opens_above": 0.5,
        "options": {"obj_set": "train", "sim_config": {"control_freq": 5}},
        "pay": {
            "is_src_obj_grasped": 0.1,
            "consecutive_grasp": 0.1,
            "success_and_is_src_obj_grasped": 1,
        },
        "pay_change": True,
    }
    assert (recipe.policy.noisy_steps, recipe.algorithm.bootstrap) == ("averaged", "always")


@pytest.mark.parametrize(("level", "weight"), [("token", 0.28), ("action", 0.04), ("chunk", 0.02)])
def test_a_flows_entropy_is_a_mean_over_the_chunk(level, weight):
    recipe = translate(config(PLATES | {"algorithm.logprob_type": f"{level}_level"})).recipe
    assert recipe["algorithm"]["entropy_coef"] == pytest.approx(weight)


@pytest.mark.parametrize(
    ("name", "entries"), [("maniskill-ppo-pi0", 1), ("maniskill-ppo-pi05", 5 * 7)]
)
def test_the_shipped_flows_weigh_the_entropy_as_rlinf_does(name, entries):
    recipe = Job(read_recipe(name), blank=True).recipe
    assert recipe.algorithm.logprob_level == ("dimension" if entries == 1 else "chunk")
    assert recipe.algorithm.entropy_coef * entries == pytest.approx(0.005, rel=0.01)
    assert recipe.policy.noisy_steps == "averaged" and recipe.env.kwargs["pay"]


def test_the_critics_settings_and_the_floor_of_the_rate():
    keys = {"actor.optim.critic_warmup_steps": 30, "env.train.reward_coef": 5}
    keys |= {"actor.optim.lr_scheduler": "cosine", "actor.optim.total_training_steps": 70}
    keys |= {"actor.optim.min_lr_rate": 0.1, "actor.model.openpi.train_expert_only": False}
    recipe, lost = converted(ROBOT | keys)
    algorithm = recipe.algorithm
    assert not lost and recipe.policy.value_gradient
    assert (algorithm.critic_warmup, algorithm.reward_scale, algorithm.lr_floor) == (30, 5, 0.1)
    keys = {"critic.lr_sched.lr_decay_style": "linear", "critic.lr_sched.lr_decay_iters": 90}
    recipe, lost = converted(TEXT | keys | {"algorithm.adv_type": "gae"})
    assert not lost and recipe.algorithm.critic_decay_steps == 90


def test_groots_critic_is_attached_whatever_its_key_says():
    keys = {key: value for key, value in ROBOT.items() if "openpi" not in key}
    keys |= {"actor.model.model_type": "gr00t", "actor.model.embodiment_tag": "libero_franka"}
    keys |= {"actor.model.obs_converter_type": "libero"}
    keys |= {"actor.model.rl_head_config.add_value_head": True}
    recipe, lost = converted(keys | {"actor.model.rl_head_config.detach_critic_input": True})
    assert not lost and recipe.policy.value_gradient and recipe.policy.freeze == ["backbone"]
    assert recipe.env.cameras == {"agentview": "image", "robot0_eye_in_hand": "wrist_image"}


@pytest.mark.parametrize(
    ("changes", "shared"),
    [
        ({}, True),
        ({"env.train.group_size": 1}, False),
        ({"env.train.use_fixed_reset_state_ids": False}, False),
        ({"env.train.env_type": "metaworld"}, False),
    ],
)
def test_a_group_has_one_start_where_rlinf_gives_it_one(changes, shared):
    keys = {"env.train.group_size": 4, "env.train.use_fixed_reset_state_ids": True}
    algorithm = translate(config(GROUPS | keys | changes)).recipe["algorithm"]
    assert algorithm.get("shared_start", True) == shared


def test_an_mlp_becomes_plain_ppo():
    keys = {k: v for k, v in ROBOT.items() if "openpi" not in k and "suite" not in k}
    keys |= {"actor.model.model_type": "mlp_policy", "actor.model.num_action_chunks": 1}
    keys |= {"algorithm.logprob_type": "action_level", "algorithm.bootstrap_type": "always"}
    keys |= {"env.train.env_type": "maniskill", "env.train.auto_reset": True}
    keys |= {"env.train.init_params.id": "PushCube-v1", "env.train.reward_mode": "raw"}
    recipe, lost = converted(keys)
    assert not lost and recipe.env.id == "maniskill/PushCube-v1"
    assert (recipe.algorithm.bootstrap, recipe.algorithm.lr_schedule) == ("always", "constant")
    assert not recipe.algorithm.normalize_reward and recipe.policy.hidden == [256] * 3


def test_grpo_on_text():
    write("sums.jsonl", "{}\n" * 23)
    recipe, lost = converted(TEXT | {"algorithm.kl_beta": 0.02, "algorithm.clip_ratio_c": None})
    algorithm = recipe.algorithm
    assert not lost and recipe.train.iterations == 3 * 4
    assert (algorithm.prompts, algorithm.minibatch_size, algorithm.max_ratio) == (5, 15, 4)
    assert (algorithm.clip, algorithm.clip_high, algorithm.dual_clip) == (0.1, 0.3, None)
    assert (algorithm.kl_coef, algorithm.kl_estimator, algorithm.kl_in) == (0.02, "k3", "loss")
    assert (recipe.reward.scale, recipe.reward.shift) == (4, -2)


@pytest.mark.parametrize(
    ("changes", "average"),
    [
        ({}, "sequence"),
        ({"algorithm.use_valid_token_scale": True}, "token"),
        ({"algorithm.use_valid_token_scale": True, "actor.training_backend": "fsdp"}, "sequence"),
        ({"algorithm.training_batch_size_per_gpu": 8}, "token"),
    ],
)
def test_a_token_mean_is_what_the_micro_batches_make_of_it(changes, average):
    assert translate(config(TEXT | changes)).recipe["algorithm"]["average"] == average


@pytest.mark.parametrize(
    ("base", "key", "value"),
    [
        (ROBOT, "actor.model.openpi.ignore_last", True),
        (ROBOT, "actor.model.openpi.config_name", "pi0_mine"),
        (GROUPS, "env.train.group_size", 2),
        (GROUPS, "rollout.sampling_params.top_p", 0.5),
        (GROUPS, "algorithm.brand_new", 1),
        (GROUPS, "algorithm.group_size", "many"),
        (GROUPS, "actor.optim.lr", "${nowhere}"),
        (TEXT | {"actor.training_backend": "fsdp"}, "algorithm.kl_beta", 0.1),
    ],
)
def test_a_lost_key_is_named_in_the_recipe_and_on_the_terminal(base, key, value, capsys):
    text = convert(config(base | {key: value}))
    assert f"#   {key}=" in text.partition("# Lost")[2].partition("\n#\n")[0]
    assert key in capsys.readouterr().err


def test_placements_stay_text_and_lose_the_components_that_etude_lacks():
    placement = "cluster:\n  component_placement:\n    actor,inference: 1:0\n    critic: all\n"
    file = write("a.yaml", config(TEXT).read_text() + placement)
    assert yaml.safe_load(convert(file))["cluster"] == {"component_placement": {"actor": "1:0"}}


def test_numbers_in_quotes_are_not_repeated_and_the_recipe_is_ascii():
    text = convert(config(ROBOT | {"env.train.rollout_epoch": "3", "actor.model.model_path": "/é"}))
    recipe = yaml.safe_load(text.encode("ascii"))
    assert (recipe["algorithm"]["rollout_steps"], recipe["policy"]["model"]) == (120, "/é")


def test_a_value_can_not_break_out_of_its_comment():
    recipe = yaml.safe_load(convert(config(GROUPS | {"x": "\nseed: 1\u2028seed: 2"})))
    assert "seed" not in recipe


def test_the_page_names_only_keys_that_exist():
    """Each row's last cell is Etude's, as are the keys in the text between the tables."""
    parts = [line.split("|")[-2] if line.startswith("|") else line for line in PAGE.open()]
    sections = "env|data|policy|reward|rollout|algorithm|backend|train|eval|cluster|log|agent"
    named = set(re.findall(rf"`((?:{sections})\.[\w.]+)", "".join(parts)))
    drafts = [read_recipe(name) for name in ("ppo", "sac", "grpo", "agent", "libero-ppo-pi05")]
    drafts += [read_recipe("libero-grpo-oft"), read_recipe("grpo", {"algorithm.name": "ppo"})]
    known = {key for draft in drafts for key, *_ in fields(Job(draft, blank=True).Recipe)}
    assert len(named) > 60
    assert {key for key in named if key not in known and not key.startswith("env.kwargs.")} == set()
