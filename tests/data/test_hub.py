"""The hub's real client, against a local stand-in for its server."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants, hf_api

from etude import InputError
from etude.data.prompts import DataConfig, absolute_paths, load_splits

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/a-*}
  - {split: test, path: main/b-*}
- config_name: other
  data_files: other/*.csv
---
"""
SETS = {
    "someone/sums": {
        "README.md": CARD,
        "main/a-0.jsonl": '{"question": "1"}\n{"question": "2"}\n',
        "main/b-0.jsonl": '{"question": "2"}\n',
        "other/rows.csv": "question\n3\n",
    },
    "someone/bare": {"train.csv": "question\n4\n", "test.csv": "question\n5\n"},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(path := self.path.partition("?")[0])
        _, owner, name, *rest = path.removeprefix("/api").strip("/").split("/")
        if (files := SETS.get(f"{owner}/{name}")) is None:
            return self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
        if rest[:1] == ["resolve"]:
            text = files["/".join(rest[2:])]
            tag = hashlib.sha1(text.encode()).hexdigest()
            return self.answer(200, text, {"X-Repo-Commit": COMMIT, "ETag": tag})
        tree = [{"type": "file", "path": k, "size": len(v), "oid": k} for k, v in files.items()]
        info = {"id": f"{owner}/{name}", "sha": COMMIT}
        self.answer(200, json.dumps(tree if rest[:1] == ["tree"] else info), {})

    do_HEAD = do_GET

    def answer(self, status, text, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(text)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode() if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, address = [], f"http://127.0.0.1:{server.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def sides(name, **config):
    splits = load_splits(DataConfig(path=name, held_out=0, **config))
    return [[problem.prompt for problem in splits[side]] for side in ("train", "test")]


def test_only_the_subset_is_fetched_and_then_the_cache_serves(hub, monkeypatch):
    assert sides("someone/sums", subset="main") == [["1"], ["2"]]
    assert not [path for path in hub.asked if "other" in path]
    assert sides("someone/sums", subset="other") == [["3"], []]
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sides("someone/sums", subset="main") == [["1"], ["2"]]
    assert hub.asked == []


def test_without_a_card_the_names_of_files_tell_the_splits():
    assert sides("someone/bare") == [["4"], ["5"]]
    assert absolute_paths(DataConfig(path="someone/bare")) == {}


@pytest.mark.parametrize(
    ("name", "subset", "message"),
    [
        ("someone/sums", None, "Set data.subset to one of: main, other"),
        ("someone/sums", "mian", "Did you mean 'main'"),
        ("someone/none", None, "no file or folder here, and the hub did not give"),
    ],
)
def test_a_wrong_name_is_explained(name, subset, message):
    with pytest.raises(InputError, match=message):
        sides(name, subset=subset)


@pytest.mark.parametrize("name", ["sums", "gone/sums.jsonl", "here/sums", "./a/b"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, hub, tmp_path):
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="There is no data file"):
        sides(name)
    assert hub.asked == []


def test_the_clients_telemetry_is_turned_off_first(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    with pytest.raises(InputError, match="did not give a data set"):
        sides("someone/bare")
    assert constants.HF_HUB_DISABLE_TELEMETRY
