import asyncio
import math

import numpy as np
import pytest

from etude import InputError, NonFiniteError
from etude.data.prompts import Problem
from etude.rewards import verifiers
from etude.rewards.extract import find_extractor
from etude.rewards.scorer import Reward, RewardConfig, Scorer


def score(function, *completions, answer=None, extract="auto"):
    problem = Problem("d.jsonl, line 9", "q", {"prompt": "q", "answer": answer})
    scorer = Scorer(RewardConfig(extract=extract), function)
    try:
        return scorer(completions, [problem] * len(completions))
    finally:
        scorer.close()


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
def test_math(reply, answer, right):
    assert score(verifiers.math, reply, answer=answer)[0].total == right


def test_two_failures_to_parse_are_not_equal_and_the_row_is_reported(capsys):
    assert [r.total for r in score(verifiers.math, "", "\\frac{", answer="\\frac{")] == [0, 0]
    assert "is not maths" in capsys.readouterr().err
    with pytest.raises(InputError, match="line 3: math-verify can't parse"):
        verifiers.require_usable(
            verifiers.math, [("line 2", {"answer": 0}), ("line 3", {"answer": "\\frac{"})], False
        )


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
