import pytest
from support.rewards import problem, scoring

from etude import InputError

CITIES = ["London", "Paris", "New York", "York"]


def read(reply, choices=CITIES, answer="B"):
    with scoring("choice") as scorer:
        return scorer([reply], [problem(answer=answer, choices=choices)])[0]


@pytest.mark.parametrize("choices", [CITIES, None])
@pytest.mark.parametrize(
    "reply",
    [
        *("B", "b", "(b)", "B.", "**B**", "B) Paris", "B. Paris", "Option B", "b) Paris"),
        *("\\boxed{\\text{B}}", "<answer> B </answer>", "#### B", "Answer: b", "**Answer:**\nB"),
        "The answer is (B).",
        "The answer is b.",
        "The correct option is B, not A.",
        "I think B is right.",
        "A city on the Seine, so B.",
        "It's B. A river runs through it.",
        "A is wrong. C is not in France. It must be B.",
        "The answer is B because A and C lie elsewhere.",
        "The answer is B. Option A is in England, and option C is in the U.S.",
        "A: in England\nB: in France\nC: in America\nSo the answer is B",
        "I thought the answer is A, but the final answer is B.",
        "<think>The answer is A. Or C?</think>I choose B",
    ],
)
def test_one_option_is_read_however_it_is_put(reply, choices):
    reward = read(reply, choices)
    assert (reward.extracted, reward.total, reward.parts) == ("B", 1, {"success": 1})


@pytest.mark.parametrize(
    "reply",
    [
        *("", "I don't know.", "A B C D", "A, B", "AB", "(A) (B)", "b or c", "B/C", "A or B", "E"),
        *("Not B.", "B is wrong.", "Paris or London", "B or London", "London or B", "B. London"),
        *("\\boxed{A} \\boxed{B}", "<answer>B, C</answer>", "A. London\nB. Paris"),
        "The answer is B or C.",
        "The answer is A and B.",
        "The answer is B. Or maybe C.",
        "The answer is B. C. D.",
        "The answer is not B.",
        "The answer is A. The answer is B.",
        "A: the answer is A\nB: the answer is B",
    ],
)
def test_several_options_or_none_do_not_pay(reply):
    reward = read(reply)
    assert (reward.extracted, reward.total) == (None, 0)


@pytest.mark.parametrize(
    ("reply", "choices", "letter"),
    [
        ("paris.", CITIES, "B"),
        ("The answer is New York.", CITIES, "C"),
        ("It is in York", CITIES, "D"),
        ("The answer is A", CITIES, "A"),
        ("The answer is a city called Paris.", CITIES, "B"),
        ("The answer is vitamin C.", ["Vitamin D", "Vitamin C", "Iron"], "B"),
        ("C. Both A and B", ["x1", "x2", "Both A and B"], "C"),
        ("The answer is B, 1 more than 3.", [1, 4, 3], "B"),
        ("It is 1.5", [1, 5, 1.5], "C"),
    ],
)
def test_an_option_by_its_text(reply, choices, letter):
    assert read(reply, choices).extracted == letter


def test_the_reference_is_a_letter_or_a_text_and_never_a_number():
    assert read("B", answer="(b)").total == read("B", answer="Paris").total == 1
    assert read("A").total == 0
    for answer in (1, "E", "Rome"):
        with scoring("choice") as scorer, pytest.raises(InputError, match=r"line 9.*A, B, C, D\."):
            scorer.require_usable([problem(answer=answer, choices=CITIES)], False)
