"""Every shipped recipe passes `etude check` or says what it lacks, and runs at a tiny size."""

import contextlib
import os
import re
import runpy
import tempfile
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants
from sims.test_franka_sim import arm  # noqa: F401
from sims.test_maniskill import stand_in  # noqa: F401
from support.agents import chat_policy
from support.embodied import POINT
from support.fake_servos import FakeSO101
from support.language import write_rows
from support.robots import CAMERA, Operator
from support.runs import cli, metrics, words
from support.tiny import SIZES, Stock, fitting

import etude
from etude.core.recipe import read_recipe, shipped, to_yaml
from etude.robots.client import Hosted
from etude.run.job import Job
from etude.run.stages.plan import has_stages
from etude.run.stages.run import Stages

ROOT = Path(__file__).parents[1]
ARITHMETIC = " ".join(f"{x}-arithmetic" for x in ("grpo", "dapo", "lora", "ppo", "reinforce"))
LIBERO_PI = "libero-grpo-pi0 libero-grpo-pi05 libero-ppo-pi0 libero-ppo-pi05"
MANISKILL_PI = "maniskill-ppo-pi0 maniskill-ppo-pi05"
MANISKILL_VLA = "maniskill-grpo-oft maniskill-grpo-openvla maniskill-ppo-oft maniskill-ppo-openvla"
MATH = "math-r1-1.5b math-r1-7b math-moonlight"
SMALL_AGENTS = "calc-x-small search-r1-small rstar2-small"
CLASSIC = "ppo-cartpole ppo-halfcheetah ppo-hopper ppo-window"
OFF_POLICY = "crossq-pendulum dqn-cartpole sac-hopper sac-pendulum"
METAWORLD = "dagger-mt10 dsrl-metaworld rlpd-metaworld rlt-metaworld vla-metaworld vla-pixels"
TABLETOP = "mixed-tabletop recap-tabletop steam-tabletop"


def by_recipe(table):
    return {name: value for value, names in table.items() for name in names.split()}


# What `etude check NAME` asks for, with no simulator of its own environment, no hub and no robot.
LACKS = by_recipe(
    {
        "Set env.id|env.id is not set": "ppo sac dqn ddpg td3 collect dagger hg-dagger dsrl "
        "vla-ppo vla-grpo",
        "Set data.path": "grpo agent sft rlpd iql iql-pendulum rlt classifier recap recap-value "
        "steam steam-value world-model pi05-so101 flow-grpo nft sft-diffusion calc-x rstar2 "
        "wideseek-r1 offline-coder",
        "needs data.labels": "cfg",
        "There is no data file|is no file or folder here": f"{MATH} math-moonlight-megatron "
        f"search-r1 vqa-qwen2.5-vl {SMALL_AGENTS} wideseek-small",
        "hub gave no such model": f"{ARITHMETIC} opd-arithmetic online-coder",
        "starts from a pretrained model": "metaworld-grpo-oft metaworld-ppo-pi0 metaworld-ppo-pi05",
        "improves a trained policy": "dsrl-so101",
        "etude doctor --install": f"{LIBERO_PI} libero-grpo-oft sac-pushcube rlpd-franka",
        "etude doctor --install|Cameras need Vulkan": f"{MANISKILL_PI} {MANISKILL_VLA}",
        "follower.json": "so101",
    }
)
COMPLETE = f"{OFF_POLICY} ppo-recall reinforce-cartpole {METAWORLD} {TABLETOP} vla-tabletop "
COMPLETE += "world-tabletop flow-grpo-shapes nft-shapes mujoco-arm hil-serl pi05-rehearsal"

# Each names the recipe, or one whose stages extend it.
RUN_ELSEWHERE = by_recipe(
    {
        "support/runs.py": "ppo",
        "run/test_replay.py": "sac",
        "algorithms/test_recurrent.py": "ppo-recall",
        "algorithms/test_reinforce.py": "reinforce-cartpole",
        "run/test_language.py": f"grpo sft {MATH} vqa-qwen2.5-vl",
        "cluster/test_megatron.py": "math-moonlight-megatron",
        "run/test_agents.py": f"agent {SMALL_AGENTS}",
        "serve/test_online.py": "online-coder offline-coder",
        "sources/test_embodied.py": "vla-ppo vla-grpo dagger hg-dagger",
        "rewards/test_embodied.py": "classifier",
        "run/test_stages.py": "vla-tabletop",
        "run/test_steering.py": "dsrl rlt",
        "run/test_advantages.py": "recap steam recap-value steam-value cfg",
        "run/test_worlds.py": "world-model",
        "run/test_generation.py": "flow-grpo nft sft-diffusion nft-shapes",
        "robots/test_learning.py": "collect pi05-rehearsal pi05-so101 dsrl-so101",
    }
)


def as_it_is(name, stock, request):
    return {}


def a_pendulum(name, stock, request):
    keys = {"env.id": "CartPole-v1" if name == "dqn" else "Pendulum-v1"}
    return keys | ({"data.path": stock.transitions} if name.startswith(("iql", "rlpd")) else {})


def a_small_model(name, stock, request):
    chat_policy().save(Path("model"))
    teacher = {"algorithm.teacher": "teacher"} if name.startswith("opd") else {}
    if teacher:
        other = chat_policy()
        other.model.lm_head.weight.data *= 2
        other.save(Path("teacher"))
    return {"policy.model": "model", **teacher}


def an_agents_world(name, stock, request):
    table = "```markdown\n|a|b|\n|-|-|\n|1|2|\n```" if name == "wideseek-r1" else "7"
    columns = ("question", "result") if name == "calc-x" else ("prompt", "answer")
    rows = (dict(zip(columns, (f"{n}?", table), strict=True)) for n in range(20))
    keys = {"data.path": str(write_rows("rows.jsonl", rows)), "rollout.engine": "builtin"}
    if name in ("search-r1", "wideseek-r1"):
        documents = write_rows("documents.jsonl", [{"title": "Vel", "text": "It lies on the Oru."}])
        keys |= {"agent.search.url": None, "agent.search.path": str(documents)}
    return keys | a_small_model(name, stock, request)


def generated_data(name, stock, request):
    a_small_model(name, stock, request)
    request.getfixturevalue("monkeypatch").setattr("sys.argv", ["", "model"])
    runpy.run_path(str(ROOT / "benchmarks/agent_data.py"))
    return {"stages.warm-up.policy.model": "model", "stages.warm-up.eval.episodes": 0}


def some_successes(name, stock, request):
    return {"stages.tries.collect.expert_share": 0.9}


def _simulated(name):
    """MetaWorld is here. `Point` stands in for the others."""
    if name.startswith("metaworld"):
        return {"env.kwargs.size": 16, "env.max_episode_steps": 5}
    drawn = {"env.states": "random", "eval.states": "held_out"}
    return {"env.id": POINT["env.id"], "env.kwargs": {}} | drawn


def a_small_pi(name, stock, request):
    return _simulated(name) | {"policy.model": stock.pi(name.rpartition("-")[2])}


def a_head_of_tokens(name, stock, request):
    """In place of OpenVLA, which needs its makers' packages. tests/policies checks those keys."""
    return _simulated(name) | {"policy.bins": 8, "policy.channels": [4]}


def maniskills_stand_in(name, stock, request):
    request.getfixturevalue("stand_in")
    return {}


def frankas_stand_in(name, stock, request):
    request.getfixturevalue("arm")
    return {}


def a_patient_robot(name, stock, request):
    keys = {"env.robot.watchdog": 20}
    if name == "hil-serl":
        keys |= {"stages.examples.env.robot.task.linger": 5, "stages.rl.env.max_episode_steps": 10}
        keys |= {"stages.score.env.max_episode_steps": 5, "stages.classifier.data.held_out": 0}
        keys |= {"stages.classifier.eval.episodes": 0, "stages.rl.algorithm.start_steps": 0}
    return keys


def fake_servos(name, stock, request):
    class Approved(Hosted):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            operator = Operator(self.process.pid)
            stack.enter_context(operator.line)
            threading.Thread(target=operator.approves, daemon=True).start()

    stack, monkeypatch = contextlib.ExitStack(), request.getfixturevalue("monkeypatch")
    request.addfinalizer(stack.close)
    monkeypatch.setenv("TMPDIR", sockets := stack.enter_context(tempfile.TemporaryDirectory()))
    monkeypatch.setattr(tempfile, "tempdir", sockets)
    monkeypatch.setattr("etude.envs.robot.Hosted", Approved)
    follower, leader = (stack.enter_context(FakeSO101()) for _ in range(2))
    follower.write_calibration("follower.json"), leader.write_calibration("leader.json")
    robot = {"arms.arm.port": follower.port, "arms.arm.teleop.port": leader.port, "watchdog": 20}
    robot |= {"cameras.front": CAMERA, "cameras.wrist": CAMERA, "task.reset": "scripted"}
    return {"env.max_episode_steps": 5} | {f"env.robot.{key}": x for key, x in robot.items()}


# What takes the place of that which each of the others lacks.
RUN_HERE = by_recipe(
    {
        as_it_is: f"{CLASSIC} {OFF_POLICY} {METAWORLD} {TABLETOP} flow-grpo-shapes",
        some_successes: "world-tabletop",
        a_pendulum: "dqn ddpg td3 rlpd iql iql-pendulum",
        a_small_model: f"{ARITHMETIC} opd-arithmetic",
        an_agents_world: "calc-x rstar2 search-r1 wideseek-r1",
        generated_data: "wideseek-small",
        a_small_pi: f"{LIBERO_PI} {MANISKILL_PI} metaworld-ppo-pi0 metaworld-ppo-pi05",
        a_head_of_tokens: f"libero-grpo-oft metaworld-grpo-oft {MANISKILL_VLA}",
        maniskills_stand_in: "sac-pushcube",
        frankas_stand_in: "rlpd-franka",
        a_patient_robot: "mujoco-arm hil-serl",
        fake_servos: "so101",
    }
)
ONLY_A_ROBOT = ("mujoco-arm", "so101")
LONG, STAGED_AND_LACKING = [pytest.mark.extras, pytest.mark.long], ("calc-x-small", "rlpd-franka")
# A recipe's networks stay its own.
WORK = {key: size for key, size in SIZES.items() if not key.startswith(("policy.", "steering."))}
WORK |= {"collect.episodes": 3, "policy.prompt_tokens": 96, "eval.validation_episodes": 2}


def test_no_shipped_recipe_is_left_out():
    checked = [*LACKS, *COMPLETE.split(), *CLASSIC.split()]  # the last in run/test_check.py
    assert sorted(checked) == sorted([*RUN_HERE, *RUN_ELSEWHERE]) == sorted(shipped())
    for name, file in RUN_ELSEWHERE.items():
        named = set(re.findall(r'"([\w.-]+)"', (ROOT / "tests" / file).read_text()))
        texts = (shipped()[other].read_text() for other in named & shipped().keys())
        assert name in named or any(f"    extends: {name}\n" in text for text in texts), name


@pytest.fixture
def _bare_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("ETUDE_SIMS", str(tmp_path))


def unplugged(name):
    """Keep a check away from whatever this machine has at a recipe's usual ports."""
    values, keys = read_recipe(name).values, {}
    if "agent.search.url" in values:
        keys |= {"agent.search.url": None, "agent.search.path": __file__}
    if name.endswith("so101") and values.get("env.id"):
        keys |= {f"env.robot.arms.arm.{part}": "absent" for part in ("port", "teleop.port")}
        keys |= {f"env.robot.cameras.{camera}": CAMERA for camera in ("front", "wrist")}
    return words(keys)


@pytest.mark.usefixtures("_bare_machine")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=LONG * (name not in STAGED_AND_LACKING)) for name in LACKS]
)
def test_check_says_what_is_lacking(name, capsys):
    assert cli("check", name, *unplugged(name)) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert re.search(LACKS[name], said), said
    assert not os.listdir()


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.usefixtures("_bare_machine")
@pytest.mark.parametrize("name", COMPLETE.split())
def test_check_passes(name, capsys):
    assert cli("check", name) == 0, capsys.readouterr()
    assert not os.listdir()


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return Stock(tmp_path_factory.mktemp("stock"))


def with_the_small_network(name):
    settings = read_recipe(name).resolve()
    kept = {k: v for k, v in settings["policy"].items() if k in ("head", "chunk", "temperature")}
    Path("recipe.yaml").write_text(to_yaml(settings | {"policy": {"head": "tokens"} | kept}))
    return "recipe.yaml"


def smaller(draft):
    """Return the keys that shrink a job, or each stage, and where the runs will be."""
    budget = {"train.iterations": 2}
    if not has_stages(draft):
        return fitting(Job(draft, blank=True).settings(), WORK | budget), ["run"]
    stages, keys = Stages(draft, {}, 0, blank=True), {}
    wanted = {"train": "", "collect": ("collect.", "env."), "eval": ("eval.", "env.")}
    for stage in stages.stages:
        held = {"data.held_out": 1} if "data.path" in stage.references() else {}
        own = fitting(stages._checked(stage).settings(), WORK | budget | held)
        own = {k: v for k, v in own.items() if k.startswith(wanted.get(stage.job, ()))}
        keys |= {f"stages.{stage.name}.{key}": value for key, value in own.items()}
    return keys, [f"run/stages/{stage.name}" for stage in stages.stages if stage.job == "train"]


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.parametrize("name", RUN_HERE)
def test_it_runs_at_a_tiny_size(name, stock, request):
    keys = RUN_HERE[name](name, stock, request) | {"out": "run"}
    if name in ONLY_A_ROBOT:
        assert etude.collect(name, keys | {"collect.episodes": 1}).summary["frames"] > 1
        return
    recipe = with_the_small_network(name) if RUN_HERE[name] is a_head_of_tokens else name
    sizes, runs = smaller(read_recipe(recipe, keys))
    assert etude.train(recipe, sizes | keys).finished
    for run in runs:
        assert len(metrics(run)) == 2 and Path(run, "model/etude.json").is_file()
    assert etude.load("run") is not None
