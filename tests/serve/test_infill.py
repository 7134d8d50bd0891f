import asyncio
from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.agents import chat_policy
from tokenizers import Tokenizer, decoders, models, normalizers

from etude.engines.interface import SamplingConfig
from etude.engines.stops import Stops
from etude.serve.completions import _Body, _Suggestion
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


@pytest.mark.parametrize("said", ["\nx", "字 x", " 中文字"])
def test_a_tokeniser_that_falls_back_to_bytes_streams_whole_characters(said):
    words = ["<unk>", "▁", "x", "#", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({w: i for i, w in enumerate(words)}, [], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    core.decoder = decoders.Sequence(list(steps))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    route = SimpleNamespace(tokenizer=tokenizer, infill=Infill(tokenizer, 99), endings=set())
    route.sampling, route.keys = SamplingConfig(), iter([0])
    tokens = tokenizer.encode(said + "文")[:-1]

    async def streamed():
        suggestion = _Suggestion(route, _Body(prompt="# 中文"))
        for count in range(1, len(tokens) + 1):
            suggestion.order.request.ends(tokens[:count])
        return suggestion._sent, suggestion._text(tokens)[0], suggestion._ends

    sent, text, ends = asyncio.run(streamed())
    assert sent == text == said and ends == sorted(ends) and len(ends) == len(tokens)
