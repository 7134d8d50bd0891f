import numpy as np
import pytest
import torch

from etude.core.errors import InputError
from etude.data import captions, shapes
from etude.data.prompts import Problem
from etude.rewards.pictures import PictureRewardConfig, PictureScorer

ROW = {
    "prompt": "yellow plus, top right",
    "colour": "yellow",
    "shape": "plus",
    "place": "top right",
}
PROBLEM = Problem("here", ROW["prompt"], ROW)


def scores(*samples, **config):
    scorer = PictureScorer(PictureRewardConfig(**config).in_full())
    return scorer.score(samples, [PROBLEM] * len(samples))


def plus(colour=(255, 255, 0), left=4):
    pixels = np.zeros((8, 8, 3), np.uint8)
    pixels[1, left : left + 3] = pixels[:3, left + 1] = colour
    return pixels


def test_shapes_pays_for_each_trait_of_one_clean_shape():
    right, red, moved, dim = scores(
        plus(), plus((255, 0, 0)), plus(left=1), plus((153, 153, 0)), name="shapes"
    )
    assert (right.total, right.parts["success"]) == pytest.approx((1, 1))
    assert (red.total, red.parts["colour"], red.parts["success"]) == pytest.approx((2 / 3, 0, 0))
    assert (moved.total, moved.parts["place"]) == pytest.approx((2 / 3, 0))
    assert dim.total == pytest.approx(1 - 0.4**2, abs=1e-5)


def test_shapes_is_not_fooled_by_a_blank_a_wash_or_several_shapes():
    wash, corner = np.full((8, 8, 3), (255, 255, 0), np.uint8), plus()
    corner[:4, 4:] = 255, 255, 0
    blank, *others = scores(0 * wash, wash, plus() + plus(left=0), corner, name="shapes")
    assert blank.total == 0 and not any(reward.parts["success"] for reward in others)
    assert max(reward.total for reward in others) < 0.2
    with pytest.raises(InputError, match="height and width to 8"):
        scores(np.zeros((16, 16, 3), np.uint8), name="shapes")


def test_generated_pictures_show_their_caption_as_often_as_stated():
    keys = torch.arange(600) * 0x9E3779B97F4A7
    for looseness, share in ((0.0, 1.0), (0.3, 0.75 * 0.775**2)):
        drawn = shapes.examples([ROW] * 600, keys, looseness).numpy()
        found = np.mean([reward.parts["success"] for reward in scores(*drawn, name="shapes")])
        assert found == pytest.approx(share, abs=0.06 * (looseness > 0))


def test_held_out_prompts_are_not_trained_on():
    splits = captions.load_splits(captions.CaptionsConfig(task="shapes", held_out=20))
    sides = [{p.prompt for p in splits[side]} for side in ("train", "validation", "test")]
    assert list(map(len, sides)) == [66, 10, 20] and len(set.union(*sides)) == 96


def test_compressibility_prefers_flat_pictures_and_takes_videos():
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    flat, noisy, both = scores(
        0 * noise, noise, np.stack([0 * noise, noise]), name="compressibility"
    )
    assert noisy.total < flat.total < 0
    assert both.total == pytest.approx((flat.total + noisy.total) / 2)


@pytest.mark.extras
def test_clip_gives_the_models_own_similarity():
    import transformers

    from etude.policies.diffusion.tiny import word_tokenizer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = sizes | {"vocab_size": 20, "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": 0}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    sight = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    tokenizer = word_tokenizer(shapes.WORDS)
    for part in (model, sight, tokenizer):
        part.save_pretrained("clip")
    tokens = tokenizer([ROW["prompt"]], return_tensors="pt")["input_ids"]
    logits = model.eval()(tokens, **sight([plus()], return_tensors="pt")).logits_per_image
    expected = (logits / model.logit_scale.exp()).item()
    assert scores(plus(), name="clip", model="clip")[0].total == pytest.approx(expected, abs=1e-5)
