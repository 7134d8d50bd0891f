from pathlib import Path

import pytest
import torch
import transformers
from support.language import tiny_model as tiny_language_model
from support.language import tiny_tokenizer
from support.rewards import problem, scoring

from etude import InputError
from etude.rewards.scorer import RewardConfig

REPLIES = ["1", "a long reply", "", "77 7", "no"]


def save(config, chat=True):
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    model.save_pretrained("rm")
    tokenizer.save_pretrained("rm")
    return model, tokenizer


@pytest.mark.parametrize("pad", [0, None])
def test_batches_score_as_the_plain_model_does_one_by_one(pad):
    config = tiny_language_model(num_labels=1, pad_token_id=pad, max_position_embeddings=40).config
    model, tokenizer = save(config)
    state, sizes = torch.get_rng_state(), []
    with scoring("model", model="rm", batch_size=2, device="cpu") as scorer:
        scorer.graders["model"]._model.score.register_forward_hook(
            lambda module, inputs, output: sizes.append(len(output))
        )
        long, *rewards = scorer(["x" * 40, *REPLIES], [problem()] * 6)
    assert sizes == [2, 2, 1] and "reads 40" in long.failure
    assert torch.equal(state, torch.get_rng_state())
    for reply, reward in zip(REPLIES, rewards, strict=True):
        logits = model(**tokenizer(f"u:q\na:{reply}\na:", return_tensors="pt")).logits
        assert reward.total == pytest.approx(logits.item(), abs=1e-5)


def test_an_encoder_with_classes_gives_the_probability_of_one():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 43}
    config = transformers.BertConfig(**sizes, id2label={0: "bad", 1: "good"}, initializer_range=0.5)
    model, tokenizer = save(config, chat=False)
    with pytest.raises(InputError, match=r"reward\.label.*bad, good"):
        scoring("model", model="rm")
    with scoring("model", model="rm", label="good", device="cpu") as scorer:
        rewards = scorer(REPLIES, [problem()] * 5)
        with pytest.raises(InputError, match="has an image"):
            scorer.require_usable([problem(images=(b"",))], False)
    for reply, reward in zip(REPLIES, rewards, strict=True):
        logits = model(**tokenizer("q", reply, return_tensors="pt")).logits
        assert reward.total == pytest.approx(logits.softmax(-1)[0, 1].item(), abs=1e-5)


def test_a_model_without_a_trained_head_is_refused(tiny_model):
    with pytest.raises(InputError, match="complete sequence classifier"):
        scoring("model", model=tiny_model)


def test_a_local_folder_is_made_absolute():
    Path("rm").mkdir()
    whole = str(Path("rm").resolve())
    assert RewardConfig(name="judge", model="rm").absolute_paths() == {}
    config = RewardConfig(model="rm", plus={"model": 1, "b": {"name": "model", "model": "rm"}})
    assert config.absolute_paths() == {
        "reward.model": whole,
        "reward.plus": {"model": 1, "b": {"name": "model", "model": whole}},
    }
