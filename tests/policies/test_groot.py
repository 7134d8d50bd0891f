"""What holds of GR00T N1.5 and N1.6, Dexbotic and DreamZero without their makers' code."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from etude.core.embodiment import Embodiment, Normalization
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies.embodied.families.base import recognise
from etude.policies.embodied.families.dexbotic import Dexbotic
from etude.policies.embodied.families.dreamzero.flow import JointFlow
from etude.policies.embodied.families.dreamzero.network import DreamZero
from etude.policies.embodied.families.groot.network import GrootN15, GrootN16
from etude.policies.embodied.families.robots import RobotConfig, RobotFlow, statistics
from etude.policies.embodied.network import Origin, Percept

BODY = Embodiment({"front": [8, 8]}, 1, 2)
WAN = "groot.vla.model.dreamzero.action_head.wan_flow_matching_action_tf.WANPolicyHead"
CONFIGS = {
    GrootN15: {"model_type": "gr00t_n1_5", "action_head_cfg": {"num_inference_timesteps": 3}},
    GrootN16: {"model_type": "Gr00tN1d6", "num_inference_timesteps": 3},
    Dexbotic: {"model_type": "dexbotic_dm0"},
    DreamZero: {"model_type": "vla", "action_head_cfg": {"_target_": WAN, "config": {}}},
}


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_checkpoint_is_claimed_by_its_own_family_and_refused_by_the_others(family, tmp_path):
    model = written(tmp_path, {"config.json": CONFIGS[family]})
    assert recognise(tmp_path)["name"] == family.kind
    for other in CONFIGS.keys() - {family}:
        with pytest.raises(InputError, match=f"no {other.kind} checkpoint.*name={family.kind}"):
            other(BODY, other.Config(model=model), Origin())


@pytest.mark.parametrize(
    "text",
    [
        *("{", "[]", '{"model_type": "Gr00tN1d7"}', '{"type": "groot"}'),
        *('{"model_type": "dexbotic_pi05"}', '{"model_type": [], "action_head_cfg": 1}'),
    ],
)
def test_a_foreign_folder_is_left_alone(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    assert [family.stated_keys(tmp_path) for family in CONFIGS] == [None] * 4


def test_the_robot_must_be_named_to_act_and_not_to_be_fine_tuned(tmp_path):
    files = {"config.json": CONFIGS[GrootN16], "statistics.json": {"gr1": {}, "oxe_droid": {}}}
    config = GrootN16.Config(model=written(tmp_path, files))
    assert GrootN16.normalization_kind(config) == "min_max"
    with pytest.raises(InputError, match=r"policy\.robot to one of .*: gr1, oxe_droid"):
        GrootN16.published(config, BODY)
    config = GrootN16.Config(model=config.model, robot="gr1")
    assert GrootN16.published(config, BODY).action_scale == [1, 1]
    with pytest.raises(InputError, match=r"policy\.robot=null"):
        GrootN16.normalization_kind(config)


def test_code_that_a_checkpoint_names_is_not_run_unasked(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("raise RuntimeError('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    chain = {"transforms": [{"_target_": "theirs.Step"}, {}]}
    files = {
        "experiment_cfg/metadata.json": {"own": {}},
        "experiment_cfg/conf.yaml": {"transforms": {"own": chain}},
        "norm_stats.json": {"norm_stats": {}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["theirs.Words", None]}},
    }
    for family, keys in {
        DreamZero: {},
        Dexbotic: {},
        GrootN15: {"data_config": "theirs:X"},
    }.items():
        keys |= {"model": written(tmp_path, files | {"config.json": CONFIGS[family]})}
        with pytest.raises(InputError, match=r"policy\.remote_code=true"):
            family(BODY, family.Config(robot="own", **keys), Origin())
    model = written(tmp_path, {"config.json": CONFIGS[DreamZero]})
    with pytest.raises(RuntimeError, match="it ran"):
        DreamZero(BODY, DreamZero.Config(model=model, robot="own", remote_code=True), Origin())


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gr00t", None)
    model = written(tmp_path, {"config.json": CONFIGS[GrootN15]})
    with pytest.raises(InputError, match=r"Install NVIDIA/Isaac-GR00T at n1\.5-release"):
        GrootN15(BODY, GrootN15.Config(model=model), Origin())


def test_exported_statistics_give_the_same_scale_whichever_pair_is_read():
    found = statistics(Normalization("", [], [], [1.0], [3.0]), "action")
    assert found == {"mean": [1], "std": [3], "min": [-2], "max": [4], "q01": [-2], "q99": [4]}


def network(**keys):
    """Its robot's actions are changes from the state."""
    robot = SimpleNamespace(
        horizon=2,
        decode=lambda x, state: x + state[:, None],
        encode=lambda x, state: x - state[:, None],
    )
    config = RobotConfig(chunk=2, **keys)
    return SimpleNamespace(config=config, embodiment=BODY, robot=robot, width=1)


def towards(target, state=0.0):
    """The exact velocity, where one point is right."""
    return Percept(torch.full((1, 1), state), lambda x, t: (x - target) / t[..., None, None])


def test_a_libero_robot_shuts_its_gripper_with_1_and_opens_it_with_minus_1():
    head = RobotFlow(network(robot="libero_panda"), (2, 2))
    chunk = head.sample(towards(torch.tensor([[0.3, 0.9], [0.3, 0.2]])), None)[1]
    np.testing.assert_allclose(chunk[0], [[0.3, -1], [0.3, 1]], atol=1e-6)
    exact = towards(torch.tensor([[0.3, 1], [0.3, 0]]))
    assert head.imitate(exact, chunk, Rng(torch.tensor([7]))).max() < 1e-9


def test_the_loss_leaves_out_padding_and_is_in_the_models_units():
    head, target = RobotFlow(network(), (3, 4)), torch.full((3, 4), 9.0)
    target[:2, :2] = 0.5
    actions, rng = torch.full((1, 2, 2), 2.5), Rng(torch.tensor([7]))
    assert head.imitate(towards(target, state=2.0), actions, rng).max() < 1e-9
    assert head.imitate(towards(target), actions, rng).min() > 1


def test_dreamzero_explores_on_its_shifted_grid_and_is_taught_actions_only():
    head = JointFlow(network(flow_steps=2, noise_level=0), (2, 2), (1, 1, 1, 3), None)
    target = head.joined(torch.full((1, 2, 2), 0.5), torch.full((1, 1, 1, 1, 3), 7.0))[0]
    chain, chunk, _ = head.sample(towards(target), Rng(torch.tensor([7])))
    torch.testing.assert_close(chain[0, 1], target.lerp(chain[0, 0], 5 / 6))  # 5t / (1 + 4t)
    torch.testing.assert_close(head.parted(chain[:, 2])[1].flatten(), torch.full((3,), 7.0))
    assert head.imitate(towards(target), chunk, Rng(torch.tensor([7]))).max() < 1e-9
    assert head.imitate(towards(target), chunk + 1, Rng(torch.tensor([7]))).min() > 0.01
