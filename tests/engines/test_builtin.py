import math

import pytest
import torch
from support.language import ARCHITECTURES, END, naive_logprobs, tiny_model, tiny_policy

from etude.core.devices import Runtime
from etude.engines.builtin import BuiltinEngine
from etude.engines.interface import Request, SamplingConfig
from etude.engines.sampling import draw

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


def test_finished_sequences_leave_the_batch_and_a_prompt_is_read_once():
    policy, seen = tiny_policy(), []
    policy.stop_tokens = set(range(8))
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, x, y: seen.append(x[0].numel())
    )
    completions = generate(policy)
    assert sum(seen) == 4 + 2 + 3 + sum(len(completion.tokens) - 1 for completion in completions)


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
    assert after.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
