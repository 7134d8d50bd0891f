import copy
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.language import ARCHITECTURES, naive_logprobs, tiny_model, tiny_policy, tiny_tokenizer
from torch.nn.utils.rnn import pad_sequence

from etude.core.batch import Shared
from etude.policies import language
from etude.policies.linear import FastLinear, packed_weights, use_fast_linear
from etude.policies.logits import score_tokens
from etude.policies.packing import Tree


def assert_same_as_naive(policy, plain, prompts, completions):
    def table(rows):
        return pad_sequence([*map(torch.tensor, rows)], True), torch.tensor([*map(len, rows)])

    (tokens, length), (prompt_tokens, prompt_length) = table(completions), table(prompts)
    shared = Shared(tokens=prompt_tokens, length=prompt_length)
    obs = {"prompts": shared, "prompt": torch.arange(len(prompts)), "length": length}
    found = policy.evaluate(obs, tokens)["logprob"]
    pairs = zip(prompts, completions, strict=True)
    expected = pad_sequence(
        [naive_logprobs(plain, *pair, policy.temperature) for pair in pairs], True
    )
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    gradients = [
        torch.autograd.grad((logprobs * weights).sum(), list(model.parameters()))
        for logprobs, model in ((found, policy), (expected, plain))
    ]
    torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_architecture_gives_the_naive_gradient(architecture):
    prompts = [[5, 6, 7, 8, 9]] * 3 + [[5, 6, 2]] * 2
    completions = [[3, 4, 0], [3, 4, 0], [0], [9, 8, 7, 6], [3, 4]]
    policy = tiny_policy(architecture, temperature=0.7)
    assert_same_as_naive(policy, tiny_model(architecture).eval(), prompts, completions)
    special = {"mistral": 6, "gemma2": 0, "granite": 0, "bloom": 0, "mamba": 0}
    assert policy.shared_up_to == special.get(architecture, math.inf)
    assert len(policy.blocks()) == 2


POLICY, PLAIN = tiny_policy(), tiny_model().eval()
few_tokens = st.lists(st.sampled_from([0, 3, 4]), min_size=1, max_size=5)


@given(st.lists(st.tuples(few_tokens, few_tokens), min_size=1, max_size=6))
def test_any_pattern_of_shared_tokens_gives_the_naive_gradient(pairs):
    assert_same_as_naive(POLICY, PLAIN, *zip(*pairs, strict=True))


def test_logits_in_chunks_give_the_naive_gradient(monkeypatch):
    monkeypatch.setattr(language, "_LOGITS_AT_ONCE", 3 * 43)
    assert_same_as_naive(POLICY, PLAIN, [[5, 6]] * 2, [[1, 2, 3, 4, 5, 6], [7, 8]])


def test_a_shared_token_is_computed_once():
    tree = Tree(
        [[1, 2, 3], [1, 2, 3], [1, 2, 3], [1, 4]], [[7], [7], [8, 9], []], torch.device("cpu")
    )
    assert tree.tokens.tolist() == [1, 2, 3, 4, 7, 8, 9]
    assert tree.positions.tolist() == [0, 1, 2, 1, 3, 3, 4]
    tree = Tree([[1, 2, 3], [1, 2, 4], [5], [5]], [[], [], [6, 7, 8], [6, 9]], torch.device("cpu"))
    assert tree.tokens.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9]
    assert tree.paths == [[0, 1, 2], [0, 1, 3], [4, 5, 6, 7], [4, 5, 8]]


def test_the_gradients_of_log_probability_and_entropy_are_autograds():
    logits, tokens = torch.randn(5, 2**17).mul(3).requires_grad_(), torch.arange(5)
    reference = torch.distributions.Categorical(logits=logits / 0.5)
    results = score_tokens(logits, tokens, 0.5), (reference.log_prob(tokens), reference.entropy())
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    grads = [torch.autograd.grad((2 * a + 3 * b).sum(), logits) for a, b in results]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("blas_is_slow", [False, True])
def test_the_fast_linear_layer_is_a_linear_layer(blas_is_slow, monkeypatch):
    monkeypatch.setattr("etude.policies.linear.blas_is_slow", lambda: blas_is_slow)
    plain = torch.nn.Linear(256, 300)
    fast, x = copy.deepcopy(plain), torch.randn(2, 7, 256, requires_grad=True)
    use_fast_linear(fast)
    assert isinstance(fast, FastLinear) == torch.backends.mkl.is_available()
    grads = [torch.autograd.grad(m(x).square().sum(), [x, *m.parameters()]) for m in (fast, plain)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        with packed_weights(fast, rows=4):
            torch.testing.assert_close(fast(x), plain(x))
        fast.weight.zero_()
        torch.testing.assert_close(fast(x)[0, 0], fast.bias)  # no stale copy stays


def test_new_shapes_do_not_pile_up_in_memory():
    code = (
        "import torch\n"
        "from etude.policies import linear\n"
        "linear.blas_is_slow = lambda: True\n"
        "from etude.run.checks.learning import process_bytes\n"
        "layer = torch.nn.Linear(576, 192)\n"
        "linear.use_fast_linear(layer)\n"
        "for rows in range(400, 150, -1):\n"
        "    layer(torch.randn(rows, 576, requires_grad=True)).sum().backward()\n"
        "    print(process_bytes())\n"
    )
    # Through a shell, as a direct child starts with this process's peak.
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, code]
    peaks = [int(line) for line in subprocess.check_output(command).split()]
    assert peaks[-1] - peaks[49] < 50e6


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "granite", "mamba"])
def test_no_more_logits_than_one_chunk_are_made_or_kept(architecture, monkeypatch):
    monkeypatch.setattr(language, "_LOGITS_AT_ONCE", 4 * 43)
    policy, made, kept = tiny_policy(architecture), [], []
    head = policy.model.get_output_embeddings()
    head.register_forward_hook(lambda _, x, logits: made.append(logits.numel()))
    tokens = torch.randint(43, (6, 20))
    shared = Shared(tokens=tokens[:1], length=torch.tensor([20]))
    obs = {"prompts": shared, "prompt": tokens[:, 0] * 0, "length": torch.full((6,), 20)}

    def keep(x):
        kept.append(x.numel() * (x.shape[-1:] == (43,) and len(x) != 32))
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        logprob = policy.evaluate(obs, tokens)["logprob"]
    logprob.sum().backward()
    assert max(made) == 4 * 43 and 0 < sum(kept) <= 2 * 4 * 43 + 43


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_still_scored_rightly():
    def doubled(_, inputs, outputs):
        outputs.logits = 2 * outputs.logits

    models = tiny_model(), tiny_model().eval()
    for model in models:
        model.register_forward_hook(doubled)
    policy = language.LanguagePolicy(models[0], POLICY.tokenizer)
    assert_same_as_naive(policy, models[1], [[5, 6], [7]], [[1, 2, 3], [7, 8]])


def test_special_tokens_that_were_never_learned_do_not_cost_the_fast_path():
    model = tiny_model()
    model.get_input_embeddings().weight.data[:16] = torch.nan
    assert language.LanguagePolicy(model, tiny_tokenizer()).shared_up_to > 0
