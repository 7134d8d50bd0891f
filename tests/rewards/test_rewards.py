import asyncio
import math

import numpy as np
import pytest
from support.rewards import problem, scoring

from etude import InputError, NonFiniteError
from etude.rewards import verifiers
from etude.rewards.extract import find_extractor
from etude.rewards.scorer import Reward, RewardConfig


def score(function, *completions, answer=None, **keys):
    with scoring(function, **keys) as scorer:
        return scorer(completions, [problem(answer=answer)] * len(completions))


@pytest.fixture(scope="module")
def maths():
    """One scorer, as its process takes a second or two to start."""
    with scoring("math", timeout=2) as scorer:
        yield scorer


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        *(("42", answer, 1) for answer in (42, "42", 42.0, ["7", "42"])),
        (" 0\n", 0, 1),
        ("", 0, 0),
        ("1,000.", 1000, 1),
        ("paris", "Paris", 1),
        ("420", 42, 0),
        ("-42", 42, 0),
        ("7", "007", 0),
        ("12345678901234567891", 12345678901234567890, 0),
        ("So <answer>42</answer>", 42, 1),
    ],
)
def test_exact(reply, answer, right):
    assert score(verifiers.exact, reply, answer=answer)[0].total == right


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("It is \\boxed{\\frac{1}{2}}.", "0.5", 1),
        ("The answer is 42.", 42, 1),
        ("so $x^2+2x+1$", "\\boxed{(x+1)^2}", 1),
        ("2\\sqrt{2}", "\\sqrt{8}", 1),
        ("\\boxed{0}", 0, 1),
        ("#### 1,000", "1000", 1),
        ("\\boxed{41}", 42, 0),
        ("", 42, 0),
    ],
)
def test_math(maths, reply, answer, right):
    assert maths([reply], [problem(answer=answer)])[0].total == right


def test_a_reference_that_does_not_parse_is_a_failure_and_its_row_is_reported(maths):
    for reward in maths(["", "\\frac{"], [problem(answer="\\frac{")] * 2):
        assert "line 9" in reward.failure and "can't parse" in reward.failure
    with pytest.raises(InputError, match="line 3: math-verify can't parse"):
        maths.require_usable([problem(2, answer=0), problem(3, answer="\\frac{")], False)


def test_a_blow_up_in_math_verify_fails_alone(maths):
    replies = ["\\boxed{9^{9^{9^{9}}}}", "\\boxed{\\frac{4}{2}}"]
    blown, fine = maths(replies, [problem(answer=2)] * 2)
    assert "over 2 s" in blown.failure and fine.total == 1


@pytest.mark.parametrize("name", ["exact", "f1", "choice"])
def test_a_row_without_an_answer_is_refused_or_else_fails(name):
    with scoring(name) as scorer:
        assert scorer(["A"], [problem()])[0].failure
        with pytest.raises(InputError, match="line 9 has no answer"):
            scorer.require_usable([problem()], False)


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("a tall iron tower", ["Big Ben", "Eiffel Tower"], 2 * (1 / 3 * 1 / 2) / (1 / 3 + 1 / 2)),
        ("tower tower tower", "tower", 0.5),
        ("", "tower", 0),
        ("", "The", 0),
    ],
)
def test_f1(reply, answer, expected):
    (reward,) = score("f1", reply, answer=answer)
    assert reward.total == pytest.approx(expected) and reward.parts["success"] == (expected == 1)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (
            "think_answer",
            "<think>a\nb</think>\n<answer>1</answer>\n",
            [
                "<think> </think><answer>1</answer>",
                "<answer>1</answer><think>a</think>",
                "<think>a</think><answer>1</answer><answer>2</answer>",
                "<think>a</think><answer>1</answer> or 2",
            ],
        ),
        ("think", "<think>a</think>1", ["<think>a</think>", "<think>a", "1"]),
        ("answer", "So <answer>1</answer>", ["<answer></answer>", "<answer>1"]),
        ("boxed", "\\boxed{1}.", ["\\boxed{}", "\\boxed{1"]),
        (r"^\d+$", "12", ["12 apples"]),
    ],
)
def test_format(pattern, good, bad):
    rewards = score("format", good, *bad, pattern=pattern)
    assert [(r.total, r.parts) for r in rewards] == [(1, {}), *[(0, {})] * len(bad)]


def test_length():
    rewards = score("length", *("a " * n for n in (0, 1, 2, 4, 5, 9)), min_length=2, max_length=4)
    assert [reward.total for reward in rewards] == [0, 0.5, 1, 1, 0.75, 0]
    assert score("length", "abcdef", max_length=4, unit="characters")[0].total == 0.5


def test_a_sum_logs_each_part_and_takes_success_from_correctness():
    plus = {"format": 0.5, "own": {"name": "support.rewards:two_parts", "weight": 0}}
    right, wrong = score("exact", "7", "<answer>8</answer>", answer=7, plus=plus, pattern="answer")
    own = {"own": 3, "own/a": 1, "own/b": 2}
    assert right == Reward(1, {"exact": 1, "format": 0, "success": 1} | own, "7")
    assert wrong == Reward(0.5, {"exact": 0, "format": 1, "success": 0} | own, "8")
    (reward,) = score("format", "It is (b).", answer="B", plus={"choice": 2, "exact": 1})
    assert (reward.total, reward.parts["success"], reward.extracted) == (2, 1, "B")


def test_scale_and_shift():
    rewards = score("exact", "7", "8", answer=7, scale=10, shift=-5)
    assert [(r.total, r.parts["success"]) for r in rewards] == [(5, 1), (-5, 0)]


def test_one_failed_part_fails_the_sum():
    (reward,) = score(lambda completion, row: 1 / 0, "7", answer=7, plus={"exact": 1})
    assert "ZeroDivisionError" in reward.failure and not reward.parts


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("exact", {"plus": {"fromat": 1}}, "Did you mean 'format'"),
        ("exact", {"plus": {"format": {"wieght": 1}}}, "reward.plus.format: .*'weight'"),
        ("exact", {"plus": {"format": "much"}}, "reward.plus.format: weight"),
        ("exact", {"plus": {"exact": 1}}, "label is taken"),
        ("format", {"pattern": "thnik"}, "Did you mean 'think'"),
        ("format", {"pattern": "("}, "broken regular expression"),
        ("length", {}, "needs reward.max_length"),
        ("length", {"min_length": 3, "max_length": 2}, "no higher"),
        ("http", {"url": "localhost"}, "needs reward.url"),
        ("judge", {}, "needs reward.url"),
        ("model", {}, "needs reward.model"),
    ],
)
def test_bad_settings(name, keys, message):
    with pytest.raises(InputError, match=message):
        score(name, **keys)


def test_what_a_stored_model_may_not_ask_for_without_trust():
    assert RewardConfig(name="math", url="http://a", plus={"format": 1}).needs_trust() == {}
    plus = {"task": 1, "own": {"name": "m:f"}, "judge": 1, "http": {"url": "http://b"}}
    assert RewardConfig(url="http://a", plus=plus).needs_trust() == {
        "reward.plus.own": "m:f",
        "reward.plus.task": "task",
        "reward.url": "http://a",
        "reward.plus.http.url": "http://b",
    }


@pytest.mark.parametrize(
    ("way", "text", "found"),
    [
        ("last_number", "22 - 23 = -1.", "-1"),
        ("last_number", "22-23", "23"),
        ("last_number", "1,2,3 or 1,234.5", "1,234.5"),
        ("last_number", "none", None),
        ("boxed", "\\boxed{1} \\boxed{\\frac{1}{2}} x", "\\frac{1}{2}"),
        ("boxed", "\\boxed{1", None),
        ("last_line", "a\nb c\n\n", "b c"),
        (r"is (\w+)", "is a, is b", "b"),
    ],
)
def test_extraction(way, text, found):
    assert find_extractor(way)(text) == found


def test_an_async_function_runs_concurrently_with_messages_even_inside_an_event_loop():
    arrived = []

    async def reward(completion, row, messages):
        arrived.append(messages)
        while len(arrived) < 2:
            await asyncio.sleep(0)
        return {"length": len(completion), "peers": np.int64(len(arrived)), "success": True}

    async def notebook():
        return score(reward, "a", "bb")

    assert [r.total for r in asyncio.run(notebook())] == [3, 4]
    assert arrived[0] == [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def test_a_part_named_reward_is_the_total():
    (reward,) = score(lambda completion, row: {"reward": 0.5, "format": 1}, "a")
    assert (reward.total, reward.parts) == (0.5, {"format": 1})


@pytest.mark.parametrize(
    ("result", "error"),
    [(None, InputError), ("1", InputError), ({}, InputError), (math.nan, NonFiniteError)],
)
def test_a_result_that_is_no_number_names_its_row(result, error):
    with pytest.raises(error, match=r"d\.jsonl, line 9"):
        score(lambda completion, row: result, "a")


def test_a_vote_counts_the_spellings_of_an_answer_as_one():
    def keys(*answers):
        return {verifiers.vote_key(Reward(0, {}, answer)) for answer in answers}

    assert len(keys("1,000", "1000.0", "$1000$")) == len(keys("(B)", "b", "B.")) == 1
    assert len(keys("0", "1", "(B)", "C", "007", "7", None)) == 7
    assert keys(None, "", " ") == {None}
