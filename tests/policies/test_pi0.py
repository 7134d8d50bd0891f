import json
from dataclasses import astuple, replace

import peft
import pytest
import torch
import transformers
from support.vla_checks import (
    ROBOT,
    STATISTICS,
    gradients,
    observe,
    pi_policy,
    upstream_inputs,
    upstream_processor,
)
from support.vla_models import save_tiny_pi0

from etude.core import skeleton, store
from etude.core.embodiment import Normalization
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies.embodied.building import build
from etude.policies.embodied.export import export
from etude.policies.embodied.network import Origin
from etude.policies.embodied.vla import Vla, VlaConfig

pytestmark = pytest.mark.extras
KEYS = torch.arange(3)
UNSCALED = replace(ROBOT, cameras={"front": [32, 32], "wrist": [16, 32]})
ACTIONS = torch.linspace(-1, 1, 90).view(3, 10, 3)


@pytest.fixture(scope="module", params=["pi0", "pi05"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def folder(kind, tmp_path_factory):
    return save_tiny_pi0(tmp_path_factory.mktemp(kind), kind, **STATISTICS[kind])


def upstream(kind, folder):
    model = getattr(transformers, f"{kind.upper()}ForConditionalGeneration")
    model, report = model.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def assert_same_actions(policy, model, processor, rng=None, **options):
    """The robot's actions, normalised by upstream's processor, are those of upstream's model."""
    obs = observe(policy.embodiment)
    with torch.no_grad():
        acted = policy.act(obs, None, rng)[0]
    inputs = upstream_inputs(processor, obs)
    expected = model.sample_actions(**inputs, noise=acted["action"][:, 0], **options)
    found = processor.normalize(acted["chunk"], "actions")
    torch.testing.assert_close(found, expected[:, :4, :3], atol=2e-5, rtol=1e-5)


def test_inputs_are_those_of_the_processor(kind, folder):
    policy, obs = pi_policy(kind, folder), observe()
    inputs = policy.network.inputs
    expected = upstream_inputs(upstream_processor(kind, folder), obs, padding_side="right")
    prompts = inputs.prompts(obs["instruction"], policy._scaled(obs)["state"])
    ids, mask = inputs.tokens(prompts, 2, expected["input_ids"].shape[1] - 8)
    assert torch.equal(ids, expected["input_ids"])
    assert torch.equal(mask, expected["attention_mask"].bool())
    pixels = inputs.images(list(obs["images"].values()))
    # Pillow and torch round a few scaled pixels differently.
    torch.testing.assert_close(pixels, expected["pixel_values"], atol=2.1 / 255, rtol=0)


@pytest.mark.parametrize("kind", ["pi05"], indirect=True)
def test_the_state_can_stay_out_of_the_prompt(kind, folder):
    obs = observe(texts=[" pick_it "] * 3)
    for told in (True, False):
        network = pi_policy(kind, folder, state_in_prompt=told).network
        one, other = (network.perceive(obs | {"state": obs["state"] * 0 + x}) for x in (0, 0.5))
        assert torch.equal(one["pooled"], other["pooled"]) != told
    assert network.inputs.prompts(obs["instruction"], None) == ["pick it\n"] * 3


def test_without_noise_it_acts_as_transformers_does(kind, folder):
    policy = pi_policy(kind, folder, UNSCALED, noise_level=0)
    model, processor = upstream(kind, folder), upstream_processor(kind, folder)
    for rng in (None, Rng(KEYS)):
        assert_same_actions(policy, model, processor, rng, num_steps=3)


def test_the_imitation_loss_is_that_of_transformers(kind, folder):
    policy, obs, rng = pi_policy(kind, folder, UNSCALED), observe(UNSCALED), Rng(KEYS)
    time, noise = rng.uniform() ** (1 / 1.5) * 0.999 + 0.001, rng.normal(10, 4)
    inputs = upstream_inputs(upstream_processor(kind, folder), obs, actions=ACTIONS)
    model = upstream(kind, folder)
    expected = model(**inputs, noise=noise, timestep=time).loss
    found = gradients(policy, lambda: policy.imitate(obs, ACTIONS, KEYS).mean())
    torch.testing.assert_close(policy.imitate(obs, ACTIONS, KEYS).mean(), expected)
    theirs = gradients(model, lambda: expected)
    theirs = {f"network.model.{name}": x for name, x in theirs.items()}
    torch.testing.assert_close(found, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("noise", ["sde", "learned"])
def test_scoring_agrees_with_acting_and_with_recomputed_blocks(kind, folder, noise):
    policy, obs = pi_policy(kind, folder, flow_noise=noise, value_head=True), observe()
    with torch.no_grad():
        acted = policy.act(obs, None, Rng(KEYS))[0]
    rows = []
    policy.network.backbone.language_model.register_forward_hook(
        lambda _, __, out: rows.append(len(out.last_hidden_state))
    )
    scored = policy.evaluate(obs, acted["action"])
    assert rows == [3]
    torch.testing.assert_close(scored["logprob"], acted["logprob"], atol=2e-4, rtol=0)
    torch.testing.assert_close(scored["value"], acted["value"])

    def loss():
        return policy.evaluate(obs, acted["action"])["logprob"].mean()

    kept = gradients(policy, loss)
    assert any(x.any() for name, x in kept.items() if "vision_tower" in name)
    torch.testing.assert_close(gradients(policy, loss, recompute=True), kept)


def test_features_of_a_frozen_backbone_stand_in_for_the_images(kind, folder):
    policy, obs = pi_policy(kind, folder, freeze=["backbone"]), observe()
    digested, other = policy.digest(obs), policy.digest(observe(texts=["", "a", "b"]))
    assert not digested["images"]
    assert all(x.shape == other["features"][k].shape for k, x in digested["features"].items())
    action = policy.act(obs, None, Rng(KEYS))[0]["action"].detach()
    torch.testing.assert_close(policy.evaluate(digested, action), policy.evaluate(obs, action))


def test_it_is_rebuilt_from_its_assets(kind, folder, tmp_path):
    policy = pi_policy(kind, folder)
    policy.network.save_assets(tmp_path)
    assert all(f.is_file() and f.suffix != ".safetensors" for f in tmp_path.iterdir())
    with skeleton.without_weights():
        again = pi_policy(kind, None, ROBOT, policy.normalization, Origin(tmp_path, weights=False))
    again._apply(lambda x: torch.empty_like(x, device="cpu") if x.is_meta else x)
    store.copy_weights(store.weights(again), store.weights(policy), "It")
    torch.testing.assert_close(*(p.act(observe(), None, None)[0] for p in (again, policy)))


def test_a_robot_may_have_no_state(kind, folder):
    robot = replace(ROBOT, state_size=0)
    policy = pi_policy(kind, folder, robot)
    assert policy.act(observe(robot), None, None)[0]["chunk"].isfinite().all()


def test_statistics_of_another_robot_are_not_used(kind, folder):
    assert pi_policy(kind, folder, replace(ROBOT, action_size=2)).normalization.kind == "bounds"


def test_what_does_not_fit_is_refused(kind, folder):
    def refused(words, *arguments, texts=("a",), **keys):
        with pytest.raises(InputError, match=words):
            pi_policy(*arguments, **keys).act(observe(texts=texts), None, None)

    refused("Set policy.model", kind, None)
    refused(f"Set policy.name={kind}\\.", "pi05" if kind == "pi0" else "pi0", folder)
    refused("policy.chunk to 10 or less", kind, folder, chunk=11)
    refused("actions of size 5.* up to 4", kind, folder, replace(ROBOT, action_size=5))
    refused("needs a camera", kind, folder, replace(ROBOT, cameras={}))
    refused("policy.prompt_tokens is", kind, folder, texts=["put " * 200])
    refused("can't read as text", kind, folder, texts=["<image>"])
    if kind == "pi0":
        refused("states of size 5.* up to 4", kind, folder, replace(ROBOT, state_size=5))


def trained(kind, folder, normalization_kind="quantile", **keys):
    scales = Normalization(normalization_kind, [0.1, 0.2, 0.3], [1, 2, 3], [1, 0, -1], [0.5, 1, 2])
    policy = pi_policy(kind, folder, UNSCALED, scales, **keys)
    optimiser = torch.optim.Adam(policy.parameters(), 0.01)
    policy.imitate(observe(UNSCALED), ACTIONS, KEYS).mean().backward()
    optimiser.step()
    return policy


@pytest.mark.parametrize(("scaling", "lora"), [("mean_std", 0), ("quantile", 2)])
def test_transformers_and_etude_open_an_export(kind, folder, tmp_path, scaling, lora):
    policy = trained(kind, folder, scaling, lora=lora, lora_alpha=6, flow_noise="learned")
    export(policy, "hf", tmp_path)
    assert all(file.is_file() for file in tmp_path.iterdir())
    assert_same_actions(policy, upstream(kind, tmp_path), upstream_processor(kind, tmp_path))
    again = pi_policy(kind, tmp_path, UNSCALED)
    scales = (torch.tensor(astuple(p.normalization)[1:]) for p in (again, policy))
    torch.testing.assert_close(*scales)
    chunks = (p.act(observe(UNSCALED), None, None)[0]["chunk"] for p in (again, policy))
    torch.testing.assert_close(*chunks)


@pytest.mark.parametrize("targets", [[], ["q_proj", "v_proj"]])
def test_peft_puts_an_exported_adapter_on_the_base_model(kind, folder, tmp_path, targets):
    policy = trained(kind, folder, lora=2, lora_alpha=6, lora_targets=targets)
    moved = [name for name, p in policy.named_parameters() if "lora_B" in name and p.any()]
    assert all(any(part in name for name in moved) for part in (".vlm.", ".dit."))
    export(policy, "adapter", tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 2
    model = peft.PeftModel.from_pretrained(upstream(kind, folder), tmp_path)
    assert_same_actions(policy, model, upstream_processor(kind, tmp_path), num_steps=3)


def test_an_impossible_export_says_what_is_possible(kind, folder, tmp_path):
    policy = pi_policy(kind, folder)
    small = build(Vla, VlaConfig(), ROBOT, policy.normalization, Origin())
    for refused, format, words in (
        (policy, "onnx", "Choose hf"),
        (policy, "adapter", "no adapters"),
        (small, "hf", "only published families"),
    ):
        with pytest.raises(InputError, match=words):
            export(refused, format, tmp_path)
    assert not list(tmp_path.iterdir())
