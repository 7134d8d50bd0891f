import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.language import ARCHITECTURES, END, naive_logprobs, tiny_model, tiny_policy

from etude.core.devices import Runtime
from etude.engines.builtin import BuiltinEngine
from etude.engines.interface import Request, SamplingConfig
from etude.engines.sampling import draw, extend

PROMPTS = [[5, 6, 7, 8], [5, 9], [5, 6, 7, 8], [END, 3, 3]]
REQUESTS = [Request(PROMPTS[i % 4], key=i) for i in range(12)]


def generate(policy, requests=REQUESTS, **config):
    config = SamplingConfig(**{"max_new_tokens": 12} | config)
    return BuiltinEngine(policy, Runtime()).generate(requests, config)


def frequencies(logits, temperature=1.0, top_p=1.0):
    uniform = (torch.arange(3000) + 0.5) / 3000
    tokens, logprobs = draw(logits.expand(3000, -1), uniform, temperature, top_p)
    shares = (tokens.bincount(minlength=len(logits)) / 3000).tolist()
    return shares, logprobs.exp().unique().tolist()


def test_temperature():
    shares, probabilities = frequencies(torch.tensor([0, math.log(2)]), temperature=0.5)
    assert shares == pytest.approx([0.2, 0.8], abs=1e-3) and probabilities == pytest.approx(
        [0.2, 0.8]
    )
    assert frequencies(torch.tensor([0, math.log(2)]), temperature=0) == (
        [0, 1],
        pytest.approx([2 / 3]),
    )


def test_top_p_cuts_the_draw_but_not_the_log_probability():
    shares, probabilities = frequencies(torch.tensor([0.1, 0.6, 0.3]).log(), top_p=0.8)
    assert shares == pytest.approx([0, 2 / 3, 1 / 3], abs=1e-3)
    assert probabilities == pytest.approx([0.3, 0.6])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probabilities_are_the_plain_models_whatever_its_generation_defaults(architecture):
    policy, plain = tiny_policy(architecture), tiny_model(architecture).eval()
    policy.model.generation_config.update(repetition_penalty=5.0, top_k=1, do_sample=True)
    policy.stop_tokens = {END, 2, 3, 4}
    completions = generate(policy, temperature=1.4, top_p=0.9)
    for request, completion in zip(REQUESTS, completions, strict=True):
        expected = naive_logprobs(plain, request.prompt, completion.tokens, 1.4)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert not policy.stop_tokens & set(completion.tokens[:-1])
        assert completion.finished == (completion.tokens[-1] in policy.stop_tokens)
        assert completion.finished or len(completion.tokens) == 12
    assert len({len(completion.tokens) for completion in completions}) > 2
    assert policy.model.generation_config.repetition_penalty == 5


def test_a_sample_depends_on_its_key_and_not_on_its_batch():
    policy = tiny_policy()
    together, in_fives = generate(policy), generate(policy, REQUESTS[::-1], batch_size=5)[::-1]
    policy.shared_up_to = 0
    tokens = [
        [c.tokens for c in completions] for completions in (together, in_fives, generate(policy))
    ]
    assert tokens[0] == tokens[1] == tokens[2]
    assert len(set(map(tuple, tokens[0]))) == len(REQUESTS)


def test_finished_sequences_leave_the_batch_and_what_samples_share_is_read_once():
    policy, seen = tiny_policy(), []
    policy.stop_tokens = set(range(8))
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, x, y: seen.append(x[0].numel())
    )
    completions = generate(policy)
    texts = [(*r.prompt, *c.tokens) for r, c in zip(REQUESTS, completions, strict=True)]
    assert sum(seen) == len({text[:n] for text in texts for n in range(1, len(text))})

    seen.clear()
    policy.stop_tokens = set()
    alike = generate(policy, REQUESTS[::2], temperature=0)
    assert sum(seen) == 4 + 11 and len({tuple(c.tokens) for c in alike}) == 1


def test_samples_that_begin_alike_and_then_part_get_the_plain_models_log_probabilities():
    policy, plain = tiny_policy(), tiny_model().eval()
    completions = generate(policy, requests := REQUESTS * 2, temperature=0.4, batch_size=16)
    texts = {(tuple(r.prompt), *c.tokens) for r, c in zip(requests, completions, strict=True)}
    assert len({text[:2] for text in texts}) < len(texts)
    for request, completion in zip(requests, completions, strict=True):
        expected = naive_logprobs(plain, request.prompt, completion.tokens, 0.4)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_stop_tokens_come_from_the_tokenizer_and_from_the_model():
    assert tiny_policy(eos_token_id=[2, 7]).stop_tokens == {END, 2, 7}


def test_generation_follows_a_change_of_weights():
    policy = tiny_policy(hidden_size=256, intermediate_size=256)  # large enough to be packed
    before = generate(policy, temperature=0)[0]
    with torch.no_grad():
        policy.model.model.layers[0].mlp.down_proj.weight.neg_()
    after = generate(policy, temperature=0)[0]
    assert after.logprobs != before.logprobs
    expected = naive_logprobs(policy.model, PROMPTS[0], after.tokens)
    assert after.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_request_joins_those_that_are_decoding_and_gets_what_it_would_alone():
    policy, config = tiny_policy(), SamplingConfig(max_new_tokens=30, batch_size=3)
    policy.stop_tokens = set()
    short = SamplingConfig(max_new_tokens=2, temperature=0.5)
    late = Request([9] * 40, key=1), short.model_copy(update={"max_new_tokens": 4})
    engine = BuiltinEngine(policy, Runtime())
    slow, quick = engine.submit(REQUESTS[:1], config) + engine.submit(REQUESTS[1:2], short)
    assert list(engine.completed([quick])) == [quick] and not slow.done()
    joined = engine.generate(late[:1], late[1])
    assert not slow.done()
    list(engine.completed([slow]))
    for found, request, way in ((slow.result(), REQUESTS[0], config), (joined[0], *late)):
        (alone,) = engine.generate([request], way)
        assert found.tokens == alone.tokens
        assert found.logprobs == pytest.approx(alone.logprobs, abs=1e-5)


def test_free_places_are_filled_before_the_batch_has_ended(monkeypatch):
    policy, sizes = tiny_policy(), []
    policy.stop_tokens = set(range(4))
    monkeypatch.setattr(
        "etude.engines.builtin.extend", lambda *given: sizes.append(len(given[0])) or extend(*given)
    )
    requests = [Request(PROMPTS[0], key) for key in range(40)]
    lengths = [len(c.tokens) for c in generate(policy, requests, batch_size=4, max_new_tokens=40)]
    assert max(sizes) == 4 and sum(sizes) == sum(lengths)
    assert len(sizes) < 0.8 * sum(max(lengths[i : i + 4]) for i in range(0, 40, 4))


def test_abort_ends_live_and_waiting_requests_and_spares_the_others():
    policy, config = tiny_policy(), SamplingConfig(max_new_tokens=9, batch_size=3)
    policy.stop_tokens = set()
    engine = BuiltinEngine(policy, Runtime())
    first = engine.submit(REQUESTS[:1], config.model_copy(update={"max_new_tokens": 3}))
    live, spared, waiting = engine.submit(REQUESTS[1:4], config)
    list(engine.completed(first))
    engine.abort([live, waiting])
    assert [(p.result().aborted, len(p.result().tokens)) for p in (live, waiting)] == [
        (True, 3),
        (True, 0),
    ]
    list(engine.completed([spared]))
    assert spared.result().tokens == engine.generate(REQUESTS[2:3], config)[0].tokens


def test_threads_share_one_engine():
    policy, config = tiny_policy(), SamplingConfig(max_new_tokens=12)
    engine = BuiltinEngine(policy, Runtime())
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda r: engine.generate([r], config)[0].tokens, REQUESTS))
    assert found == [completion.tokens for completion in generate(policy)]


def test_generation_applies_an_adapter_once_and_leaves_it_to_train():
    policy = tiny_policy(hidden_size=256, intermediate_size=256)  # some layers are packed
    policy.add_lora(2)
    trained = [p for p in policy.parameters() if p.requires_grad]
    for _ in range(2):
        for parameter in trained:
            parameter.data.normal_(std=0.1)
        found = generate(policy, temperature=0)[0]
        expected = naive_logprobs(policy.model, PROMPTS[0], found.tokens)
        assert found.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        assert all(grad.any() for grad in torch.autograd.grad(expected.sum(), trained))
