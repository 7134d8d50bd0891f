import copy
import json
import shutil

import pytest
import torch
import transformers
from support.vla_checks import ROBOT, TEXTS, gradients, observe, pictures
from support.vla_models import ENCODERS, VLMS, save_tiny_encoder, save_tiny_pi0, save_tiny_vlm

from etude.core import skeleton, store
from etude.core.embodiment import Embodiment, Normalization
from etude.core.errors import InputError
from etude.core.tree import tree_map
from etude.policies.embodied.building import build
from etude.policies.embodied.network import Origin
from etude.policies.embodied.pretrained import open_backbone
from etude.policies.embodied.vla import Vla, VlaConfig

pytestmark = pytest.mark.extras


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    savers = dict.fromkeys(ENCODERS, save_tiny_encoder) | dict.fromkeys(VLMS, save_tiny_vlm)
    return {name: save(tmp_path_factory.mktemp(name), name) for name, save in savers.items()}


def opened(name, image_size=None, robot=ROBOT, **origin):
    return open_backbone(str(name), robot, image_size, Origin(**origin))


def flat(features):
    parts = features["grids"].values() if "grids" in features else [features["vector"]]
    return torch.cat([part.flatten(1) for part in parts], 1)


@pytest.mark.parametrize("family", [*ENCODERS, *VLMS])
def test_a_row_does_not_depend_on_its_batch(folders, family):
    backbone, obs = opened(folders[family]).train(), observe()
    together = flat(backbone(obs))
    for row in range(3):
        alone = flat(backbone(tree_map(lambda x, row=row: x[row : row + 1], obs)))
        torch.testing.assert_close(alone[0], together[row], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", [*ENCODERS, *VLMS])
def test_assets_and_parameters_are_all_that_it_takes(folders, family, tmp_path):
    backbone, obs = opened(folders[family]), observe()
    backbone.save_assets(tmp_path)
    assert all(f.is_file() and f.suffix != ".safetensors" for f in tmp_path.iterdir())
    with skeleton.without_weights():
        again = opened("no/such/model", folder=tmp_path, weights=False)
    assert all(p.is_meta for p in again.parameters())
    again._apply(lambda x: torch.empty_like(x, device="cpu") if x.is_meta else x)
    into = {name: p.detach() for name, p in again.named_parameters()}
    store.copy_weights(into, store.weights(backbone), "It")
    assert torch.equal(flat(copy.deepcopy(again)(obs)), flat(backbone(obs)))


@pytest.mark.parametrize("family", [*ENCODERS, *VLMS])
def test_adapters_learn_alike_with_recomputed_blocks(folders, family):
    config = VlaConfig(backbone=str(folders[family]), lora=2, head="regression")
    policy = build(Vla, config, ROBOT, Normalization.from_bounds(ROBOT), Origin()).eval()

    def loss():
        return policy.imitate(observe(), torch.ones(3, 4, 3), torch.arange(3)).mean()

    kept = gradients(policy, loss)
    assert len(policy.blocks()) >= 2
    assert any(x.any() for name, x in kept.items() if "lora_B" in name)
    torch.testing.assert_close(gradients(policy, loss, recompute=True), kept)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_gives_the_grids_of_transformers(folders, family):
    backbone, obs = opened(folders[family]), observe()
    model = transformers.AutoModel.from_pretrained(folders[family])
    processor = transformers.AutoImageProcessor.from_pretrained(folders[family])
    inputs = processor(pictures(obs, 1), return_tensors="pt")
    hidden = getattr(model, "vision_model", model)(**inputs).last_hidden_state
    expected = hidden.flatten(2).mT if family in ("resnet", "convnext") else hidden[:, -4:]
    grids = backbone(obs)["grids"]
    torch.testing.assert_close(grids["front"][1].flatten(0, 1), expected[0], atol=1e-4, rtol=1e-4)
    # Pillow and torch round a few scaled pixels differently.
    torch.testing.assert_close(grids["wrist"][1].flatten(0, 1), expected[1], atol=0.03, rtol=0.01)
    side = 2 * grids["front"].shape[1]
    larger = opened(folders[family], 64)(obs)["grids"]["wrist"]
    assert larger.shape == (3, side, side, backbone.channels)


def test_dinov2_from_the_hub_gives_the_grids_of_transformers():
    name, robot = "facebook/dinov2-small", Embodiment({"front": [56, 56]}, 0, 3)
    obs = observe(robot, TEXTS[:1])
    with torch.no_grad():
        grid = opened(name, robot=robot)(obs)["grids"]["front"]
        processor = transformers.AutoImageProcessor.from_pretrained(name, local_files_only=True)
        inputs = processor(pictures(obs, 0), size={"shortest_edge": 224}, return_tensors="pt")
        model = transformers.AutoModel.from_pretrained(name, local_files_only=True)
        expected = model(**inputs).last_hidden_state[0, 1:]
    assert grid.shape == (1, 16, 16, 384)
    assert torch.cosine_similarity(grid[0].flatten(0, 1), expected).min() > 0.999


@pytest.mark.parametrize("family", VLMS)
def test_a_vlm_pools_the_hidden_states_of_transformers(folders, family):
    backbone, obs = opened(folders[family]), observe()
    processor, images = backbone.processor, pictures(obs, 0)
    if family == "paligemma":
        inputs = processor(images=[images], text=[TEXTS[0]], return_tensors="pt")
    else:
        content = [{"type": "image", "image": image} for image in images]
        turn = {"role": "user", "content": [*content, {"type": "text", "text": TEXTS[0]}]}
        inputs = processor.apply_chat_template(
            [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folders[family])
    hidden = model(**inputs, output_hidden_states=True).hidden_states[-1][0]
    vector = backbone(obs)["vector"]
    assert vector.shape == (3, backbone.size)
    expected = torch.cat([hidden.mean(0), hidden[-1]])
    torch.testing.assert_close(vector[0], expected, atol=1e-4, rtol=1e-4)
    assert not any("lm_head" in name for name, _ in backbone.named_modules())


def changed(folder, name="config.json", **settings):
    shutil.copytree(folder, "changed", dirs_exist_ok=True)
    with open(f"changed/{name}", "w") as file:
        json.dump(json.loads((folder / name).read_text()) | settings, file)
    return "changed"


def test_code_and_kernels_that_a_config_names_are_ignored(folders):
    text = json.loads((folders["llava"] / "config.json").read_text())["text_config"]
    named = {"auto_map": {"AutoModel": "absent.Model"}, "_attn_implementation": "absent/kernel"}
    backbone = opened(changed(folders["llava"], text_config=text | named, **named))
    assert backbone.model.language_model.config._attn_implementation == "sdpa"


def test_what_is_no_backbone_is_refused(folders, tiny_model, tmp_path):
    def refused(words, *arguments):
        with pytest.raises(InputError, match=words):
            opened(*arguments)

    refused("is a 'llama' model. Give a vision-language model", tiny_model)
    refused("Set policy.name=pi0 ", save_tiny_pi0(tmp_path / "pi0"))
    refused("no model folder", tmp_path / "absent")
    refused("multiple of 16", folders["dinov2"], 40)
    refused("is for vision encoders", folders["llava"], 32)
    refused("lacks .* of its weights", changed(folders["dinov2"], num_hidden_layers=3))
    refused("quantised", changed(folders["dinov2"], quantization_config={"quant_method": "fp8"}))
    (tmp_path / "changed/preprocessor_config.json").unlink()
    refused("no preprocessor_config.json", "changed")
    with pytest.raises(InputError, match="keeps for its images"):
        opened(folders["llava"])(observe(texts=["the <image>"]))
