import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.agents import chat_policy

from etude.engines.stops import Stops
from etude.serve.infill import SPELLINGS, Infill, read_gap


def read(prompt, suffix=None, marks=SPELLINGS[1], room=99):
    tokenizer = chat_policy().tokenizer
    tokenizer.add_tokens(list(marks))
    tokens = Infill(tokenizer, room).tokens(read_gap(prompt, suffix))
    assert len(tokens) <= room
    return tokenizer.decode(tokens), tokens


@pytest.mark.parametrize("marks", SPELLINGS)
def test_any_spelling_becomes_the_models_own(marks):
    expected = "lib\n<fim_prefix>x = <fim_suffix>\ny<fim_middle>"
    assert read("lib\n{}x = {}\ny{}".format(*marks))[0] == expected
    assert read("x = ", "\ny")[0] == expected.removeprefix("lib\n")
    assert read("{}x = {}\ny{}".format(*marks), marks=())[0] == "x = "


def test_a_long_file_keeps_what_is_near_the_cursor():
    assert read("0123456789" * 999, "ABCDEFG", room=11)[0] == (
        "<fim_prefix>456789<fim_suffix>AB<fim_middle>"
    )
    assert read("0", "ABCDEFGHIJ", room=11)[0] == "<fim_prefix>0<fim_suffix>ABCDEFG<fim_middle>"
    assert [read(text, room=4)[0] for text in ("0123456", "")] == ["3456", "\n"]


def test_a_special_token_in_the_code_stays_text():
    text, tokens = read("s = '<end>'", "<end>")
    assert text.count("<end>") == 2 and 0 not in tokens


@given(st.text("ab\n", max_size=12), st.lists(st.text("ab\n", min_size=1, max_size=3), max_size=3))
def test_no_streamed_text_is_taken_back_by_a_stop_string(text, texts):
    stops = Stops(None, texts)
    final = stops.split(text)[0]
    for end in range(len(text) + 1):
        if stops.split(text[:end])[1]:
            break
        assert final.startswith(stops.certain(text[:end]))
