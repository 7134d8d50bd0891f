"""What Etude makes of lerobot's checkpoints without lerobot. tests/families has the rest."""

import json
import sys

import pytest
import torch
from safetensors.torch import load, save_file

from etude.core import registry, skeleton
from etude.core.embodiment import Embodiment, Normalization
from etude.core.errors import DamagedError, InputError
from etude.policies.embodied.families.base import recognise
from etude.policies.embodied.families.lerobot.layout import Layout
from etude.policies.embodied.network import Origin

ROBOT = Embodiment({"front": [8, 8]}, 1, 2)
TYPES = {"smolvla": "smolvla", "pi0_fast": "pi0-fast", "groot": "groot-n1.7", "evo1": "evo1"}
TYPES |= {"molmoact2": "molmoact2", "fastwam": "fastwam"}
TYPES |= {"cosmos3_nano": "cosmos3", "cosmos3_edge": "cosmos3"}
STATISTICS = {
    "observation.state": {"mean": [1], "std": [2], "min": [0], "max": [6], "q01": [1], "q99": [5]},
    "action": {"mean": [0, 1], "std": [3, 4], "min": [-4, 0], "max": [2, 1]}
    | {"q01": [-3, 0], "q99": [1, 1], "mask": [1, 1]},
}


def checkpoint(folder, mode="MEAN_STD", step=None, action=None, **config):
    inputs = {"observation.images.front": {"type": "VISUAL", "shape": [3, 8, 8]}}
    inputs["observation.state"] = {"type": "STATE", "shape": [1]}
    stated = {"type": "smolvla", "n_action_steps": 3, "num_steps": 7, "input_features": inputs}
    stated |= {"output_features": {"action": {"type": "ACTION", "shape": [2]}}}
    stated |= {"max_state_dim": 4, "max_action_dim": 4}
    scaling = {
        "config": {"norm_map": {"STATE": mode, "ACTION": mode}},
        "state_file": "s.safetensors",
    }
    words = {"config": {}, "artifacts": {"tokenizer_name": "tokenizer"}}
    (folder / "tokenizer").mkdir()
    for name, content in {
        "config.json": stated | config,
        "policy_preprocessor.json": {"steps": [scaling, words, *([step] if step else [])]},
        "policy_postprocessor.json": {"steps": [scaling]},
        "tokenizer/vocab.json": {"a": 0},
    }.items():
        (folder / name).write_text(json.dumps(content))
    known = STATISTICS | {"action": STATISTICS["action"] | (action or {})}
    tensors = {f"{f}.{k}": torch.tensor(x).float() for f in known for k, x in known[f].items()}
    save_file(tensors, folder / "s.safetensors")
    return folder


def build(name, folder, **keys):
    family = registry.find("model", name, "policy.name")
    return family(ROBOT, family.Config(name=name, model=str(folder), **keys), Origin())


@pytest.mark.parametrize(("stated", "name"), TYPES.items())
def test_a_checkpoint_names_its_family_and_others_refuse_it(stated, name, tmp_path):
    keys = recognise(checkpoint(tmp_path, type=stated))
    assert (keys["name"], keys["chunk"]) == (name, 3)
    for other in set(TYPES.values()) - {name}:
        with pytest.raises(InputError, match=f"no {other} checkpoint, but one of {name}"):
            build(other, tmp_path)


@pytest.mark.parametrize("text", ["", "[1]", '{"type": ["act"]}', '{"model_type": "Gr00tN1d6"}'])
def test_a_foreign_folder_is_not_claimed(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    for name in set(TYPES.values()):
        assert registry.find("model", name, "policy.name").stated_keys(tmp_path) is None


@pytest.mark.parametrize(
    ("mode", "action", "expected"),
    [
        ("MEAN_STD", {}, ("mean_std", [1], [2], [0, 1], [3, 4])),
        ("MIN_MAX", {}, ("min_max", [3], [3], [-1, 0.5], [3, 0.5])),
        ("QUANTILES", {}, ("quantile", [3], [2], [-1, 0.5], [2, 0.5])),
        ("QUANTILES", {"mask": [1, 0]}, ("quantile", [3], [2], [-1, 0], [2, 1])),
        ("IDENTITY", {}, ("quantile", [0], [1], [0, 0], [1, 1])),
    ],
)
def test_statistics_by_hand(mode, action, expected, tmp_path):
    layout = Layout.read(checkpoint(tmp_path, mode, action=action))
    kind, *values = vars(layout.statistics(ROBOT)).values()
    assert (kind, *values) == (expected[0], *map(pytest.approx, expected[1:]))
    assert layout.statistics(Embodiment({}, 1, 3)) is None
    assert (layout.statistics(Embodiment({}, 2, 2)) is None) == (mode != "IDENTITY")


@pytest.mark.parametrize("mode", ["MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10", "IDENTITY"])
def test_new_statistics_replace_all_of_the_old(mode, tmp_path):
    scale = Normalization("min_max", [1, 2], [3, 4], [5], [0.5])
    layout = Layout.read(checkpoint(tmp_path, mode)).scaled(scale)
    found = layout.statistics(Embodiment({}, 2, 1))
    assert [*vars(found).values()][1:] == [pytest.approx(x) for x in [*vars(scale).values()][1:]]
    assert "action.mask" not in load(layout.files["s.safetensors"])


def test_a_layout_is_stored_flat_and_is_then_no_checkpoint(tmp_path):
    layout = Layout.read(checkpoint(tmp_path))
    layout.store(stored := tmp_path / "model")
    assert all(path.is_file() for path in stored.iterdir())
    assert Layout.read(stored) == layout
    assert layout.files.keys() == {"s.safetensors", "tokenizer/vocab.json"}
    assert recognise(stored) == {}


@pytest.mark.parametrize(
    "name", ["policy_postprocessor.json", "s.safetensors", "tokenizer/vocab.json"]
)
def test_a_missing_file_is_named(name, tmp_path):
    (checkpoint(tmp_path) / name).unlink()
    with pytest.raises(DamagedError, match=f"lacks '{name.partition('/')[0]}'"):
        build("smolvla", tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("smolvla", {"step": {"class": "theirs.Step"}}, "policy.remote_code=true"),
        ("smolvla", {"step": {"config": {"trust_remote_code": True}}}, "policy.remote_code=true"),
        ("pi0-fast", {"type": "pi0_fast"}, "the FAST tokenizer"),
        ("smolvla", {"adapt_to_pi_aloha": True}, "adapt_to_pi_aloha=true"),
        ("smolvla", {"max_action_dim": 1}, "actions of size 2, and this smolvla model takes 1"),
        ("evo1", {"type": "evo1"}, "lacks 'max_views'"),
        ("smolvla", {}, r"pip install 'lerobot\[smolvla\]==0.7.1'"),
    ],
)
def test_refusals_before_lerobot_runs(name, changes, complaint, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot", None)
    with pytest.raises(InputError, match=complaint):
        build(name, checkpoint(tmp_path, **changes))


def test_sharding_is_refused(tmp_path):
    with skeleton.without_weights(), pytest.raises(InputError, match=r"backend\.name=ddp"):
        build("smolvla", checkpoint(tmp_path))
