import base64
import threading

import imageio.v3 as imageio
import numpy as np
import pytest
from support.rewards import problem, scoring
from support.services import chat, service

from etude import InputError, NonFiniteError
from etude.rewards.services import KEY_VARIABLE, read_mark, read_verdict


@pytest.fixture
def server():
    with service() as running:
        yield running


def ask(name, server, *completions, case=None, **keys):
    with scoring(name, **{"url": server.url, "model": "m", "retries": 0} | keys) as scorer:
        case = case or problem(answer=7)
        scorer.require_usable([case], False)
        return scorer(completions, [case] * len(completions))


def test_a_service_is_asked_concurrently_with_its_key(server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    together = threading.Barrier(3, timeout=30)
    replies = {"a": 0.5, "b": {"score": 2, "why": "so", "success": True}, "c": {"x": 1, "y": 2}}
    server.answer = lambda body: (together.wait() * 0 + 200, replies[body["completion"]])
    rewards = ask("http", server, *"abc", case=problem(answer=7, gap=float("nan")))
    assert [(r.total, r.parts) for r in rewards] == [
        (0.5, {}),
        (2, {"success": 1}),
        (3, replies["c"]),
    ]
    key, body = server.asked[0]
    assert key == "Bearer secret" and body["row"] == {"prompt": "q", "answer": 7, "gap": None}
    assert body["messages"][-1] == {"role": "assistant", "content": body["completion"]}


def test_a_busy_service_is_asked_again(server):
    replies = [(503, "busy"), (200, 1)]
    server.answer = lambda body: replies.pop(0)
    assert ask("http", server, "a", retries=1)[0].total == 1


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((500, "oops"), "status 500"),
        ((413, ""), "status 413"),
        ((400, "This model's maximum context length is 9"), "context length"),
        ((200, {"reward": None}), "no score"),
        ((200, {"reward": 0, "error": "sandbox down"}), "sandbox down"),
    ],
)
def test_a_service_that_fails_gives_no_score(server, answer, words):
    server.answer = lambda body: answer
    assert words in ask("http", server, "a")[0].failure


def test_a_service_that_is_down_or_never_ends_its_reply(server):
    server.answer = lambda body: (200, "trickle")
    assert "reward.timeout" in ask("http", server, "a", timeout=0.5)[0].failure
    server.shutdown()
    server.server_close()
    assert "gave no answer" in ask("http", server, "a")[0].failure


@pytest.mark.parametrize(
    ("answer", "error"),
    [((401, ""), InputError), ((200, "good"), InputError), ((200, float("nan")), NonFiniteError)],
)
def test_bad_settings_and_nan_stop_at_once(server, answer, error):
    server.answer = lambda body: answer
    with pytest.raises(error):
        ask("http", server, "a")


def test_a_judge_gives_a_verdict_or_fails(server):
    def answer(body):
        question = body["messages"][0]["content"][0]["text"]
        assert "<reference>\n7\n" in question
        return chat(question.split("<response>")[1].split("</response>")[0])

    server.answer = answer
    right, wrong, unclear = ask("judge", server, "Yes.", "Not correct", "There is no telling.")
    assert (right.total, right.parts, wrong.total) == (1, {"success": 1}, 0)
    assert "no clear yes or no" in unclear.failure


@pytest.mark.parametrize("extension", [".png", ".bmp"])
def test_a_judge_sees_images_and_the_users_prompt_and_gives_marks(server, extension):
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}]
    file = imageio.imwrite("<bytes>", pixels, extension=extension)
    case = problem(prompt=prompt, images=(file,), rubric="Be kind")
    server.answer = lambda body: chat("Fair. <score>7</score>")
    keys = {"prompt": "{rubric}: {prompt} {completion} \\boxed{x}", "max_score": 10}
    (reward,) = ask("judge", server, "{rubric}", case=case, **keys)
    image, text = server.asked[0][1]["messages"][0]["content"]
    assert (reward.total, reward.parts) == (0.7, {})
    assert text["text"] == "Be kind: Which? {rubric} \\boxed{x}"
    shown = imageio.imread(base64.b64decode(image["image_url"]["url"].split(",")[1]))
    assert (shown == pixels).all()


@pytest.mark.parametrize(
    ("prompt", "words"), [("{prompt}", "leaves out"), ("{completion} {answr}", "mean 'answer'")]
)
def test_a_judges_prompt_is_checked_first(server, prompt, words):
    with pytest.raises(InputError, match=words):
        ask("judge", server, prompt=prompt)


@pytest.mark.parametrize(
    ("expected", "replies"),
    [
        (True, ["**Yes**", "Yes, with no error.", "No step is missing.\nVerdict: correct"]),
        (False, ["not correct", "Incorrect.", "<think>yes</think>No", "It says yes. No."]),
        (None, ["", "Yes and no", "Yes.\nNo.", "<think>\nyes", "No idea", "I can't say yes"]),
    ],
)
def test_verdicts(expected, replies):
    assert [read_verdict(reply) for reply in replies] == [expected] * len(replies)


@pytest.mark.parametrize(
    ("expected", "replies"),
    [
        (0.8, ["8", "Step 2 is off.\nScore: 8/10", "<score> 8.0 </score> as 2 are off"]),
        (None, ["", "11", "-1", "4/5", "It has 3 errors", "<score>10</score> <score>2</score>"]),
    ],
)
def test_marks(expected, replies):
    assert [read_mark(reply, 10) for reply in replies] == [expected] * len(replies)
