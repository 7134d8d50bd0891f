import base64
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from support.language import write_rows

from etude import InputError
from etude.data.prompts import (
    DataConfig,
    answers_of,
    as_text,
    fill_template,
    for_model,
    is_templated,
    load_splits,
    problem_of,
)

IMAGE = {"type": "image"}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(content):
    return {"type": "text", "text": content}


def png(shade):
    Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def read(*rows, path="d.jsonl", replies=False, **config):
    if path.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
    elif path.endswith(".json"):
        Path(path).write_text(json.dumps(rows))
    else:
        write_rows(path, rows)
    config = DataConfig(path=path, **{"held_out": 0} | config)
    return list(load_splits(config, replies=replies)["train"])


SYSTEM = {"role": "system", "content": "s"}
TALK = [user("a"), assistant("b"), user("q")]
SHARED = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]
LAYOUTS = {
    "rlinf": ({"prompt": "q", "solutions": ["r", "x"], "task": "math"}, "q", "r", ["r", "x"]),
    "verl": (
        {"prompt": [user("q")], "reward_model": {"ground_truth": 2.0}},
        [user("q")],
        "2",
        ["2"],
    ),
    "gsm8k": ({"question": "q", "answer": "so\n#### 7"}, "q", "so\n#### 7", ["7"]),
    "worked": ({"problem": "q", "solution": "so 7", "answer": 7}, "q", "so 7", ["7"]),
    "trl": ({"prompt": "q", "completion": " r"}, "q", " r", ["r"]),
    "trl chat": ({"prompt": TALK, "completion": [assistant("r")]}, TALK, "r", ["r"]),
    "trl pair": ({"prompt": "q", "chosen": "r", "rejected": "x"}, "q", "r", ["r"]),
    "trl whole": ({"prompt": "q", "chosen": [user("q"), assistant("r")]}, "q", "r", ["r"]),
    "trl implicit": ({"chosen": [*TALK, assistant("r")], "rejected": TALK}, TALK, "r", ["r"]),
    "trl label": ({"prompt": "q", "completion": "r", "label": True}, "q", "r", ["r"]),
    "alpaca": ({"instruction": "q", "input": "i", "output": "r"}, "q\ni", "r", ["r"]),
    "alpaca chat": (
        {"instruction": "q", "input": "", "output": "r", "system": "s", "history": [["a", "b"]]},
        *([SYSTEM, *TALK], "r", ["r"]),
    ),
    "sharegpt": ({"conversations": SHARED, "system": "s"}, [SYSTEM, user("q")], "r", ["r"]),
    "openai": ({"messages": [*TALK, assistant("r")]}, TALK, "r", ["r"]),
    "parts": ({"messages": [user([text("q")]), assistant([text("r")])]}, [user("q")], "r", ["r"]),
}


@pytest.mark.parametrize("path", ["d.jsonl", "d.parquet"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_found_from_its_columns(name, path):
    row, prompt, reply, answers = LAYOUTS[name]
    for replies in (False, True):
        (problem,) = read(row, path=path, replies=replies)
        assert (problem.prompt, problem.reply) == (prompt, assistant(reply))
        assert answers_of(problem.row) == answers


def test_alpacas_input_is_not_added_where_the_recipe_has_a_say():
    row = LAYOUTS["alpaca"][0]
    assert read(row, template="{input}: {prompt}")[0].prompt == "i: q"
    assert read(row, prompt_key="instruction")[0].prompt == "q"


def test_only_fine_tuning_needs_a_reply_and_skips_bad_completions():
    rows = [
        {"prompt": "q", "completion": word, "label": word == "good"} for word in ("bad", "good")
    ]
    assert [problem.reply for problem in read(*rows)] == [None, assistant("good")]
    assert [problem.reply for problem in read(*rows, replies=True)] == [assistant("good")]
    assert read({"prompt": "q", "mine": "r"}, reply_key="mine")[0].reply == assistant("r")
    with pytest.raises(InputError, match=r"line 1: there is no reply.*data.reply_key.*mine"):
        read({"prompt": "q", "mine": "r"}, replies=True)


def test_fine_tuning_takes_the_whole_conversation_up_to_its_last_reply():
    row = {"prompt": "a", "messages": [*TALK, assistant("r"), user("thanks")]}
    assert read(row)[0].prompt == "a"
    (problem,) = read(row, replies=True)
    assert (problem.prompt, problem.reply) == (TALK, assistant("r"))


def test_tool_calls_of_openai_and_sharegpt_come_out_alike():
    schema, arguments = {"name": "add", "parameters": {"type": "object"}}, {"a": 1}
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "2"}
    spelt = call | {"function": {"name": "add", "arguments": json.dumps(arguments)}}
    sent = called | {"content": None, "tool_calls": [spelt]}
    tools = [{"type": "function", "function": schema}]
    openai = {"messages": [user("q"), sent, result, sent], "tools": tools}
    turn = {"from": "function_call", "value": json.dumps(call["function"])}
    turns = [SHARED[0], turn, {"from": "observation", "value": "2"}, turn]
    sharegpt = {"conversations": turns, "tools": json.dumps([schema])}
    for row, path in [(openai, "d.jsonl"), (openai, "d.parquet"), (sharegpt, "d.json")]:
        (problem,) = read(row, path=path, replies=True, template="{prompt}!")
        assert (problem.prompt, problem.reply) == ([user("q!"), called, result], called)
        assert problem.row["tools"] == tools
    spelt["function"]["arguments"] = "{broken"
    with pytest.raises(InputError, match="must be a JSON object"):
        read(openai, replies=True)


@pytest.mark.parametrize("prompt", ["<|im_start|>user\nq", "<\uff5cUser\uff5c>q", "<s>[INST] q"])
def test_a_templated_prompt_is_known_by_its_start(prompt):
    assert is_templated(prompt) and not is_templated(f"What is {prompt}?")


def test_images_in_every_form_travel_with_the_problems():
    Path("set/pictures").mkdir(parents=True)
    Path("set/pictures/a.png").write_bytes(png(1))
    url = "data:image/png;base64," + base64.b64encode(png(1)).decode()
    inline = user([{"type": "image_url", "image_url": {"url": url}}, text("q")])
    rows = [
        ("parquet", {"problem": "<image>q", "images": [{"bytes": png(1), "path": None}]}),
        ("parquet", {"question": "q", "image": {"bytes": None, "path": "pictures/a.png"}}),
        ("parquet", {"prompt": [user([IMAGE, text("q")])], "image": png(1)}),
        ("jsonl", {"question": "q", "image": url}),
        ("jsonl", {"messages": [inline]}),
        ("jsonl", {"question": "q", "Image": "pictures\\a.png"}),
    ]
    for suffix, row in rows:
        (problem,) = read(row, path=f"set/d.{suffix}")
        assert (problem.prompt, problem.images) == ([user([IMAGE, text("q")])], (png(1),))
    sent = pickle.dumps(load_splits(DataConfig(path="set/d.jsonl", held_out=0)))
    Path("set").rename("gone")
    assert pickle.loads(sent)["train"][0] == problem


def test_images_keep_their_places_through_templates():
    row = {"problem": "<image>Is <image> it?", "images": [png(1), png(2)], "answer": "no"}
    (problem,) = read(row, path="d.parquet", template="Q: {prompt}")
    assert problem.prompt == [user([IMAGE, text("Q: Is "), IMAGE, text(" it?")])]
    assert problem.reply == assistant([text("no")])
    assert for_model(problem.prompt, "s", True)[0] == SYSTEM | {"content": [text("s")]}
    assert as_text(fill_template("{answer}", problem.prompt, row)) == "<image><image>no"
    (problem,) = read(row | {"problem": "q"}, path="d.parquet", template="<image>{prompt}<image>")
    assert problem.prompt == [user([IMAGE, text("q"), IMAGE])]


def test_the_same_text_with_another_image_is_another_prompt():
    rows = [{"question": "How many?", "image": png(shade // 2)} for shade in range(40)]
    kept = read(*rows, path="d.parquet", held_out=4)
    assert len(kept) == 2 * len({problem.images for problem in kept}) == 2 * (20 - 4 - 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "image": "https://pictures.invalid/a.png"}, "never fetched"),
        ({"prompt": "q", "image": "a.png"}, "no image file .*a.png"),
        ({"prompt": "q", "image": {"path": "d.jsonl"}}, "no image that can be used"),
        ({"prompt": "<image><image>", "image": "one.png"}, "places for 2 images"),
        ({"prompt": [user([IMAGE])]}, "an image that the row lacks"),
    ],
)
def test_a_wrong_image_is_named(row, message):
    Path("one.png").write_bytes(png(0))
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read(row)


def test_text_stays_text_without_images():
    assert (
        read({"prompt": "<image> in SVG?", "image": "python:3.11"})[0].prompt == "<image> in SVG?"
    )
    assert read({"prompt": "q", "image": "a.png"}, image_keys=[])[0].prompt == "q"


def test_a_row_for_predict_may_hold_paths_pil_images_and_arrays():
    Path("a.png").write_bytes(png(7))
    for image in ("a.png", Path("a.png"), Image.open("a.png"), np.full((2, 2, 3), 7, np.uint8)):
        row = {"prompt": "q", "image": image, "choices": ["x", "y"]}
        problem = problem_of(row, DataConfig(prompt_key="riddle", answer_key="solved"))
        assert as_text(problem.prompt) == "<image>q\nA. x\nB. y"
        assert np.asarray(Image.open(io.BytesIO(problem.images[0]))).mean() == 7
    with pytest.raises(InputError, match="uint8 array"):
        problem_of({"prompt": "q", "image": np.zeros((2, 2, 3))}, DataConfig())


@pytest.mark.parametrize(
    "cells",
    [
        {"choices": ["red", "blue"], "answer": 1},
        {"choices": ["red", "blue"], "answer": 2},
        {"choices": "['red', 'blue']", "correct_answer": "1"},
        {"options": ["A) red", "B) blue"], "answer": "(b)"},
        {"choices": {"text": ["red", "blue"], "label": ["A", "B"]}, "answerKey": "B"},
        {"A": "red", "B": "blue", "C": "", "answer": "B"},
        {"choices": ["red", "blue"], "answer": "Blue"},
    ],
)
def test_choices_are_listed_and_the_answer_is_a_letter(cells):
    (problem,) = read({"question": "q"} | cells, path="d.json")
    assert (problem.prompt, problem.reply) == ("q\nA. red\nB. blue", assistant("B"))
    assert (problem.row["choices"], problem.row["answer"]) == (["red", "blue"], "B")


def test_choices_are_listed_once_and_in_a_lone_text_file_only_on_request(capsys):
    row, keys = {"question": "q", "choices": ["x", "y"], "answer": 0}, {"choice_keys": "choices"}
    assert [(p.prompt, p.row["answer"]) for p in read(row)] == [("q", 0)]
    assert "data.choice_keys=choices" in "".join(capsys.readouterr())
    assert read(row, template="{prompt} {choices}")[0].prompt == "q ['x', 'y']"
    assert read(row, template="{choices}\n{prompt}", **keys)[0].prompt == "A. x\nB. y\nq"
    assert read(row | {"question": "(A) x (B) y?"}, **keys)[0].prompt == "(A) x (B) y?"
    assert read(row | {"image": png(0)}, path="d.parquet")[0].row["answer"] == "A"


def test_lettered_columns_are_no_choices_unless_the_answers_are_letters():
    (problem,) = read({"question": "1+2?", "a": 1, "b": 2, "c": 3, "answer": 3}, path="d.json")
    assert (problem.prompt, problem.row["answer"]) == ("1+2?", 3)


def test_other_rows_or_a_key_settle_an_ambiguous_answer():
    row = {"question": "q", "choices": ["1", "2", "3"], "answer": 1}
    with pytest.raises(InputError, match=r"row 1: .* A \(data.choice_answer=text\) or B"):
        read(row, path="d.json")
    assert read(row, path="d.json", choice_answer="text")[0].row["answer"] == "A"
    assert read(row, row | {"answer": 0}, path="d.json")[0].row["answer"] == "B"
    with pytest.raises(InputError, match="names none of the 3 choices"):
        read(row | {"answer": "E"}, path="d.json")
