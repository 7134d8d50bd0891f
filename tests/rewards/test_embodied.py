import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import imageio.v3 as imageio
import pytest
import torch
from gymnasium.wrappers import TransformReward
from support.embodied import Point, collect, opened, train
from support.runs import metrics

import etude
from etude.rewards.judge import KEY_VARIABLE, Judge, JudgeConfig, verdict


class Handler(BaseHTTPRequestHandler):
    """Answers as a judge who can see on which side the point has ended."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        *images, text = body["messages"][0]["content"]
        reply = "Hard to say."
        for image in images:
            pixels = imageio.imread(base64.b64decode(image["image_url"]["url"].split(",")[1]))
            right = pixels[0, :, 0].argmax() >= 4
            reply = "**Yes**." if right == ("go right" in text["text"]) else "No, it has not."
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_judge_sees_the_last_image_and_gives_the_reward(server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    keys = {"reward.name": "judge", "reward.url": server.url, "reward.model": "eyes"}
    with opened("vla-grpo", keys) as (_, judged), opened("vla-grpo") as (_, plain):
        batch, truth = judged.collect(0), plain.collect(0)
    ended = truth["terminated"]
    assert torch.equal(batch["reward"][ended], truth["reward"][ended]) and truth["reward"].any()
    assert not batch["reward"][~batch["last"]].any() and len(server.asked) == 20
    assert server.asked[0][:2] == ("/v1/chat/completions", "Bearer secret")
    assert server.asked[0][2]["model"] == "eyes"


def test_a_busy_judge_is_asked_again_and_other_failures_are_explained(server, capsys):
    judge = Judge(JudgeConfig(url=server.url, model="eyes", retries=1))
    question = [{"type": "text", "text": "Well?"}]
    server.statuses = [429, 200, 500, 500, 401, 302]
    assert judge.decide([question]) == [False] and "neither yes nor no" in capsys.readouterr().err
    for words in ("no answer in 2 tries", KEY_VARIABLE, "status 302"):
        with pytest.raises(etude.EtudeError, match=words):
            judge.ask(question)
    assert len(server.asked) == 6


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Yes, there is no gap.", True),
        ("The eyes see nothing. Answer: NO", False),
        ("<think>No... or yes? No.</think> yes", True),
        ("I don't know", None),
    ],
)
def test_verdicts(reply, expected):
    assert verdict(reply) is expected


def silent():
    return TransformReward(Point(), lambda _: 0.0)


def test_a_trained_classifier_is_reward_enough_to_learn_from():
    quick = {"env.num_envs": 32, "algorithm.lr": 0.005, "algorithm.minibatch_size": 64}
    quick |= {"policy.noise_level": 1.0}
    train("vla-ppo", quick | {"train.iterations": 8, "out": "clumsy"})
    collect({"policy.model": "clumsy", "collect.closing_frame": True, "collect.episodes": 80})
    keys = {"data.path": "data", "train.epochs": 60, "algorithm.lr": 0.01, "out": "classifier"}
    keys |= {"data.held_out": 0.3, "eval.episodes": "auto", "algorithm.examples": 2048}
    scores = train("classifier", keys).summary["eval"]
    assert scores["recall"] >= 0.9 and scores["specificity"] >= 0.9
    keys = quick | {"reward.name": "classifier", "reward.model": "classifier"}
    keys |= {"train.iterations": 15}
    summary = train("vla-ppo", keys | {"eval.episodes": 40}, env=silent).summary
    assert summary["eval_before"]["success"] <= 0.5 and summary["eval"]["success"] >= 0.9
    with pytest.raises(etude.InputError, match="is no classifier"):
        train("vla-ppo", keys | {"reward.model": "clumsy", "out": "other"})


def test_a_success_after_a_chunk_ends_the_episode():
    train(
        "vla-ppo", {"reward.when": "chunk"}, reward=lambda obs: obs["instruction"].startswith("go")
    )
    assert all(line["reward"] == 1 and line["episode_length"] <= 3 for line in metrics())
