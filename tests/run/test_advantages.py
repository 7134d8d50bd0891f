"""RECAP and STEAM as a user runs them, on a data set that Etude's collector did not record."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from support.embodied import POINT, SMALL, collect, train
from support.runs import assert_same_run, cli, metrics, stop_after

import etude
from etude.core.embodiment import Embodiment
from etude.data.lerobot import Dataset, Writer
from etude.data.recordings import Recordings, RecordingsConfig
from etude.data.stream import Stream
from etude.run.label import best

FORWARD, STEPS = 0.125, 8
TINY = {"policy.hidden": [32], "policy.chunk": 1, "algorithm.lr": 1e-2, "out": "run"}
TINY |= {"algorithm.examples": 1024, "train.iterations": 1, "eval.video": False}
OWN = {
    "recap": {"stages.value.algorithm.lookahead": 1, "stages.value.policy.bins": 21},
    "steam": {"stages.value.algorithm.stride": 1, "stages.value.policy.bins": 2},
}


def write(folder, episodes=24, seed=0, corrected=False):
    """Walk from 0 to 1. Every third walker does, and the others mostly step back and give up."""
    writer = Writer(Path(folder), Embodiment({}, 1, 1, fps=10), video=False, notes={})
    rng = np.random.default_rng(seed)
    for number in range(episodes):
        good = number % 3 == 0
        action = FORWARD * np.where(good | (rng.random(STEPS) < 0.1), 1, -1)
        state = rng.uniform(0, 0.1) + (0 if good else 0.875) + action.cumsum() - action
        last = np.arange(STEPS) == STEPS - 1
        taken = corrected & ((number == 2) | ((number == 1) & (np.arange(STEPS) < 3)))
        writer.add(
            images={},
            state=state[:, None].astype(np.float32),
            instruction=["walk"] * STEPS,
            action=action[:, None].astype(np.float32),
            columns={"next.success": last & good, "intervention": taken & np.ones(STEPS, bool)},
            notes={},
        )
    return str(folder)


def wander(folder):
    """Step back more often than forward, until 0 loses or 1 wins."""
    writer = Writer(Path(folder), Embodiment({}, 1, 1, fps=10), video=False, notes={})
    rng = np.random.default_rng(0)
    for _ in range(80):
        places = [rng.integers(1, 4)]
        while 0 < places[-1] < 4:
            places.append(places[-1] + rng.choice([-1, 1], p=[0.62, 0.38]))
        state = np.array(places, np.float32)[:, None] / 4
        frames = {"action": np.diff(state, axis=0, append=state[-1:])}
        frames["state"] = state + np.float32(rng.uniform(-0.01, 0.01))
        last = np.arange(len(state)) == len(state) - 2  # a closing frame follows
        columns = {"next.done": last, "next.success": last & (places[-1] == 4)}
        writer.add(
            images={}, instruction=["walk"] * len(state), columns=columns, notes={}, **frames
        )
    return folder


@pytest.fixture(scope="module")
def walks(tmp_path_factory):
    return write(tmp_path_factory.mktemp("walks") / "data", corrected=True)


@pytest.fixture(scope="module")
def finished(walks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recap") / "run"
    etude.train("recap", TINY | {"data.path": walks, "out": str(folder)})
    return folder


def labels(run="run"):
    table = pyarrow.parquet.read_table(Path(run, "stages/labels/labels.parquet"))
    return {name: table[name].to_numpy() for name in table.column_names}


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("recipe", OWN)
def test_the_guided_policy_walks_forward_where_most_of_the_data_steps_back(recipe):
    before = files(wander("data"))
    keys = TINY | OWN[recipe] | {"data.path": "data", "train.iterations": 4}
    stages = etude.train(recipe, keys).summary["stages"]
    assert files("data") == before
    assert stages["value"]["eval"]["loss"] < stages["value"]["eval_before"]["loss"]
    assert etude.evaluate("run/stages/value") == stages["value"]["eval"]
    assert stages["labels"]["positive"] == pytest.approx(0.3, abs=0.04)
    dataset = Dataset("data")
    actions = np.concatenate([dataset.table(e, ["action"])["action"] for e in dataset.lengths])
    assert (actions[labels()["positive"]] > 0).mean() > 0.9
    obs = {"state": np.linspace(0.25, 0.75, 3)[:, None], "instruction": "walk"}
    assert etude.load("run").predict(obs).mean() > FORWARD / 2
    assert etude.load("run/stages/cloning").predict(obs).mean() < 0


def test_demonstrations_and_corrections_are_a_pool_of_their_own(walks):
    keys = {"data.path": walks, "label.demonstrations": ["4-5"], "label.share": 0}
    etude.train("recap", TINY | keys)
    found = labels()
    marked = zip(
        *(found[n][found["positive"]] for n in ("episode_index", "frame_index")), strict=True
    )
    corrections = [(1, 0), (1, 1), (1, 2)]  # and not episode 2, which a person drove throughout
    assert list(marked) == corrections + [(e, frame) for e in (4, 5) for frame in range(STEPS)]
    assert best(np.array([3.0, 1, 2, 2, 0]), 0.4).tolist() == [True, False, True, True, False]


def test_labels_change_only_when_asked_and_the_old_ones_are_kept(walks, finished):
    shutil.copytree(finished, "run")
    keys, old = TINY | {"data.path": walks, "label.share": 0.5}, labels()["positive"]
    with pytest.raises(etude.InputError, match=r"(?s)stage 'labels'.*share was 0.3 and is now 0.5"):
        etude.train("recap", keys)
    Path("run/stages/labels/notes.txt").write_text("mine")
    with pytest.raises(etude.InputError, match=r"(?s)stage 'guided'.*labelling has changed"):
        etude.train("recap", keys | {"stages.labels.train.allow_changes": True})
    kept = pyarrow.parquet.read_table("run/stages/labels.old-1/labels.parquet")["positive"]
    assert np.array_equal(kept, old) and labels()["positive"].sum() > old.sum()
    assert Path("run/stages/labels.old-1/notes.txt").read_text() == "mine"


def test_a_value_model_labels_no_data_without_outcomes(walks, finished):
    shutil.copytree(finished, "run", ignore=shutil.ignore_patterns("labels"))
    with pytest.raises(etude.InputError, match=r"stage 'labels'.*needs the column 'won'"):
        etude.train("recap", TINY | {"data.path": walks, "stages.labels.data.success_key": "won"})


def test_its_stored_recipe_repeats_it(finished):
    assert cli("train", finished / "config.yaml", "out=again") == 0
    assert_same_run(finished, "again")


def test_labels_of_other_episodes_or_of_a_later_format_are_refused(walks, finished):
    keys = TINY | {"data.labels": shutil.copytree(finished / "stages/labels", "labels")}
    with pytest.raises(etude.InputError, match="is of another episode"):
        etude.train("cfg", keys | {"data.path": write("other", 3, seed=1)})
    with pytest.raises(etude.InputError, match="has no episode 2"):
        etude.train("cfg", keys | {"data.path": write("more", 28)})
    manifest = json.loads(Path("labels/labels.json").read_text())
    Path("labels/labels.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(etude.InputError, match="Upgrade Etude"):
        etude.train("cfg", keys | {"data.path": walks})


@pytest.mark.parametrize(
    ("recipe", "keys", "words"),
    [
        ("recap", {"data.path": None}, "Set data.path"),
        ("recap", {"stages.labels.policy.model": None}, "stage 'labels'.*needs policy.model"),
        ("recap", {"stages.guided.policy.head": "tokens"}, "policy.head=flow"),
        ("recap", {"data.success_key": "won"}, "RECAP needs the column 'won'"),
        ("recap", {"data.episodes": ["1-2"]}, "no episode of .* succeeds"),
        ("steam", {"stages.value.algorithm.stride": 5}, "policy.bins=10"),
        ("recap-value", {"policy.head": "flow"}, "policy.head=value"),
        ("sft", {"policy.head": "offsets"}, "does not act"),
        ("sft", {"policy.head": "tokens", "policy.guidance": 1}, "steers a flow"),
        ("sft", {"data.labels": "labels"}, "recipe cfg"),
        ("cfg", {}, "needs data.labels"),
        ("cfg", {"data.labels": "nowhere"}, "holds no labels.json"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(walks, recipe, keys, words):
    with pytest.raises(etude.InputError, match=words):
        etude.train(recipe, TINY | {"data.path": walks} | keys)
    assert not Path("run").exists()


@pytest.mark.parametrize("buffer_mb", [1, 512])
def test_a_pair_is_of_one_episode_and_as_far_apart_as_it_says(buffer_mb):
    writer = Writer(Path("data"), Embodiment({}, 2000, 1, fps=10), video=False, notes={})
    for number, length in enumerate([45, 1, 20]):
        state = np.arange(length, dtype=np.float32)[:, None].repeat(2000, 1) + 100 * number
        frames = {"state": state, "action": state[:, :1], "instruction": [""] * length}
        writer.add(images={}, columns={}, notes={}, **frames)
    recordings = Recordings(RecordingsConfig(path="data", held_out=0, buffer_mb=buffer_mb))
    recordings.annotate = recordings.outcomes
    stream = Stream(recordings, 1, seed=0, stride=3)
    assert (stream.room < stream.frames) == (buffer_mb == 1)
    batch = stream.take(range(3 * 66))
    first, later = (batch[key]["state"][:, 0].long() for key in ("obs", "later"))
    assert torch.equal(later - first, batch["offset"]) and torch.equal(later // 100, first // 100)
    assert batch["frame"].bincount().tolist() == [3] * 66
    assert set(batch["offset"].tolist()) == {0, 1, 2, 3}
    assert set(first[batch["offset"] == 0].tolist()) == {44, 100, 219}


@pytest.mark.parametrize("keys", [{"data.shift": 0.2}, {"policy.freeze": ["backbone"]}])
def test_an_ensemble_on_images_resumes_to_the_same_weights(demos, keys):
    keys = keys | SMALL | {"data.path": demos, "train.iterations": 3}
    keys |= {"algorithm.stride": 2, "policy.bins": 4}
    etude.train("steam-value", keys | {"out": "unbroken", "policy.cache_features": False})
    etude.train("steam-value", keys | {"out": "run"}, callbacks=stop_after(1))
    etude.train("steam-value", keys | {"out": "run"})
    assert_same_run("run", "unbroken")
    assert {finding.status for finding in etude.check("steam-value", keys)} <= {"ok", "note"}


def test_the_expert_plays_a_share_of_the_episodes(demos):
    train("sft", {"data.path": demos, "algorithm.lr": 0, "train.iterations": 1})
    collect({"policy.model": "run", "collect.expert_share": 0.5, "collect.episodes": 20})
    dataset = Dataset("data")
    like = [np.isclose(abs(dataset.table(e, ["action"])["action"][:, 0]), 0.8) for e in range(20)]
    assert 5 <= sum(steps.all() for steps in like) == sum(steps.any() for steps in like) <= 15
    with pytest.raises(etude.InputError, match=r"expert_share was 0\.5 and is now 0"):
        collect({"policy.model": "run"})


def test_a_guided_policy_is_reinforced_as_it_acts(demos):
    keys = SMALL | {"data.path": demos, "train.iterations": 1, "out": "recap"}
    etude.train("recap", keys | {"stages.guided.policy.guidance": 2})
    one_step = {"algorithm.minibatch_size": None, "algorithm.epochs": 1, "train.iterations": 1}
    train("vla-ppo", POINT | one_step | {"policy.model": "recap"})
    assert etude.load("run").config.guidance == 2 and metrics()[0]["approx_kl"] < 1e-6
