"""lerobot's families against lerobot itself."""

import functools
import itertools
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import checks
from families import lerobot_tiny as tiny
from safetensors.torch import load_file, save_file
from support import embodied
from support.runs import metrics
from typer.testing import CliRunner

import etude
from etude.cli.main import app
from etude.core import registry
from etude.core.embodiment import Embodiment, pack_texts, unpack_texts
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies.embodied import building
from etude.policies.embodied.export import export
from etude.policies.embodied.families.base import recognise
from etude.policies.embodied.network import Origin

pytestmark = pytest.mark.families
each_family = pytest.mark.parametrize("kind", tiny.CONFIGS)
FLOWS = [kind for kind in tiny.CONFIGS if kind != "pi0-fast"]
TWO = ("wrist", "front")  # not in the order of their names


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        tiny.shrink(patch, folder)
        yield folder


@pytest.fixture(scope="module")
def saved(root):
    """Gives a family's checkpoint for `Point`."""
    return functools.cache(lambda kind: tiny.save(kind, root, root / "saved" / kind))


def build(folder, cameras=("front",), sizes=(1, 2), **keys):
    robot = Embodiment({name: [8, 8] for name in sorted(cameras)}, *sizes, fps=10)
    stated = {k: v for k, v in recognise(folder).items() if v is not None}
    family = registry.find("model", stated["name"], "policy.name")
    trust = {"remote_code": stated["name"] == "pi0-fast"}
    config = family.Config(**stated | trust | {"model": str(folder)} | keys)
    scale = family.published(config, robot)
    return building.build(family, config, robot, scale, Origin()).eval()


def observations(cameras=("front",), size=1):
    rng = np.random.default_rng(0)
    images = {
        k: torch.tensor(rng.integers(0, 256, (3, 8, 8, 3), np.uint8)) for k in sorted(cameras)
    }
    texts = torch.from_numpy(pack_texts(["go left", "go right right", "go"]))
    return {
        "images": images,
        "state": torch.tensor([[0.3], [-0.43], [0.97]]).repeat(1, size),
        "instruction": texts,
    }


def noise_for(policy):
    shape = getattr(policy.network.head, "padded", (1, 1))
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def ours(policy, obs):
    if policy.network.kind == "pi0-fast":
        return policy.act(obs, None, None)[0]["chunk"]
    chunk = policy.network.head.decode(policy._percept(obs), noise_for(policy))
    return chunk * policy.action_scale + policy.action_shift


def row_of(obs, row):
    texts, index = unpack_texts(obs["instruction"].numpy())
    images = {
        f"observation.images.{k}": x[row].permute(2, 0, 1) / 255 for k, x in obs["images"].items()
    }
    return images | {"observation.state": obs["state"][row], "task": texts[index[row]]}


def theirs(upstream, policy, obs, start=None):
    """Return what lerobot does with one observation at a time, as on a robot."""
    model, chunks = upstream.policy, []
    for row, noise in enumerate((noise_for(policy) if start is None else start).split(1)):
        batch, given = upstream.pre(row_of(obs, row)), {"noise": noise}
        if policy.network.kind == "cosmos3":
            generate = functools.partial(type(model.model).generate, model.model)
            model.model.generate = functools.partial(generate, noise=cosmos_noise(policy, noise))
        chunks.append(upstream.post(model.predict_action_chunk(batch, **given)))
    return torch.cat(chunks)[:, : policy.chunk]


def cosmos_noise(policy, noise):
    from lerobot.policies.cosmos3.modeling_cosmos3 import FlowState

    shape, actions = policy.network.video, noise[:, : tiny.HORIZON]
    video = noise[:, tiny.HORIZON :].flatten(1)[:, : math.prod(shape)].unflatten(1, shape)
    state = [actions[:, :1]] if policy.network.sizes.use_state else []
    return FlowState(video, torch.cat([*state, actions], 1))


def assert_acts_as(folder, policy, obs):
    actions = ours(policy, obs)
    assert not torch.allclose(actions[0], actions[1], atol=1e-3)
    torch.testing.assert_close(actions, theirs(tiny.opened(folder), policy, obs), atol=1e-4, rtol=0)
    return actions


@each_family
def test_it_acts_as_lerobot_does(kind, root, tmp_path):
    folder = tiny.save(kind, root, tmp_path / "two", TWO)
    assert assert_acts_as(folder, build(folder, TWO), observations(TWO)).std() > 0.01


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("smolvla", {"attention_mode": "self_attn", "add_image_special_tokens": True}),
        ("evo1", {"binarize_gripper": True, "gripper_index": 1, "num_categories": 2}),
        ("groot-n1.7", {"action_decode_transform": "libero"}),
        ("groot-n1.7", {"use_relative_actions": True}),
        ("molmoact2", {"joint_signs": [-1.0], "joint_offsets": [0.2], "train_mode_vlm": "fft"}),
        ("fastwam", {"toggle_action_dimensions": [-1], "sigma_shift": 2.0}),
        (
            "fastwam",
            {
                "lite_kv_fusion": True,
                "retracted_1d_rope": True,
                "action_expert_layers": 1,
                "world_model_only_conditioning": True,
            },
        ),
        (
            "cosmos3",
            {"options": {"edge": True}, "guidance_scale": 2.0, "guidance_interval": (0, 950)},
        ),
    ],
)
def test_a_checkpoints_options_hold_and_survive_an_export(kind, changes, root, tmp_path):
    folder = tiny.save(kind, root, tmp_path / "options", **changes)
    policy, obs = build(folder), observations()
    assert_acts_as(folder, policy, obs)
    (out := tmp_path / "out").mkdir()
    export(policy, "lerobot", out)
    assert_acts_as(out, policy, obs)


@each_family
def test_the_ratio_starts_at_one(kind, saved):
    checks.ratio_starts_at_one(build(saved(kind)).train(), observations())


@each_family
def test_it_overfits_one_batch(kind, saved):
    checks.overfits_one_batch(build(saved(kind)), observations(), steps=40)


@each_family
def test_rl_favours_the_advantaged_action(kind, saved):
    checks.rl_favours_the_advantaged(build(saved(kind)), observations())


@pytest.mark.parametrize("kind", ["smolvla", "evo1", "groot-n1.7", "molmoact2", "fastwam"])
def test_the_loss_is_lerobots(kind, saved, monkeypatch):
    """lerobot is given the time and the noise that Etude drew."""
    policy, obs, upstream = build(saved(kind)), observations(), tiny.opened(saved(kind))
    obs = {"images": {"front": obs["images"]["front"][:1]}} | {
        key: obs[key][:1] for key in ("state", "instruction")
    }
    head, rng = policy.network.head, Rng(keys := torch.tensor([5]))
    t, noise = head.training_time(rng)[0][0], head._source(rng).normal(1, *head.padded)[:, 0]
    actions = torch.linspace(-1, 1, 2 * tiny.HORIZON).view(1, tiny.HORIZON, 2)
    batch, model = upstream.pre(row_of(obs, 0) | {"action": actions}), upstream.policy
    if kind == "smolvla":
        loss = model(batch, noise=noise, time=t)[0]
    elif kind == "molmoact2":
        model.config.num_flow_timesteps = 1
        loss = model._compute_flow_matching_loss_joint_per_layer(
            batch=batch,
            model_inputs=model._model_inputs(batch),
            timesteps=1 - t[None],
            noise=noise[None],
        )[0]
    elif kind == "fastwam":
        monkeypatch.setattr(
            model.model.train_action_scheduler, "sample_training_t", lambda **_: 1000 * t
        )
        monkeypatch.setattr(
            "torch.randn_like", lambda x: noise if x.shape == noise.shape else 0 * x
        )
        loss = model(batch)[1]["loss_action"]
    elif kind == "evo1":
        monkeypatch.setattr("lerobot.policies.evo1.flow_matching.sample_beta", lambda *_: 1 - t)
        monkeypatch.setattr(
            "lerobot.policies.evo1.flow_matching.sample_noise", lambda *_, **__: noise
        )
        loss = model(batch)[0]
    else:
        rest = 0, 0, 0, head.padded[0] - tiny.HORIZON  # NVIDIA's checkpoints state this padding
        batch |= {
            key: torch.nn.functional.pad(batch[key], rest) for key in ("action", "action_mask")
        }
        monkeypatch.setattr(model._groot_model.action_head, "sample_time", lambda *_, **__: 1 - t)
        monkeypatch.setattr(
            "lerobot.policies.groot.groot_n1_7.sample_noise", lambda *_, **__: noise
        )
        loss = model(batch)[0]
    assert policy.imitate(obs, actions, keys).mean().item() == pytest.approx(float(loss), rel=1e-4)


@pytest.mark.parametrize("kind", ["evo1", "fastwam", "cosmos3"])
def test_training_times_are_spread_as_lerobots(kind, saved):
    network, count = build(saved(kind)).network, 20_000
    torch.manual_seed(0)
    if kind == "evo1":
        expected = torch.distributions.Beta(2.0, 2.0).sample((count,)).clamp(0.02, 0.98)
    elif kind == "fastwam":
        expected = network.head.scheduler.sample_training_t(count, "cpu", torch.float32) / 1000
    else:
        expected = network.model.model.sample_training_sigmas(count, 32, 32, "cpu")[1]
    found, levels = (
        network.head.training_time(Rng(torch.arange(count)))[0],
        torch.linspace(0.1, 0.9, 9),
    )
    torch.testing.assert_close(found.quantile(levels), expected.quantile(levels), atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", FLOWS[:-1])
def test_without_exploration_a_draw_is_lerobots_flow(kind, saved):
    policy, obs = build(saved(kind), noise_level=0), observations()
    with torch.no_grad():
        drawn = policy.act(obs, None, Rng(torch.arange(3)))[0]
    start = drawn["action"][:, 0]
    assert (start.abs().max() <= 1) == (kind == "evo1")
    expected = theirs(tiny.opened(saved(kind)), policy, obs, start)
    torch.testing.assert_close(drawn["chunk"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("noise", ["sde", "learned"])
def test_a_step_of_an_uneven_grid_by_hand(noise, saved):
    policy, obs = build(saved("fastwam"), flow_noise=noise, noise_range=(0.1, 0.1)), observations()
    checks.ratio_starts_at_one(policy, obs)
    drawn, percept = policy.act(obs, None, Rng(torch.arange(3)))[0], policy._percept(obs)
    chain, grid, expected = drawn["action"], [1, 10 / 11, 5 / 7, 0], 0  # thirds, shifted by 5
    for k, (t, after) in enumerate(itertools.pairwise(grid)):
        x, length = chain[:, k], t - after
        velocity = percept.velocity(x[:, None], torch.full((3, 1), float(t)))[:, 0]
        mean, deviation = x - length * velocity, 0.1
        if noise == "sde":
            deviation = 0.5 * math.sqrt(t / (1 - min(t, grid[1])) * length)
            mean = mean - deviation**2 / (2 * t) * (x + (1 - t) * velocity)
        expected += torch.distributions.Normal(mean, deviation).log_prob(chain[:, k + 1])
    torch.testing.assert_close(drawn["logprob"], expected[:, : tiny.CHUNK], atol=1e-3, rtol=0)


def test_fast_learns_a_chunk_that_lerobot_then_writes(saved, tmp_path):
    policy, obs = build(saved("pi0-fast")), observations()
    scaled = torch.linspace(-0.6, 0.6, 24).view(3, tiny.HORIZON, 2)
    actions = scaled * policy.action_scale + policy.action_shift
    optimizer = torch.optim.Adam(policy.parameters(), 5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        policy.imitate(obs, actions, torch.arange(3)).mean().backward()
        optimizer.step()
    export(policy, "lerobot", tmp_path)
    # A coefficient is rounded to a fifth, and actions are scaled by 0.4 at most.
    torch.testing.assert_close(assert_acts_as(tmp_path, policy, obs), actions, atol=0.08, rtol=0)
    assert (policy.act(obs, None, None)[0]["action"] == -1).any()
    policy.network.head.temperature = 3.0  # so that draws differ, also in length
    checks.ratio_starts_at_one(policy, obs)


@each_family
def test_cached_features_have_one_shape_and_need_only_the_backbone(kind, saved):
    policy, obs = build(saved(kind), freeze=["backbone"]), observations()
    short = obs | {"instruction": torch.from_numpy(pack_texts(["go"] * 3))}
    features, others = (policy.network.perceive(policy._scaled(each)) for each in (obs, short))
    assert policy.caches
    assert {k: x.shape for k, x in features.items()} == {k: x.shape for k, x in others.items()}
    assert all(len(x) == 3 and not x.requires_grad for x in features.values())
    torch.testing.assert_close(ours(policy, policy.digest(obs)), ours(policy, obs))


def test_relative_actions_start_from_their_own_state(root, tmp_path):
    folder = tiny.save("fastwam", root, tmp_path, use_relative_actions=True)
    policy, obs = build(folder, freeze=["backbone"]), observations()
    expected, digested = assert_acts_as(folder, policy, obs), policy.digest(obs)
    policy.digest(obs | {"state": obs["state"] + 1})
    torch.testing.assert_close(ours(policy, digested), expected)


def test_cosmos_reads_a_state_as_its_first_action(root, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "STATE_SIZE", 2)
    folder = tiny.save("cosmos3", root, tmp_path, use_state=True)
    assert_acts_as(folder, build(folder, sizes=(2, 2)), observations(size=2))
    with pytest.raises(InputError, match="states of size 1, and this cosmos3 model takes 2"):
        build(folder)


@each_family
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(kind, saved, tmp_path):
    folder = shutil.copytree(saved(kind), tmp_path / "damaged")
    tensors = load_file(folder / "model.safetensors")
    gone = next(name for name in tensors if "norm" in name and "lora" not in name)
    tensors["model.stranger"] = tensors.pop(gone)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(
        InputError, match=f"lacks .*{gone[-20:]}, and has no place for model.stranger"
    ):
        build(folder)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"chunk": 5}, "predicts 4 actions at a time"),
        ({"sizes": (1, 5)}, "actions of size 5, and this groot-n1.7 model takes 1 to 4"),
        ({"cameras": ("left", "right")}, "with the cameras front, and the robot has left, right"),
        ({"prompt_tokens": 5}, "An instruction is 8 tokens too long"),
    ],
)
def test_what_does_not_fit_is_named(keys, complaint, saved):
    with pytest.raises(InputError, match=complaint):
        ours(build(saved("groot-n1.7"), **keys), observations())


def test_a_base_model_that_is_not_there_is_named(saved, tmp_path):
    folder = shutil.copytree(saved("smolvla"), tmp_path / "moved")
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | {"vlm_model_name": str(tmp_path)}))
    with pytest.raises(InputError, match=f"lerobot can't build policy.model={folder}"):
        build(folder)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("groot-n1.7", {"embodiment_tag": "libero_sim"}), ("molmoact2", {"norm_tag": "point"})],
)
def test_the_makers_own_layout(kind, keys, saved, root, tmp_path):
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies import get_policy_class, make_pre_post_processors

    config, base = PreTrainedConfig.from_pretrained(saved(kind)), root / kind.replace(".", "-")
    vars(config).update(
        keys, pretrained_path=None, num_inference_steps=None, action_decode_transform="libero"
    )
    pre, post = make_pre_post_processors(config)
    upstream = SimpleNamespace(
        policy=get_policy_class(config.type)(config).eval(), pre=pre, post=post
    )
    policy, obs = build(base, chunk=tiny.CHUNK, **keys), observations()
    torch.testing.assert_close(ours(policy, obs), theirs(upstream, policy, obs), atol=1e-4, rtol=0)
    export(policy, "lerobot", tmp_path)
    assert_acts_as(tmp_path, policy, obs)


SMALL = {"eval.episodes": 2, "env.num_envs": 2, "train.iterations": 1, "algorithm.lr": 1e-3}
SFT = SMALL | {"algorithm.examples": 16, "algorithm.minibatch_size": 8, "train.iterations": 2}


@each_family
def test_fine_tuning_then_rl_then_lerobot_opens_the_export(kind, root, demos, tmp_path):
    """The robot has other cameras than the checkpoint, which is gone after fine-tuning."""
    folder = tiny.save(kind, root, tmp_path / "published", ("wrist", "top"))
    trust = {"policy.remote_code": True} if kind == "pi0-fast" else {}
    start = {"policy.model": str(folder), "data.path": demos, "policy.lora": 2, "out": "sft"}
    embodied.train("sft", SFT | trust | start | {"backend.activation_checkpointing": True})
    shutil.rmtree(folder)
    assert all(path.is_file() for path in Path("sft/model").iterdir())
    tuned = etude.load("sft", trust=bool(trust))
    assert any(x.any() for name, x in tuned.named_parameters() if "lora_B" in name)
    frozen = {"policy.model": "sft", "policy.freeze": ["backbone"], "out": "ppo"}
    embodied.train("vla-ppo", SMALL | trust | frozen | {"backend.precision": "bf16"})
    improved, obs = etude.load("ppo", trust=bool(trust)), observations()
    assert metrics("ppo")[0]["grad_norm"] > 0
    for name, policy in (("sft", tuned), ("ppo", improved)):
        command = ["export", name, "--format", "lerobot", "--to", f"{name}-export"]
        assert (
            CliRunner()
            .invoke(app, command + ["--trust"] * bool(trust), catch_exceptions=False)
            .exit_code
            == 0
        )
        actions = assert_acts_as(Path(f"{name}-export"), policy, obs)
    torch.testing.assert_close(ours(build(Path("ppo-export")), obs), actions, atol=1e-4, rtol=0)


@each_family
def test_grpo_and_evaluation_start_from_a_checkpoint(kind, saved):
    trust = {"policy.remote_code": True} if kind == "pi0-fast" else {}
    sizes = {"algorithm.prompts": 2, "algorithm.group_size": 3, "algorithm.kl_coef": 0.1}
    embodied.train("vla-grpo", SMALL | trust | sizes | {"policy.model": str(saved(kind))})
    assert metrics("run")[0]["steps"] >= 6
    scores = etude.evaluate(str(saved(kind)), embodied.POINT | trust | {"eval.episodes": 2})
    assert scores["episodes"] == 2


@pytest.mark.parametrize("kind", ["groot-n1.7", "molmoact2"])
def test_the_makers_layout_is_fine_tuned_for_a_new_robot(kind, saved, root, demos):
    saved(kind)
    embodied.train(
        "sft", SFT | {"policy.model": str(root / kind.replace(".", "-")), "data.path": demos}
    )
    etude.export("run", "lerobot", "export")
    assert_acts_as(Path("export"), etude.load("run"), observations())


def test_fine_tuning_must_drop_conventions(root, demos, tmp_path):
    folder = tiny.save("groot-n1.7", root, tmp_path / "libero", action_decode_transform="libero")
    start = SFT | {"policy.model": str(folder), "data.path": demos}
    with pytest.raises(InputError, match=r"action_decode_transform.*policy.conventions=false"):
        embodied.train("sft", start)
    embodied.train("sft", start | {"policy.conventions": False})
    policy = etude.load("run")
    (out := tmp_path / "out").mkdir()
    export(policy, "lerobot", out)
    assert assert_acts_as(out, policy, observations())[..., 1].abs().min() < 0.9


def test_the_fast_tokenizer_runs_only_if_trusted(saved):
    keys = SMALL | {"policy.model": str(saved("pi0-fast"))}
    with pytest.raises(InputError, match=r"policy\.remote_code=true"):
        embodied.train("vla-ppo", keys)
    embodied.train("vla-ppo", keys | {"policy.remote_code": True})
    with pytest.raises(InputError, match="trust"):
        etude.load("run")
