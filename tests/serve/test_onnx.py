import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st
from support.deployed import MIXED, TORQUES, VECTOR, control, embodied, recurrent, seen_by, steered
from support.embodied import HEADS
from support.runs import cli

import etude
from etude.core.embodiment import Embodiment, pack_texts
from etude.core.tree import tree_map, walk
from etude.policies.actor_critic import ActorCritic
from etude.policies.embodied.pixels import Pixels
from etude.policies.embodied.readout import Words
from etude.policies.onnx.pixels import ScaledPixels
from etude.policies.onnx.words import HashedWords

TEXTS = ["Put the RED block, please.", "", "stell den Würfel auf's Maß ΐ 积木", "x " * 128]
ALONE = """
import json, sys
sys.modules["etude"] = sys.modules["torch"] = None
import numpy as np, onnxruntime

described, given = json.load(open("out/policy.json")), dict(np.load("inputs.npz"))
session, actions = onnxruntime.InferenceSession("out/policy.onnx"), []
if "instruction" in given:
    size = described["inputs"]["instruction"]["shape"][1]
    given["instruction"] = [list(x.encode().ljust(size, bytes(1))) for x in given["instruction"]]
if "memory" in described["inputs"]:
    given["memory"] = [described["initial_memory"]] * 4
given = {name: np.array(given[name], x["dtype"]) for name, x in described["inputs"].items()}
for step in range(2):
    action, *memory = session.run(list(described["outputs"]), given)
    actions.append(action)
    given |= dict(zip(["memory"], memory))
np.save("outputs.npy", actions)
"""


@pytest.fixture(autouse=True)
def _onnxruntime_reports_to_nobody(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


def assert_exports(model):
    """Return the description, once two steps on four observations match without Etude."""
    assert cli("export", model, "--format", "onnx", "--to", "out") == 0
    policy = etude.load(model)
    if space := getattr(policy, "observation_space", None):
        space.seed(0)
        seen, root = [space.sample() for _ in TEXTS], ("observation",)
    else:
        seen, root = [seen_by(policy.embodiment, *pair) for pair in enumerate(TEXTS)], ()
    obs = tree_map(lambda *rows: np.stack(rows), *seen)
    np.savez("inputs.npz", **{"/".join(map(str, path)): x for path, x in walk(obs, root)})
    subprocess.run([sys.executable, "-c", ALONE], check=True)
    found, wanted = np.load("outputs.npy"), np.stack([policy.predict(obs) for _ in range(2)])
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0, strict=True)
    assert str(Path(etude.__file__).parent).encode() not in Path("out/policy.onnx").read_bytes()
    return json.loads(Path("out/policy.json").read_text())


@pytest.fixture(scope="module")
def readers():
    words = Words(4)
    return words, HashedWords(words.embedding, 64)


@given(texts=st.lists(st.text(max_size=16) | st.text("aZ_9 ,\nßİΐᾷ中"), min_size=1, max_size=3))
@example(texts=["ΐ" * 32, "a " * 32, "a" * 64, "ᾷ" * 21, "𐐀𠀀😀\U000e0100z", "a\0b"])
def test_words_are_hashed_as_the_policy_does(readers, texts):
    cut = [text.encode()[:64].decode(errors="ignore") for text in texts]
    instruction = torch.from_numpy(pack_texts(cut))
    torch.testing.assert_close(*(reader(instruction) for reader in readers))


@pytest.mark.parametrize("resample", [0, 2, 3])
@pytest.mark.parametrize("size", [[9, 13], [120, 67], [32, 50]])
def test_images_are_scaled_to_the_same_bytes(resample, size):
    pixels, images = Pixels({"resample": resample}), torch.randint(256, (2, *size, 3)).byte()
    scaled = ScaledPixels(pixels, [size], 32)(images, (32, 32))
    torch.testing.assert_close(scaled, pixels(images, (32, 32)))


@pytest.mark.extras
def test_a_recurrent_policy_with_every_kind_of_observation():
    robot = Embodiment({}, 4, 2, action_units=["rad", "m"]).to_json()

    def overshoot(policy):
        policy.network.actor[-1].bias[1] = 5

    model = recurrent(Path("m"), seen=MIXED, card={"robot": robot}, change=overshoot)
    described = assert_exports(model)
    assert (described["format"], described["embodiment"]) == (1, robot)
    assert described["outputs"]["next_memory"] == {"dtype": "float32", "shape": ["batch", 8]}
    assert 0 <= described["verified_within"] < 1e-4


@pytest.mark.extras
def test_a_vision_policy():
    described = assert_exports(embodied(Path("m"), HEADS["regression"]))
    assert described["embodiment"]["action_units"] == ["rad", "m"]
    assert list(described["inputs"]) == ["images/front", "images/wrist", "state", "instruction"]


CONTROL = {
    "cnn": ("ppo", {}, spaces.Box(0, 255, (4, 40, 40), np.uint8), spaces.Discrete(3, start=-1)),
    "choices": ("ppo", {}, spaces.Discrete(5), spaces.MultiDiscrete([2, 3], start=[1, -1])),
    "switches": ("ppo", {}, spaces.Box(-1, 1, (3,), float), spaces.MultiBinary(3)),
    "integers": ("ppo", {}, VECTOR, spaces.Box(-9, 9, (2, 2), np.int32)),
    "doubles": ("ppo", {}, VECTOR, spaces.Box(-np.inf, 0.1, (2,), float)),
    "dqn": ("dqn", {}, VECTOR, spaces.Discrete(3)),
    **{
        name: ("sac", {"algorithm.name": name}, VECTOR, TORQUES)
        for name in ("sac", "td3", "crossq", "sac-flow")
    },
}
VISION = {name: HEADS[name] for name in ("flow-noise", "tokens", "parallel_tokens", "gaussian")}
VISION |= {
    "guided": {"policy.guidance": 2.0, "policy.flow_steps": 1},
    "blind": {"env.kwargs": {"cameras": []}, "policy.head": "regression"},
    "stateless": {"env.kwargs": {"state": 0}, "policy.head": "success"},
    "value": {"policy.head": "value"},
}


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.parametrize("name", CONTROL)
def test_control_policies(name):
    recipe, keys, seen, actions = CONTROL[name]
    assert assert_exports(control(Path("m"), seen, actions, recipe, keys))["kind"] == "control"


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.parametrize("name", VISION)
def test_heads_and_bodies(name):
    assert assert_exports(embodied(Path("m"), VISION[name], learns=False))["kind"] == "embodied"


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.parametrize("name", ["dsrl", "rlt"])
def test_steered_policies(name):
    def refine(policy):
        getattr(policy, "refines", torch.ones(1)).fill_(True)

    assert assert_exports(steered(Path("m"), name, change=refine))["output"] == "actions"


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_pretrained_encoders(family):
    from support.vla_models import save_tiny_encoder

    keys = {"policy.backbone": str(save_tiny_encoder(Path("base"), family))} | HEADS["regression"]
    assert assert_exports(embodied(Path("m"), keys))["verified_within"] < 1e-4


class Branching(ActorCritic):
    def act(self, obs, state, rng):
        return super().act(obs if obs.sum() > 0 else -obs, state, rng)


class Drifting(ActorCritic):
    def act(self, obs, state, rng):
        return super().act(obs + np.random.normal(), state, rng)


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.parametrize(("network", "reason"), [(Branching, "branch"), (Drifting, "differs")])
def test_a_network_that_the_graph_would_not_match_is_refused(network, reason):
    with pytest.raises(etude.EtudeError, match=reason):
        etude.export(control(Path("m"), policy=network), "onnx", "out", policy=network)
    assert not Path("out").exists()


@pytest.mark.extras
def test_what_has_no_graph_is_refused(tiny_model):
    offsets = embodied(Path("m"), {"policy.head": "offsets"}, learns=False)
    for model, reason in (tiny_model, "format hf"), (offsets, "two recorded frames"):
        with pytest.raises(etude.InputError, match=reason):
            etude.export(model, "onnx", "out")
