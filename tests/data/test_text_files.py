"""Plain text, captions and the small files that people edit, as they are saved."""

from pathlib import Path

import pytest
from support.language import picture, write_rows

from etude import InputError
from etude.agents.tools.documents import read_documents
from etude.core.recipe import read_yaml
from etude.data import captions
from etude.data.prompts import DataConfig, answers_of, load_splits

LINES = ["{red|blue} café, by night", '"Open" on a sign', "a dart, target, wall", "question", "[1]"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]


def pictured(path):
    return list(captions.load_splits(captions.CaptionsConfig(path=path)).checked())


@pytest.mark.parametrize("end", ["\n", " \r\n", "\r", "\n\n"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_line_of_plain_text_is_a_prompt(encoding, end):
    Path("p.txt").write_bytes(end.join(LINES).encode(encoding))
    found = pictured("p.txt")
    assert [problem.prompt for problem in found] == LINES
    assert found[1].where == f"p.txt, line {3 if end == chr(10) * 2 else 2}"


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        ("Prompt\na, b\n", []),
        ('question,answer\n"a, b",1\n', ["1"]),
        ('Week 3\n\nquestion,answer\n"a, b",1\n', ["1"]),
        ("Week 3\nquestion\tnote\na, b\t1\n", []),
    ],
)
def test_a_txt_with_a_header_is_a_table(text, answers):
    Path("p.txt").write_text(text)
    (problem,) = load_splits(DataConfig(path="p.txt")).checked()
    assert (problem.prompt, answers_of(problem.row)) == ("a, b", answers)


def test_a_table_with_unknown_columns_is_not_taken_for_prose():
    Path("p.txt").write_text("Frage\tAntwort\na\t1\n")
    with pytest.raises(InputError, match="one of: Frage, Antwort"):
        pictured("p.txt")


def test_a_folder_has_plain_text_only_under_the_name_of_a_split():
    Path("d").mkdir()
    Path("d/LICENSE.txt").write_text("free")
    with pytest.raises(InputError, match="holds no data file"):
        pictured("d")
    Path("d/train.txt").write_text("a\n")
    Path("d/test.txt").write_text("b\n")
    splits = captions.load_splits(captions.CaptionsConfig(path="d"))
    assert [[problem.prompt for problem in splits[s]] for s in ("train", "test")] == [["a"], ["b"]]


@pytest.mark.parametrize("column", ["text", "Caption"])
def test_an_image_folders_metadata_needs_no_keys(column):
    Path("0.png").write_bytes(picture(0))
    Path("metadata.csv").write_text(f"My pictures,2024\nfile_name,{column}\n0.png,a cat\n")
    (problem,) = pictured("metadata.csv")
    assert (captions.text_of(problem), problem.images) == ("a cat", (picture(0),))
    with pytest.raises(InputError, match="no column that looks like a prompt"):
        load_splits(DataConfig(path="metadata.csv"))


def test_roles_are_known_however_they_are_spelt():
    turns = [{"role": role, "content": "a"} for role in ("SYSTEM", " User ", "Assistant")]
    write_rows("d.jsonl", [{"messages": turns}])
    (problem,) = load_splits(DataConfig(path="d.jsonl"), replies=True).checked()
    roles = [turn["role"] for turn in (*problem.prompt, problem.reply)]
    assert roles == ["system", "user", "assistant"]


def test_a_card_with_spaces_at_its_line_ends_still_chooses_the_files():
    for name in "ab":
        write_rows(f"{name}.jsonl", [{"prompt": name}])
    card = ["---", "configs:", "- config_name: default", "  data_files: a.jsonl", "---", ""]
    Path("README.md").write_text(" \n".join(card))
    assert [problem.prompt for problem in pictured(".")] == ["a"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_recipes_and_documents_take_the_encodings_that_data_does(encoding, capsys):
    Path("a.md").write_bytes("name: café\r\n".encode(encoding))
    assert read_yaml(Path("a.md")) == {"name": "café"}
    assert read_documents("a.md")[0].text == "name: café"
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


def test_another_code_page_is_refused():
    Path("a.yaml").write_bytes("seed: 1\nname: Привет\n".encode("cp1251"))
    with pytest.raises(InputError, match="line 2: the text is not valid UTF-8"):
        read_yaml(Path("a.yaml"))


def test_a_recipe_that_is_copied_from_a_web_page():
    text = "data:\n  system_prompt: Be brief\n  image_keys:\n  - a\nseed: 1\n"
    Path("a.yaml").write_text(text.replace(" ", "\xa0"), "utf-8")
    expected = {"data": {"system_prompt": "Be\xa0brief", "image_keys": ["a"]}, "seed": 1}
    assert read_yaml(Path("a.yaml")) == expected
