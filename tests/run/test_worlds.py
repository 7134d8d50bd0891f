"""World models: what they learn from, and how they stand in for a simulator."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.embodied import QUIET, collect, train
from support.worlds import save_wan

import etude
from etude.core import seeds
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.data.clips import Clips
from etude.data.recordings import Recordings, RecordingsConfig
from etude.envs.embodied import conformance
from etude.envs.embodied.factory import SceneConfig
from etude.run.tasks.embodied.imagined import ImaginedFactory


@pytest.fixture(scope="module")
def tries(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("tries") / "data")
    keys = {"collect.episodes": 60, "collect.closing_frame": True, "out": folder}
    collect(keys | {"teleop.name": "support.worlds:Wanderer"})
    return folder


@pytest.fixture(scope="module")
def world(tries, tmp_path_factory):
    keys = {"data.path": tries, "policy.hidden": [48], "policy.window": 4, "policy.chunk": 2}
    keys |= {"algorithm.lr": 1e-2, "algorithm.lr_schedule": "linear", "train.epochs": 50}
    out = str(tmp_path_factory.mktemp("world") / "run")
    return etude.train("world-model", keys | {"algorithm.minibatch_size": 48, "out": out})


@pytest.fixture
def inside(world, tries):
    return {"env.id": "world", "env.world.model": str(world.out), "env.world.data": tries}


def scenes(model, data, **keys):
    config = SceneConfig(id="world", world={"model": str(model), "data": data, **keys})
    return ImaginedFactory(config).simulator


@pytest.mark.parametrize("buffer_mb", [512, 0])
def test_a_clip_stays_inside_its_episode(tries, buffer_mb):
    config = RecordingsConfig(path=tries, held_out=0).model_copy(update={"buffer_mb": buffer_mb})
    recordings = Recordings(config)
    batch = Clips(recordings, 3, 2, seed=0).take(range(recordings.frames("train")))
    expected = []
    for episode in recordings.splits["train"]:
        table = recordings.dataset.table(episode, {"observation.state", "next.success"})
        xs, won = table["observation.state"][:, 0], table["next.success"].any()
        last = len(xs) - 1
        for now in range(len(xs)):
            times = [min(max(now + offset, 0), last) for offset in range(-2, 3)]
            flags = [[t == last and f for t in times[3:]] for f in (last < 8, won)]
            expected.append((xs[times].tolist(), [now < last, now + 1 < last], *flags))
    obs, order = batch["obs"], batch["frame"].argsort()
    found = (x[order].tolist() for x in (obs["state"][..., 0], batch["mask"]))
    flags = (obs[flag][order].tolist() for flag in ("ended", "success"))
    assert list(zip(*found, *flags, strict=True)) == expected
    assert obs["images"]["front"].shape[1:] == (5, 8, 8, 3)


def test_it_learns_what_actions_do(world):
    scores = world.summary["eval"]
    assert scores["image_error"] < 0.7 * scores["still_error"]
    assert scores["state_error"] < 0.1
    assert (world.out / "episode.gif").stat().st_size
    image = np.zeros((8, 8, 3), np.uint8)
    image[:, 4] = 255
    obs = {"images": {"front": image}, "state": [0.0], "instruction": "go right"}
    model = etude.load(world.out)
    right, left = (model.predict(obs | {"actions": [[way, 0]] * 3}) for way in (0.8, -0.8))
    np.testing.assert_allclose(right["state"][:2, 0], [0.4, 0.8], atol=0.1)
    assert right["ended"].tolist() == left["ended"].tolist() == [False, False, True]
    assert (right["success"][-1], left["success"][-1]) == (True, False)
    with pytest.raises(InputError, match="obs\\['actions'\\]"):
        model.predict(obs)


def test_a_policy_that_learns_only_inside_does_better_outside(inside):
    # With less noise or smaller groups, many seeds settle on one wall before they find the other.
    keys = {"policy.noise_level": 1.0, "algorithm.prompts": 16, "algorithm.group_size": 8}
    keys |= {"algorithm.lr": 5e-3, "algorithm.minibatch_size": 64, "train.iterations": 12}
    result = train("vla-grpo", inside | keys | {"eval.video": True})
    assert (result.out / "episode.gif").stat().st_size
    truth = {"env.id": "support.embodied:Point", "eval.episodes": 40}
    assert etude.evaluate(result.out, truth)["success"] >= 0.9


def test_it_conforms_and_evaluations_start_where_training_does_not(world, tries):
    build = scenes(world.out, tries, keyframes=0.5, held_out=9)
    for check in (conformance.spaces, conformance.seeding, conformance.groups, conformance.endings):
        assert check(build(2)) is None
    env, recordings = build(200), build(1).starts.recordings

    def started(split):
        chosen = np.array([seeds.episode_seed(0, split, 0, n) for n in range(200)])
        return env.start(np.arange(200), chosen, 0 * chosen)["obs"]["state"][:, 0].tolist()

    def firsts(split):
        return {
            recordings.read(e, 0, 1, 1)["obs"]["state"].item() for e in recordings.splits[split]
        }

    assert set(started("test")) == firsts("test")
    assert not set(started("train")) & firsts("test")
    assert 0.5 < np.mean([x in firsts("train") for x in started("train")[:60]]) < 0.85


def test_a_resumed_run_is_the_unbroken_one(inside):
    keys = inside | {"algorithm.lr_schedule": "constant"}
    whole = train("vla-ppo", keys | {"out": "whole"})
    train("vla-ppo", keys | {"train.iterations": 1})
    weights = (
        load_file(r.out / "model/model.safetensors") for r in (whole, train("vla-ppo", keys))
    )
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_model_that_has_seen_no_success_does_not_pose_as_a_reward(capsys):
    collect({"collect.episodes": 4})
    keys = {"data.path": "data", "train.iterations": 1, "policy.hidden": [4], "out": "world"}
    assert "same_outcome" not in etude.train("world-model", keys).summary["eval"]
    assert "closing_frame" in capsys.readouterr().err
    with pytest.raises(InputError, match="gives no reward"):
        train("vla-grpo", {"env.id": "world", "env.world.model": "world", "env.world.data": "data"})


def test_what_cannot_work_is_refused(inside, world, demos):
    policy = str(train("sft", {"data.path": demos, "out": "policy", "train.iterations": 1}).out)
    for changes, words in (
        ({"env.world.data": None}, "needs env.world.model"),
        ({"env.world.model": policy}, "is no world model"),
        ({"env.id": "support.embodied:Point"}, "Set env.id=world"),
        ({"env.workers": 1}, "takes no env.workers"),
        ({"env.world.held_out": 0}, "left to start a test episode"),
        ({"policy.model": str(world.out)}, "world model"),
    ):
        with pytest.raises(InputError, match=words):
            train("vla-grpo", inside | changes)
    assert not Path("run").exists()


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return save_wan(tmp_path_factory.mktemp("wan"))


def wan_keys(wan, tries):
    keys = {"policy.name": "wan-world", "policy.model": str(wan), "data.path": tries}
    keys |= {"policy.chunk": 4, "policy.flow_steps": 2, "algorithm.minibatch_size": 8}
    return QUIET | keys | {"algorithm.examples": 8, "eval.episodes": 1, "out": "world"}


@pytest.mark.extras
def test_a_small_wan_is_an_environment_under_grpo(wan, tries):
    world = etude.train("world-model", wan_keys(wan, tries) | {"policy.lora": 2})
    keys = {"env.id": "world", "env.world.model": str(world.out), "env.world.data": tries}
    keys |= {"policy.chunk": 4, "train.iterations": 2, "algorithm.prompts": 2}
    with pytest.raises(InputError, match="gives no reward"):
        train("vla-grpo", keys)
    seen = []

    def every_other(obs):
        seen.append(obs["images"]["front"])
        return len(seen) % 2

    result = train("vla-grpo", keys, reward=every_other)
    assert result.summary["eval"]["success"] == 0.5
    assert json.loads((result.out / "metrics.jsonl").read_text().split("\n")[0])["grad_norm"] > 0
    assert len({image.tobytes() for image in seen}) > 2


@pytest.mark.extras
def test_wan_is_trained_toward_the_velocity_that_it_samples_with(wan, tries, monkeypatch):
    """With the exact velocity toward a clip, the loss is 0, and sampling gives that clip."""
    model = etude.load(etude.train("world-model", wan_keys(wan, tries) | {"algorithm.lr": 0}).out)
    network, rng = model.network, Rng(torch.arange(2))
    images = torch.randint(256, (2, 9, 8, 8, 3), dtype=torch.uint8)
    past, future = (
        {"images": {"front": x}, "state": x[..., 0, 0, :1] * 0.0} for x in images.split(5, 1)
    )
    actions, clean = torch.randn(2, 4, 2), network._latents(past, future)
    assert not torch.equal(
        *(
            network.imagine(past, a, Rng(rng.keys))["images"]["front"]
            for a in (actions, -9 * actions)
        )
    )

    def exact(x, times, _):
        t = times.view(2, 3, -1)[..., :1] / 1000
        assert (t[:, :2] == 0).all() and (t[:, 2] > 0).all()
        torch.testing.assert_close(x[:, :, :2], clean[:, :, :2])
        return type("Output", (), {"sample": (x - clean) / t[:, None, 2:, :, None]})

    monkeypatch.setattr(network.backbone, "forward", exact)
    assert network.error(past, actions, future, rng).abs().max() < 1e-6
    known = network._latents(past)
    torch.testing.assert_close(network.denoised(known, torch.randn(2, 4, 1, 2, 2), actions), clean)


@pytest.mark.extras
def test_a_video_model_that_does_not_fit_is_refused(wan, tries, tmp_path):
    broken = save_wan(tmp_path / "broken")
    file = broken / "transformer/diffusion_pytorch_model.safetensors"
    tensors = load_file(file)
    save_file({"stray": tensors.pop("proj_out.bias").clone()} | tensors, file)
    for changes, words in (
        ({"policy.model": str(broken)}, "lacks proj_out.bias, and has no place for stray"),
        ({"policy.model": str(wan / "vae")}, "needs a WanTransformer3DModel"),
        ({"policy.name": "opensora"}, "model-00001.safetensors"),
        ({"policy.chunk": 3}, "multiple of 4"),
        ({"data.image_size": [12, 12]}, "sides that 8 divides"),
    ):
        with pytest.raises(InputError, match=words):
            etude.train("world-model", wan_keys(wan, tries) | changes)
