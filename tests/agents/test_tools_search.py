from pathlib import Path

import pytest
import torch
import transformers
from support.language import tiny_tokenizer, write_rows
from support.tools import Opened, json_server

from etude.core.errors import EtudeError, InputError

ROWS = [
    {"title": "Oslo", "text": "the capital of\nnorway"},
    {"id": "b", "contents": '"Lima"\nthe capital of peru'},
    {"title": "Tea", "url": "tea.example/1", "text": "a drink, in 中国 too"},
]


def library(rows=ROWS, **keys):
    write_rows("docs.jsonl", rows)
    return Opened(["search", "access"], search={"path": "docs.jsonl", **keys})


def test_bm25_ranks_passages_and_access_returns_documents():
    with library() as tools:
        assert tools("search", query="Capital of Peru?").text == (
            "Doc 1 (Lima): the capital of peru\nDoc 2 (Oslo): the capital of norway"
        )
        assert tools("search", query="中国").text.startswith("Doc 1 (tea.example/1): a drink")
        assert tools("search", query="zebra").text == tools("search", query="?").text
        assert tools("access", url="oslo").text == ROWS[0]["text"]
        assert tools("access", url="b").text == "the capital of peru"
        assert tools("access", url="docs.jsonl").failed and tools("search", query=" ").failed
    with library(ROWS[:2]) as fewer, library() as same:
        assert fewer.box.fingerprints() != same.box.fingerprints() == tools.box.fingerprints()


def test_a_folder_is_searched_in_passages():
    Path("notes/more").mkdir(parents=True)
    Path("notes/more/a.md").write_text("one two three four")
    Path("notes/.hidden.txt").write_text("four")
    with Opened(["search", "access"], search={"path": "notes", "passage_words": 2}) as tools:
        assert tools("search", query="four").text == "Doc 1 (more/a.md): three four"
        assert tools("access", url="more/a.md").text == "one two three four"


def test_missing_documents_are_explained():
    with pytest.raises(InputError, match=r"Set agent\.search\.path"), Opened(["search"]):
        pass
    with pytest.raises(InputError, match="line 2 has no text"), library([ROWS[0], {"words": "a"}]):
        pass


def test_dense_search_finds_a_passage_by_its_own_text():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=43, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained("encoder")
    tiny_tokenizer().save_pretrained("encoder")
    texts, state = ["abc", "a much longer passage", "12 34"], torch.get_rng_state()
    with library([{"text": text} for text in texts], model="encoder", top_k=1) as tools:
        for number, text in enumerate(texts, 1):
            assert tools("search", query=text).text == f"Doc 1 ({number}): {text}"
    assert torch.equal(state, torch.get_rng_state())


def test_a_retrieval_server():
    def answer(path, body):
        if path == "/access":
            return {"result": [ROWS[2] if url == ROWS[2]["url"] else None for url in body["urls"]]}
        assert (path, body["topk"]) == ("/retrieve", 3)
        hits = [{"document": ROWS[1], "score": 1.0}, ROWS[2]]
        return 500 if body["queries"] == ["hard"] or down else {"result": [hits]}

    down = False
    with json_server(answer) as url:
        keys = {"url": f"{url}/retrieve", "retries": 0}
        with Opened(["search", "access"], search=keys) as tools:
            assert tools("search", query="a\ud800").text == (
                "Doc 1 (Lima): the capital of peru\nDoc 2 (tea.example/1): a drink, in 中国 too"
            )
            assert tools("access", url="tea.example/1").text == ROWS[2]["text"]
            assert tools("access", url="other").failed and tools("search", query="hard").failed
            down = True
            with pytest.raises(EtudeError, match=r"status 500.*agent\.search\.url"):
                tools("search", query="a")
        with pytest.raises(InputError, match="gave no answer"), Opened(["search"], search=keys):
            pass
