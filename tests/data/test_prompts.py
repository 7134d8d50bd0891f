import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.language import write_rows

from etude import InputError
from etude.data.prompts import DataConfig, Problem, answers_of, load_problems, split_problems

ROWS = [{"question": "Größe\u2028von 6·7?", "answer": "42"}, {"question": "1-1?", "answer": "0"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path="d.jsonl", **config):
    return [(p.prompt, answers_of(p.row)) for p in load_problems(DataConfig(path=path, **config))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        ("\n" + CLEAN.replace("\n", "  \n\n\ufeff")).encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("question", "Question ").replace("answer", "ANSWER").encode(),
        CLEAN.replace('"42"', "42.0").replace('"0"', "0").encode(),
        CLEAN.replace('"42"', '"6 times 7\\n#### 42"').replace('"0"', "[0]").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    Path("d.jsonl").write_bytes(content)
    assert read() == [(row["question"], [row["answer"]]) for row in ROWS]


def test_parquet_with_messages_and_a_nested_answer():
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "1+1?"}]
    rows = [{"prompt": messages, "reward_model": {"ground_truth": 2}, "unit": "cm"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "d.parquet")
    assert read("d.parquet") == [(messages, ["2"])]
    ((prompt, _),) = read(
        "d.parquet", template='{prompt} in {unit}, as \\boxed{answer} or {"a": 1}'
    )
    assert prompt == [
        messages[0],
        {"role": "user", "content": '1+1? in cm, as \\boxed{answer} or {"a": 1}'},
    ]
    Path("d.parquet").write_bytes(Path("d.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read("d.parquet")


def test_braces_in_a_prompt_are_not_a_template():
    write_rows("d.jsonl", [{"prompt": "{answer}", "answer": 1}])
    assert read(template="Q: {prompt}") == [("Q: {answer}", ["1"])]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"question": "a",}', "line 4 is not valid JSON"),
        (b"[" * 100_000, "line 4 is not valid JSON"),
        (b"[1]", "line 4 holds a list"),
        (b'{"answer": 1}', "line 4: 'question' is missing"),
        (b'{"question": 5}', "line 4: 'question' must be text"),
        (b'{"question": [{"role": "user"}]}', "line 4: 'question' must be text"),
        (b'{"question": [{"role": "assistant", "content": "a"}]}', "line 4: the messages end with"),
        (b'{"question": "\\ud83d"}', "line 4: the prompt holds half of a character"),
        (b'{"question": "\xe9"}', "line 4: the text is not valid UTF-8"),
    ],
    ids=range(9),
)
def test_a_broken_line_is_named(line, message):
    Path("d.jsonl").write_bytes(CLEAN.encode() + b"\n" + line)
    with pytest.raises(InputError, match=message):
        read()


@given(st.lists(st.integers(0, 30), min_size=1), st.sampled_from([0.1, 0.5, 3]))
def test_no_prompt_is_on_two_sides_and_the_order_of_rows_has_no_say(numbers, held_out):
    problems = [Problem("", str(number), {"prompt": str(number)}) for number in numbers]
    splits, backwards = split_problems(problems, held_out), split_problems(problems[::-1], held_out)
    sides = [{problem.prompt for problem in side} for side in splits.values()]
    assert sum(map(len, sides)) == len(set.union(*sides)) == len(set(numbers))
    assert splits["test"] == backwards["test"]


def test_a_template_does_not_move_the_split():
    write_rows("d.jsonl", [{"prompt": str(number)} for number in range(50)])
    configs = (DataConfig(path="d.jsonl", template=template) for template in (None, "Q: {prompt}"))
    plain, wrapped = (split_problems(load_problems(config), 0.2)["test"] for config in configs)
    assert [problem.where for problem in plain] == [problem.where for problem in wrapped]
