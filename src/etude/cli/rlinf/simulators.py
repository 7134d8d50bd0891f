"""Rules for `env.train`, by its `env_type`."""

from etude.cli.rlinf.embodied import has_critic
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
    lost,
    only,
    to,
    when,
)
from etude.sims.metaworld_tasks import SUITES

_ENV, _INIT = "env.train", "env.train.init_params"
_LIBERO = {f"libero_{name}": f"libero/{name}" for name in ("spatial", "object", "goal", "10", "90")}
_LIBERO["libero_130"] = "libero/spatial,object,goal,10,90"
_ML45_TEST = ["bin-picking-v3", "box-close-v3", "hand-insert-v3", "door-lock-v3", "door-unlock-v3"]
_METAWORLD = {
    "metaworld_50": "metaworld/MT50",
    "metaworld_45_ind": "metaworld/" + ",".join(t for t in SUITES["MT50"] if t not in _ML45_TEST),
    "metaworld_45_ood": "metaworld/" + ",".join(_ML45_TEST),
}
_OWN_TASKS = (  # how the ids begin that RLinf registers itself
    *("PutOnPlateInScene25", "PandaPutOnPlateInScene25", "PutCarrotOnPlateInScene-v2"),
    "PickCube3View",
)
_STAGES = {"is_src_obj_grasped": 0.1, "consecutive_grasp": 0.1, "success_and_is_src_obj_grasped": 1}


def _square(width: str) -> Rule:
    def size(height: int, keys: Keys) -> Verdict:
        same = height == keys[width]
        return carried({"env.kwargs.size": height}) if same else lost("images are square")

    return size


def _maniskill_task(name: str, _: Keys) -> Verdict:
    if not name.startswith(_OWN_TASKS):
        return carried({"env.id": f"maniskill/{name}"})
    return carried(
        {"env.id": f"maniskill/rlinf.envs.maniskill:{name}"},
        "the task is RLinf's own: set env.python to the Python that has RLinf and its assets",
    )


def _maniskill_cameras(mode: str, keys: Keys) -> Verdict:
    if mode == "state":
        return carried({"env.kwargs.cameras": []})
    if keys.get(f"{_ENV}.wrap_obs_mode", "default") != "default":
        return lost("name the task's cameras in env.kwargs.cameras")
    return carried({"env.kwargs.cameras": ["3rd_view_camera"], "env.kwargs.joints_only": True})


def _maniskill_reward(mode: str, _: Keys) -> Verdict:
    if mode == "raw":
        return SHARED
    return carried({"env.kwargs.pay": {"success": 1} if mode == "only_success" else _STAGES})


def _option(name: str) -> Rule:
    """RLinf hands these to the task's class as they are."""
    return to(f"env.kwargs.options.{name}")


def _success_pays(amount: float, _: Keys) -> Verdict:
    return SHARED if amount == 1 else carried({"algorithm.reward_scale": amount})


def _sees(keys: Keys) -> bool:
    return bool(keys[f"{_INIT}.obs_mode"] != "state")


_PAID_FOR_SUCCESS = {
    # An episode ends at its success, so the change of the reward is the reward.
    f"{_ENV}.use_rel_reward": UNUSED,
    # GRPO's advantages are the same at any scale.
    f"{_ENV}.reward_coef": when(has_critic, _success_pays, SHARED),
    f"{_INIT}.camera_heights": _square(f"{_INIT}.camera_widths"),
    f"{_INIT}.camera_widths": SHARED,
}
_OPTIONS = ["obj_set", "use_multiple_plates", "use_sparse_reward"]
_OPTIONS += ["sim_config.sim_freq", "sim_config.control_freq"]

SIMULATORS = {
    "libero": Part(
        _PAID_FOR_SUCCESS
        | {
            f"{_ENV}.env_type": carried(
                {"env.states": "official", "eval.states": "official", "env.kwargs.settle": 15}
            ),
            f"{_ENV}.task_suite_name": choice("env.id", _LIBERO),
            f"{_ENV}.reset_gripper_open": to("env.kwargs.open_gripper"),
            f"{_ENV}.use_step_penalty": only(False, why="a step costs nothing"),
            f"{_ENV}.specific_reset_id": only(None, why="every official state is a start"),
            f"{_ENV}.perturbation_suffix": lost("set env.id to libero-plus/... or libero-pro/..."),
        }
    ),
    "metaworld": Part(
        _PAID_FOR_SUCCESS
        | {
            f"{_ENV}.env_type": carried(
                {"env.kwargs.cameras": ["corner2"]}, "the instructions are worded otherwise"
            ),
            f"{_ENV}.task_suite_name": choice("env.id", _METAWORLD),
        }
    ),
    "maniskill": Part(
        {
            f"{_ENV}.{{env_type,wrap_obs_mode}}": SHARED,
            f"{_ENV}.reward_mode": _maniskill_reward,
            f"{_ENV}.use_rel_reward": to("env.kwargs.pay_change"),
            f"{_ENV}.ignore_terminations": to("env.kwargs.ignore_terminations"),
            f"{_ENV}.use_full_state": when(_sees, only(False, why="cameras hide such state")),
            f"{_INIT}.id": _maniskill_task,
            f"{_INIT}.obs_mode": _maniskill_cameras,
            f"{_INIT}.control_mode": lambda mode, _: (
                STATED if mode in (None, "None") else carried({"env.kwargs.control_mode": mode})
            ),
            f"{_INIT}.reward_mode": to("env.kwargs.reward"),
            f"{_INIT}.robot_uids": to("env.kwargs.robot"),
            f"{_INIT}.sim_backend": choice("env.kwargs.backend", {"cpu": "cpu", "gpu": "gpu"}),
            **{f"{_INIT}.{name}": _option(name) for name in _OPTIONS},
            f"{_INIT}.sensor_configs.height": _square(f"{_INIT}.sensor_configs.width"),
            f"{_INIT}.sensor_configs.shader_pack": when(
                _sees, _option("sensor_configs.shader_pack")
            ),
            f"{_INIT}.{{sensor_configs.width,max_episode_steps,num_envs}}": SHARED,
            f"{_INIT}.{{render_mode,human_render_camera_configs.*}}": SYSTEM,
        },
        assumed={f"{_ENV}.reward_mode": "default"},
    ),
}
OTHER_SIMULATOR = Part(
    {f"{_ENV}.env_type": lost("set env.id and env.kwargs by docs/simulator-list.md")}
)
