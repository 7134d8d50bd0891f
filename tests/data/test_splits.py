import csv
import hashlib
import json
import pickle
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.language import write_rows

from etude import InputError
from etude.data.problems import source
from etude.data.prompts import DataConfig, absolute_paths, load_splits

SIDES = ("train", "validation", "test")


def write(path, numbers):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_rows(path, [{"prompt": str(number)} for number in numbers])


def numbers_of(path, **config):
    splits = load_splits(DataConfig(path=path, **config))
    return [[int(problem.prompt) for problem in splits[side]] for side in SIDES]


def everything(splits):
    return [list(splits[side]) for side in SIDES]


@pytest.fixture
def large(monkeypatch):
    """Call it to have every source count as very large."""

    def switch():
        monkeypatch.setattr(source, "LARGE_ROWS", 5)
        monkeypatch.setattr(source, "FIRST_ROWS", 5)

    return switch


@given(st.lists(st.integers(0, 30), min_size=1), st.sampled_from([0.1, 0.5, 3]))
def test_no_prompt_is_on_two_sides_and_the_order_of_rows_has_no_say(numbers, held_out):
    write("a.jsonl", numbers)
    write("b.jsonl", numbers[::-1])
    sides = numbers_of("a.jsonl", held_out=held_out)
    assert sum(len(set(side)) for side in sides) == len(set().union(*sides)) == len(set(numbers))
    assert sides[2] == numbers_of("b.jsonl", held_out=held_out)[2]


def test_a_template_does_not_move_the_split():
    write("d.jsonl", range(50))
    assert numbers_of("d.jsonl") == numbers_of("d.jsonl", template="0{prompt}")


def test_stored_runs_keep_their_split_and_fingerprint():
    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

    rows = [{"Question": f"é{i % 30}", "Solution": i} for i in range(40)]
    splits = load_splits(DataConfig(path=str(write_rows("d.jsonl", rows))))
    texts = [row["Question"] for row in rows]
    order = sorted(set(texts), key=lambda text: digest([{"role": "user", "content": text}]))
    found = [[problem.prompt for problem in side] for side in everything(splits)]
    assert found == [[text for text in texts if text not in order[:5]], order[3:5], order[:3]]
    stored = [digest(row | {"prompt": row["Question"], "answer": row["Solution"]}) for row in rows]
    assert splits.fingerprints()["the data"] == digest(stored)


def test_a_given_test_file_is_kept_out_of_training(capsys):
    write("d.jsonl", range(30))
    write("held.jsonl", [50, 3, 4, 3])
    train, validation, test = numbers_of("d.jsonl", test_path="held.jsonl")
    assert (test, len(validation)) == ([50, 3, 4], 2)
    assert sorted(train + validation) == [number for number in range(30) if number not in test]
    assert "2 training rows have a prompt that is held out" in capsys.readouterr().err
    assert len(numbers_of("d.jsonl", test_path="held.jsonl", held_out="all")[2]) == 30
    config = DataConfig(path="d.jsonl", test_path="held.jsonl")
    before = load_splits(config).fingerprints()
    write("held.jsonl", [51, 3, 4, 3])
    assert load_splits(config).fingerprints() != before
    assert absolute_paths(config)["data.test_path"] == str(Path("held.jsonl").resolve())


def test_shards_are_read_in_the_order_of_their_numbers():
    write("whole.jsonl", range(30))
    for number, part in [(1, range(10)), (2, range(10, 20)), (10, range(20, 30))]:
        write(f"set/part-{number}.jsonl", part)
    for other in ("._part-1.jsonl", "dataset_info.json", "notes.txt"):
        Path("set", other).write_text("no rows")
    assert numbers_of("set") == numbers_of("whole.jsonl")


def test_a_folders_own_splits_are_used():
    write("set/main/train-00000-of-00001.jsonl", range(6))
    write("set/main/dev/0.jsonl", [4, 5])
    write("set/other/train.jsonl", [9])
    assert numbers_of("set", subset="main", held_out=0) == [[0, 1, 2, 3], [], [4, 5]]
    write("set/main/test.jsonl", [5, 7])
    assert numbers_of("set", subset="main") == [[0, 1, 2, 3], [4], [5, 7]]
    assert sorted(numbers_of("set", subset="main", held_out="all")[2]) == [5, 7]
    with pytest.raises(InputError, match="holds no data file"):
        numbers_of("set", subset="none")


def turns(number, count, keys=("role", "content"), roles=("user", "assistant")):
    texts = [f'{number} "{turn}"\\\n' for turn in range(count)]
    return [dict(zip(keys, (roles[i % 2], text), strict=True)) for i, text in enumerate(texts)]


SHAPES = {
    "text": lambda i: {"question": f'{i % 50}, "a"\\\n\t\x01', "answer": i},
    "accents": lambda i: {"question": f"{i} é😀"},
    "delete": lambda i: {"question": f"{i} \x7f"},
    "messages": lambda i: {"messages": turns(i, 1 + i % 4)},
    "named": lambda i: {"messages": [turns(i, 1)[0] | {"name": "n" if i % 2 else None}]},
    "sharegpt": lambda i: {
        "conversations": turns(i, 2 + i % 3, ("from", "value"), ("human", "gpt"))
    },
    "system": lambda i: {"instruction": str(i), "system": "s" * (i % 2), "output": "r"},
    "told": lambda i: {"conversations": turns(i, 2), "system": " s"[: i % 3]},
    "choices": lambda i: {"question": "q", "choices": [f"A. {i}", "B. x "[i % 2 :]], "answer": "B"},
    "letters": lambda i: {"question": "q", "A": str(i), "B": "x", "C": "y", "answer": "C"},
    "alpaca": lambda i: {"instruction": str(i), "input": ["", " ", "x"][i % 3], "output": "r"},
}


@pytest.mark.parametrize("path", ["d.jsonl", "d.json", "d.parquet", "d.csv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_large_source_gives_what_a_small_one_would(shape, path, large):
    rows = list(map(SHAPES[shape], range(60)))
    write_rows("d.jsonl", rows)
    Path("d.json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "d.parquet", row_group_size=25)
    with open("d.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    small = load_splits(DataConfig(path=path))
    large()
    sent = pickle.dumps(load_splits(DataConfig(path=path)))
    Path(path).unlink()
    assert everything(pickle.loads(sent)) == everything(small)
    assert list(pickle.loads(sent).fingerprints()) == ["the content of the data"]


def test_a_large_source_is_checked_as_it_is_read(large):
    large()
    rows = [{"prompt": f"{i:01000}", "answer": i} for i in range(200)]

    def load(last):
        write_rows("d.jsonl", [*rows, last])
        return load_splits(DataConfig(path="d.jsonl", held_out=0), replies=True)

    splits = load({"prompt": "a"})
    assert 5 <= len(splits.checked()) < splits.rows == len(splits["train"]) == 201
    assert splits["train"][-2].reply["content"] == "199"
    with pytest.raises(InputError, match="line 201: there is no reply"):
        splits["train"][-1]
    assert load({"prompt": "a", "answer": 1}).fingerprints() != splits.fingerprints()
    with pytest.raises(InputError, match=r"line 201: .*data.image_keys=image"):
        load({"prompt": "a", "image": "a.png"})["train"][-1]
    with pytest.raises(InputError, match="line 201: 'prompt' is missing"):
        load({"prompt": ""})
