import pytest
from support.rewards import problem, scoring
from support.services import chat, service

from etude import InputError

RIGHT = "| City | Land | People |\n|---|---|---|\n| Oru | Vel | 1,200 |\n| Tam | Vel | 7 |"


def score(completion, answer=RIGHT, row=None, **keys):
    case = problem(answer=answer, **row or {})
    with scoring("table", **keys) as scorer:
        scorer.require_usable([case], False)
        return scorer([completion], [case])[0]


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (f"So:\r\n```markdown\r\n{RIGHT}\r\n```", 1),
        ("people|**CITY**|Land|More\n:-:|-|-|-\n7|tam|Vel|x\n1200|Oru|Vel.", 1),
        (RIGHT + "\n| Tam | Elsewhere | 9 |", 1),
        (RIGHT.replace("7", "8"), 5 / 6),
        (RIGHT.rpartition("\n")[0], 2 / 3),  # precision 1, recall 1/2
        (RIGHT + "\n| Zed | Vel | 7 |", 0.8),  # precision 2/3, recall 1
        (RIGHT.replace("| Vel | 7 |", "|"), 2 / 3),
        (RIGHT.replace("Land", "State"), 0),
        (f"<think>{RIGHT}</think> I give up.", 0),
        ("| City | Land | People |\n|-|-|-|", 0),
    ],
)
def test_a_table_scores_the_f1_of_its_cells(completion, expected):
    reward = score(completion)
    assert (reward.total, reward.parts["success"]) == (pytest.approx(expected), expected == 1)


def test_rows_are_joined_on_the_columns_that_the_problem_names():
    renamed = RIGHT.replace("Tam", "Tom")
    assert score(renamed).total == 0.5
    assert score(renamed, row={"unique_columns": ["People"]}).total == pytest.approx(5 / 6)
    with pytest.raises(InputError, match=r"names 'peeple'.*Did you mean 'people'"):
        score(renamed, row={"unique_columns": "Peeple"})


def test_a_first_column_that_repeats_is_not_the_only_key():
    years = "Year|Team|Goals\n-|-|-\n2020|p|1\n2020|q|2\n2020|r|3"
    assert score(years.partition("\n2020|q")[0], years).total == 0.5


def test_an_answer_that_is_no_table_is_one_cell():
    assert [score(f"\\boxed{{{said}}}", ["Oru", "Ur"]).total for said in ("ur", "Tam")] == [1, 0]


def test_a_judge_is_asked_only_about_cells_that_differ():
    given = RIGHT.replace("1,200", "1.2k").replace("7", "eight")
    with service() as judge:
        judge.answer = lambda body: chat("yes" if "1.2k" in str(body) else "no")
        assert score(given, url=judge.url, model="m").total == pytest.approx(5 / 6)
        assert len(judge.asked) == 2 and "Give 'people' for Oru" in str(judge.asked)
        judge.answer = lambda body: chat("perhaps")
        assert "no clear yes or no" in score(given, url=judge.url, model="m").failure
