import io

import pytest
import torch
import transformers
from PIL import Image
from support.language import VLMS, picture, save_tiny_vlm

import etude
from etude.core.devices import Runtime
from etude.engines.builtin import BuiltinEngine
from etude.engines.interface import Request, SamplingConfig
from etude.policies.passage import shared_prompts, table


def asked(policy, text, images):
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    return policy.sight.expand(policy.encode([{"role": "user", "content": content}]), images)


def plain_logprobs(folder, model, prompt, images, completion):
    """The reference: one sequence through transformers, which finds the positions itself."""
    tokens, seen = torch.tensor([[*prompt, *completion]]), {}
    if images:
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        seen = dict(processor([Image.open(io.BytesIO(x)) for x in images], return_tensors="pt"))
        seen["mm_token_type_ids"] = (tokens == model.config.image_token_id).long()
    logits = model(input_ids=tokens, **seen).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def evaluated(policy, prompts, images, index, completions):
    tokens, length = table(completions)
    obs = {"prompts": shared_prompts(prompts, images), "prompt": torch.tensor(index)}
    return policy.evaluate(obs | {"length": length}, tokens)["logprob"]


@pytest.mark.parametrize("family", VLMS)
def test_shared_images_give_the_plain_models_gradient_and_are_seen_once(family):
    folder = save_tiny_vlm("model", family)
    policy = etude.load(folder)
    plain = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    images = [[picture(0)], [picture(1)], [picture(2, 48, 64), picture(0)], []]
    prompts = [asked(policy, "how many?", some) for some in images]
    index, completions = [0, 0, 1, 2, 2, 3], [[3, 4], [5], [3, 4], [6, 7, 0], [6, 8], [9, 9]]
    patches = []
    policy.model.model.visual.register_forward_pre_hook(lambda _, x: patches.append(len(x[0])))
    found = evaluated(policy, prompts, images, index, completions)
    assert patches == [16 + 16 + 48]

    rows = zip(index, completions, strict=True)
    expected = [plain_logprobs(folder, plain, prompts[i], images[i], c) for i, c in rows]
    expected = torch.nn.utils.rnn.pad_sequence(expected, True)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
    assert not torch.allclose(found[0], found[2], atol=1e-3)
    weights = torch.randn(found.shape)
    gradients = [
        torch.autograd.grad((logprobs * weights).sum(), list(model.parameters()))
        for logprobs, model in ((found, policy), (expected, plain))
    ]
    torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("family", VLMS)
def test_generation_goes_on_from_an_images_positions(family):
    folder = save_tiny_vlm("model", family)
    policy = etude.load(folder)
    policy.stop_tokens = {0, 1, 2, policy.image_token}
    plain = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    images = [(picture(0),), (picture(1, 64, 48),), ()] * 2
    requests = [Request(asked(policy, "a", some), key, some) for key, some in enumerate(images)]
    config = SamplingConfig(max_new_tokens=6, batch_size=4)
    completions = BuiltinEngine(policy, Runtime()).generate(requests, config)
    for request, done in zip(requests, completions, strict=True):
        tokens = done.tokens[:-1]  # the last may be a placeholder, which transformers would fill
        expected = plain_logprobs(folder, plain, request.prompt, request.images, tokens)
        assert done.logprobs[:-1] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_placeholder_that_the_model_writes_is_text_and_text_alone_reaches_every_weight():
    policy = etude.load(save_tiny_vlm("model"))
    images, written = [picture(0)], [policy.image_token, 3]
    assert evaluated(policy, [asked(policy, "a", images)], [images], [0], [written]).lt(0).all()
    evaluated(policy, [asked(policy, "a", [])], [[]], [0], [written]).sum().backward()
    assert all(p.grad is not None for p in policy.parameters())


def test_bad_images_are_named():
    policy = etude.load(save_tiny_vlm("model"))
    with pytest.raises(etude.InputError, match="no image file"):
        asked(policy, "a", [b"hello"])
    with pytest.raises(etude.InputError, match=r"1 image.*2 placeholder"):
        asked(policy, "<|image_pad|>", [picture(0)])
