import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from support.language import write_rows

from etude import InputError
from etude.data.prompts import DataConfig, answers_of, load_splits
from etude.data.rows.json_files import DEEPEST
from etude.data.rows.text import LONGEST

ROWS = [{"question": "Größe\u2028von 6·7?", "answer": "42"}, {"question": "1-1?", "answer": "0"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path="d.jsonl", **config):
    splits = load_splits(DataConfig(path=path, **config))
    return [(problem.prompt, answers_of(problem.row)) for problem in splits.checked()]


def meaning(path, **config):
    splits = load_splits(DataConfig(path=path, held_out=1, **config))
    sides = [[problem.prompt for problem in splits[side]] for side in ("train", "test")]
    return read(path, **config), sides, splits.fingerprints()["the content of the data"]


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


TABLE = [
    {"question": 'Größe; "in €", bitte?', "answer": 42, "unit": "cm"},
    {"question": "Two\nlines?", "answer": 0.5, "unit": ""},
    {"question": "[0, 1) or?", "answer": -7, "unit": "m"},
]


def table(delimiter=",", rows=TABLE, **options):
    writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


COLUMNS = {name: [row[name] for row in TABLE] for name in TABLE[0]}
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TABLE)
SAVED = {
    "plain.csv": table().encode(),
    "excel.csv": ("sep=;\r\n" + table(";")).encode("cp1252"),
    "marked.csv": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "mac.csv": table(lineterminator="\n").replace("\n", "\r").encode(),
    "title.csv": ('Question,,\r\n"Sums, week 3",,\r\n,,\r\n' + table() + ",,\r\n\r\n").encode(),
    "case.csv": table().replace("question,answer,unit", "Question,ANSWER,Unit").encode(),
    "pandas.csv": table(rows=[{"": 0} | r | {"answer": r["answer"] * 1.0} for r in TABLE]).encode(),
    "joined.csv": (table(rows=TABLE[:1]) + "\ufeff" + table(rows=TABLE[1:])).encode(),
    "unicode.txt": table("\t").encode("utf-16"),
    "unmarked.tsv": table("\t").encode("utf-16-le"),
    "list.json": json.dumps(TABLE).encode(),
    "indented.json": json.dumps(TABLE, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": 1, "data": TABLE}).encode(),
    "columns.json": json.dumps(COLUMNS).encode(),
    "pandas.json": json.dumps({k: dict(enumerate(v)) for k, v in COLUMNS.items()}).encode(),
    "by-id.json": json.dumps({f"q{i}": row for i, row in enumerate(TABLE)}, indent=1).encode(),
    "lines.json": LINES.encode(),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in TABLE).encode(),
    "windows.jsonl": LINES.replace("\n", "\r\n").encode("cp1252"),
    "spelt.jsonl": LINES.replace("42", '"42"').replace("unit", "UNIT").encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_gives_the_same_problems_split_and_fingerprint(name):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(TABLE), "d.parquet")
    Path(name).write_bytes(SAVED[name])
    assert read(name) == [(row["question"], [str(row["answer"])]) for row in TABLE]
    assert meaning(name, template="{prompt} {unit}") == meaning(
        "d.parquet", template="{prompt} {unit}"
    )


@pytest.mark.parametrize("change", [{"question": "a"}, {"answer": 43}, {"unit": "km"}])
def test_a_changed_cell_changes_the_fingerprint(change):
    write_rows("a.jsonl", TABLE)
    write_rows("b.jsonl", [TABLE[0] | change, *TABLE[1:]])
    assert meaning("a.jsonl")[2] != meaning("b.jsonl")[2]


def test_a_table_may_spell_messages_and_lists():
    messages = [{"role": "user", "content": "it's?"}]
    rows = [
        {"prompt": spell(messages), "solutions": spell(["1", "2"])} for spell in (str, json.dumps)
    ]
    Path("d.csv").write_text(table(rows=[*rows, {"prompt": "[1]", "solutions": "[0, 1]"}]))
    assert read("d.csv") == [(messages, ["1", "2"])] * 2 + [("[1]", ["[0, 1]"])]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Сколько?"),
        ("gbk", "一加一等于几"),
        ("cp1250", "Ile było?"),
        ("mac_roman", "Café?"),
    ],
)
def test_an_encoding_that_cant_be_told_is_asked_for(encoding, text):
    Path("d.csv").write_bytes(f"prompt\nplain\n{text}\n".encode(encoding))
    with pytest.raises(InputError, match=r"line 3: .*data.encoding"):
        read("d.csv")
    assert read("d.csv", encoding=encoding)[1][0] == text
    with pytest.raises(InputError, match="not valid UTF-16"):
        read("d.csv", encoding="utf-16")


def test_a_spreadsheets_numbers_are_read_as_numbers_and_its_faults_are_named(capsys):
    spelt = {"3.5E+01": "35", "1e-05": "0.00001", "\u22121.5": "-1.5", "1,200.5": "1200.5"}
    spelt |= {"\uff13": "3", "10²": "10²", "007": "007", "3.10": "3.10", "1,2": "1,2"}
    Path("d.csv").write_bytes(
        table(rows=[{"prompt": "Total", "answer": x} for x in spelt]).encode()
    )
    assert [answers for _, answers in read("d.csv")] == [[text] for text in spelt.values()]
    assert "row 10 looks like a total" in capsys.readouterr().err
    for lost in ("#DIV/0!", "1.23457E+11"):
        Path("d.csv").write_text(f"prompt,answer\na,{lost}\n")
        with pytest.raises(InputError, match=r"row 2: .*spreadsheet's error, or a number"):
            read("d.csv")


def test_a_decimal_comma_is_asked_about():
    Path("d.csv").write_text("question;answer\na;2\nb;1.234,5\n")
    with pytest.raises(InputError, match=r"row 3: .*decimal comma"):
        read("d.csv")
    assert read("d.csv", decimal_mark=",")[1] == ("b", ["1234.5"])
    assert read("d.csv", decimal_mark=".")[1] == ("b", ["1.234,5"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "d.csv",
            "Title\nprompt,answer\n\nOne, two?,3\n",
            "row 4 has 3 cells, and the header has 2",
        ),
        ("d.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "row 3 has a quote that is not closed"),
        ("d.csv", "prompt,answer,Answer\na,1,2\n", "two columns named 'Answer'"),
        ("d.csv", "riddle;key\na;1\n", "data.prompt_key to one of: riddle, key"),
        ("d.csv", "prompt,answer\n", "has no rows"),
        ("d.xlsx", "PK\x03\x04", "workbook"),
        ("d.json", '[{"prompt": "a"},\n{"prompt": "b"}\n{"prompt": "c"}]', "line 3 is not valid"),
        ("d.json", '[{"prompt": "a"},\n{"prompt": "b', "line 2 is not valid JSON"),
        ("d.json", '[{"prompt": "a"}, "b"]', "row 2 holds a str"),
        ("d.json", "[]", "has no rows"),
        ("d.json", '{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "several lists"),
    ],
    ids=range(11),
)
def test_a_broken_file_is_explained(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(name)


@pytest.mark.parametrize("form", ["{}\n{}", "[{}, {}]"])
def test_nesting_has_a_limit(form):
    def write(depth):
        row = '{"prompt": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        Path("d.json").write_text(form.format(row, row))

    write(DEEPEST)
    assert len(read("d.json")) == 2
    for depth in (DEEPEST + 1, 100_000):
        write(depth)
        with pytest.raises(InputError, match=f"limit of {DEEPEST} levels"):
            read("d.json")


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("d.jsonl", '{"prompt": "a"}\n{"prompt": "', "x"),
        ("d.json", '[{"prompt": "a"},\n{"prompt": "', "x"),
        ("d.csv", 'prompt\n"', "x" * 1023 + "\n"),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_size_has_a_limit(name, start, filler):
    Path(name).write_text(start + filler * (1 + LONGEST // len(filler)))
    with pytest.raises(InputError, match=f"(line|row) 2 .*limit of {LONGEST:,} characters"):
        read(name)
    Path(name).unlink()


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_json_list_is_cut_only_between_rows(indent):
    rows = [{"prompt": f'{i}}}, {{"prompt"', "x": [{"prompt": i}] * (i % 3)} for i in range(4000)]
    Path("d.json").write_text(json.dumps(rows, indent=indent))
    assert [problem.row for problem in load_splits(DataConfig(path="d.json")).checked()] == rows
