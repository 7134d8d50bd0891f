import contextlib
import itertools
import json
import re
import socket
import sqlite3
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from support.editor import Editor, editor_of, work
from support.language import naive_logprobs, write_rows
from support.runs import cli, metrics, spawn, words
from support.services import chat, service
from support.serving import until

import etude
from etude.core.errors import NonFiniteError
from etude.serve import online

FEEDBACK = "/api/training/submit"
KEYS = {"serve.port": 0, "rollout.max_new_tokens": 4, "rollout.temperature": 1, "out": "run"}
KEYS |= {"algorithm.lr": 1e-2, "backend.micro_batch_size": None, "algorithm.minibatch_size": None}
PREFIXES = [f"v{number}:" for number in range(999)]


def likes(completion):
    return completion[:1].isdigit()


def stored(query):
    with contextlib.closing(sqlite3.connect("run/editor-feedback/feedback.sqlite")) as db:
        return db.execute(query).fetchall()


@pytest.fixture
def serving(tiny_model, monkeypatch):
    """Serve in this process. It is stopped as by a signal."""

    @contextlib.contextmanager
    def serve(keys=None, token=None, **objects):
        learners, keys = [], KEYS | {"policy.model": tiny_model} | (keys or {})
        wait = online.ServingLearner._wait

        def noting(self, completer):
            learners.append(self)
            return wait(self, completer)

        monkeypatch.setattr(online.ServingLearner, "_wait", noting)
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(etude.train, "online-coder", keys, **objects)
            until(lambda: learners or running.done())
            editor = Editor((learners or running.result())[0]._listener.url, token)
            editor.running, editor.policy = running, learners[0].task.policy
            try:
                yield editor
            finally:
                learners[0]._session.signals.received = 15

    return serve


def refusal(editor, route, body):
    with pytest.raises(urllib.error.HTTPError) as caught:
        editor.ask(route, body)
    return caught.value.code, json.load(caught.value)["error"]["message"]


def test_20_clients_get_no_error_across_swaps_and_accept_ever_more(serving):
    with serving() as editor:
        accepted = work(editor, PREFIXES[:400], likes)
        status = editor.ask("/status")
    assert sum(accepted[:32]) < 20 and sum(accepted[-80:]) > 64
    assert status["version"] > 15 and status["unknown"] == 0
    assert len({json.loads(row[0])["version"] for row in stored("SELECT sample FROM served")}) > 10
    assert len(metrics()) >= status["version"]
    assert likes(etude.load("run").predict("v1000:"))


@pytest.mark.parametrize("keys", [{"algorithm.name": "ppo"}, {"policy.lora": 8}])
def test_each_completion_has_the_probabilities_of_the_version_that_it_names(serving, keys):
    models = {}

    def keep(metrics, policy):
        models[metrics["iteration"]] = policy.twin().model

    with serving(
        keys | {"rollout.max_new_tokens": 12, "algorithm.kl_coef": 0.01}, callbacks=[keep]
    ) as editor:
        models[0] = editor.policy.twin().model
        work(editor, PREFIXES[:100], likes)
    samples = [json.loads(row[0]) for row in stored("SELECT sample FROM served")]
    assert len({sample["version"] for sample in samples}) > 2
    for sample in samples:
        expected = naive_logprobs(models[sample["version"]], sample["prompt"], sample["tokens"])
        torch.testing.assert_close(torch.tensor(sample["logprobs"]), expected, atol=1e-4, rtol=0)


def test_a_rejection_is_a_gradient_against_its_completion(serving):
    keys = {"algorithm.prompts": 2, "algorithm.lr": 1e-4, "train.iterations": 1}
    with serving(keys | {"rollout.max_new_tokens": 1}) as editor:
        before = editor.policy.twin().model
        for prompt, accepted in (("abc", True), ("789", False)):
            name = editor.ask("/v1/completions", {"prompt": prompt})["id"]
            editor.ask(FEEDBACK, {"completionId": name, "accepted": accepted})
        assert editor.running.result().finished
    samples = [json.loads(row[0]) for row in stored("SELECT sample FROM served")]
    after = etude.load("run").model
    change = [
        naive_logprobs(after, s["prompt"], s["tokens"])
        - naive_logprobs(before, s["prompt"], s["tokens"])
        for s in samples
    ]
    assert change[0] > 0 > change[1]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_streams_what_it_would_get_whole(serving):
    keys = {"serve.learn": False, "rollout.temperature": 0, "rollout.max_new_tokens": 12}
    with serving(keys) as editor, openai.OpenAI(base_url=f"{editor.url}/v1", api_key="x") as client:
        asked = {"model": client.models.list().data[0].id, "prompt": "ab", "suffix": "c"}
        whole = client.completions.create(**asked)
        text = whole.choices[0].text
        assert (len(text), whole.usage.total_tokens) == (12, 14)
        assert client.completions.create(**asked, max_tokens=3).choices[0].text == text[:3]
        for stop, reason in ((text[5:8], "stop"), (text[-2:] + "!", "length")):
            *chunks, last = client.completions.create(
                **asked, stop=[stop], stream=True, stream_options={"include_usage": True}
            )
            assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]
            assert chunks[-1].choices[0].finish_reason == reason and last.usage.prompt_tokens == 2
        assert len(chunks) > 5


def test_feedback_of_both_editors_and_of_none(serving):
    with serving({"serve.learn": False}) as editor:
        first, second = editor.suggest("a\ud83d"), editor.suggest("b")
        fork = first | {"accepted": False, "filepath": "a.py", "cacheHit": False, "numLines": 1}
        bodies = [fork, fork, {"completionId": 7, "accepted": True}]
        bodies += [
            {"name": "tokensGenerated", "data": {}},
            {"name": "autocomplete", "data": second},
        ]
        outcomes = [editor.ask(FEEDBACK, body)["status"] for body in bodies]
        assert outcomes == ["submitted", "duplicate", "unknown", "ignored", "ignored"]
        assert editor.report(second | {"userId": "secret"}, True)["queue_position"] == 2
        assert refusal(editor, FEEDBACK, second) == (400, "accepted: Field required.")
        assert refusal(editor, FEEDBACK, [1])[0] == 400
        assert refusal(editor, "/v1/completions", {"prompt": "a", "n": 2})[0] == 400
        assert refusal(editor, "/v1/completions", {"prompt": "a" * 2**20})[0] == 413
        editor.headers["Origin"] = "http://page.example"
        assert refusal(editor, FEEDBACK, fork)[0] == 403
    assert "secret" not in str(stored("SELECT * FROM feedback")) and not metrics()


def test_a_token_is_wanted_and_the_queue_is_limited(serving, monkeypatch):
    monkeypatch.setenv(online.TOKEN_VARIABLE, "secret")
    entered, leave = threading.Event(), threading.Event()

    def hold(*_):
        entered.set()
        leave.wait(20)

    with serving({"serve.max_requests": 1}, "secret") as editor, ThreadPoolExecutor(1) as thread:
        assert refusal(Editor(editor.url), FEEDBACK, {"accepted": True})[0] == 401
        monkeypatch.setattr("etude.serve.completions.Completions.record", hold)
        slow = thread.submit(editor.ask, "/v1/completions", {"prompt": "a"})
        assert entered.wait(20) and refusal(editor, "/v1/completions", {"prompt": "b"})[0] == 429
        assert editor.ask(FEEDBACK, {"accepted": True})["status"] == "unknown"
        leave.set()
        assert slow.result()["choices"]


def test_a_failing_engine_answers_and_stops_the_run(serving):
    with serving({"policy.freeze": ["model.norm"]}) as editor:
        editor.policy.model.model.norm.weight.fill_(torch.nan)
        assert refusal(editor, "/v1/completions", {"prompt": "a"})[0] == 503
        assert isinstance(editor.running.exception(), NonFiniteError)


def test_typing_along_finds_a_completion_that_is_still_open_and_an_idle_server_saves(serving):
    keys = {"rollout.max_new_tokens": 300, "algorithm.prompts": 2, "train.checkpoint_every": "1s"}
    with serving(keys | {"rollout.top_p": 0.1}) as editor:
        for prefix in ("x ab", "y ab"):
            with editor.send("/v1/completions", {"prompt": prefix, "stream": True}) as stream:
                events = (json.loads(line[6:]) for line in stream if line.strip())
                text = "".join(event["choices"][0]["text"] for event in itertools.islice(events, 5))
                shown = {"prompt": "?", "prefix": prefix + text[:2], "completion": text[2:]}
                assert editor.report(shown, prefix < "y")["status"] == "submitted"
        until(Path("run/checkpoints/00000001").exists)


def test_an_idle_server_keeps_its_time_limit(tiny_model):
    assert cli("serve", tiny_model, *words(KEYS), "train.max_time=1s") == 75


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("serve.host=0.0.0.0", "Put a token in ETUDE_SERVE_TOKEN"),
        ("serve.port=TAKEN", "Choose another host or port"),
        ("algorithm.group_size=4", "Use reinforce++ or ppo"),
        ("algorithm.prompts=1", "2 or more"),
        ("rollout.temperature=0", "tries nothing new"),
        ("train.max_staleness=1", "however late"),
        ("backend.name=fsdp", "one process"),
        ("reward.name=exact", "only evaluate on data"),
        ("rollout.stop=a,,b", "white space in quotes"),
    ],
)
def test_what_can_not_be_served_is_refused_before_anything_is_written(
    tiny_model, capsys, key, message
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        key = key.replace("TAKEN", str(taken.getsockname()[1]))
        assert cli("serve", tiny_model, *words(KEYS), key) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


@contextlib.contextmanager
def process(model):
    with spawn("serve", model, *words(KEYS), "train.checkpoint_every=3") as server:
        try:
            yield server, editor_of(server)
        finally:
            server.kill()


@pytest.mark.extras
def test_kill_loses_no_acknowledged_feedback_and_each_is_learned_once(tiny_model):
    acknowledged, prefixes = [], itertools.cycle(PREFIXES)

    def client(editor):
        with contextlib.suppress(Exception):
            for prefix in prefixes:
                name = editor.ask("/v1/completions", {"prompt": prefix})["id"]
                editor.ask(FEEDBACK, {"completionId": name, "accepted": name < "8"})
                acknowledged.append(name)

    with ThreadPoolExecutor(20) as threads, process(tiny_model) as (server, editor):
        unjudged = editor.suggest("before the crash")
        for _ in range(20):
            threads.submit(client, editor)
        until(lambda: len(metrics()) >= 4)
    with process(tiny_model) as (server, editor):
        assert editor.report(unjudged, True)["status"] == "submitted"
        until(lambda: editor.ask("/status")["waiting"] < 16)
        server.terminate()
        assert server.wait() == 143 and "Stopped, and saved" in server.stdout.read()
    kept = stored("SELECT id, accepted FROM feedback ORDER BY number")
    assert len(acknowledged) >= 64 and set(acknowledged) <= dict(kept).keys()
    batches = [kept[start : start + 16] for start in range(0, len(kept) - 15, 16)]
    assert [m["reward"] for m in metrics()] == [sum(dict(b).values()) / 16 for b in batches]


def test_the_offline_recipe_learns_from_a_judge(tiny_model):
    def mark(body):
        said = re.search("<completion>\n(.*)", body["messages"][0]["content"][0]["text"], re.S)[1]
        assert "+" not in said
        return chat(f"<score>{10 * likes(said)}</score>")

    rows = write_rows("gaps.jsonl", ({"prompt": prefix} for prefix in PREFIXES[:200]))
    keys = {key: value for key, value in KEYS.items() if key != "serve.port"}
    keys |= {"policy.model": tiny_model, "data.path": rows, "rollout.stop": ["+"]}
    keys |= {"algorithm.prompts": 4, "train.iterations": 8, "eval.temperature": 1}
    with service() as judge:
        judge.answer = mark
        keys |= {"reward.url": judge.url, "reward.model": "judge"}
        summary = etude.train("offline-coder", keys).summary
    assert summary["eval"]["reward"] > summary["eval_before"]["reward"] + 0.3
