"""How server engines fail and recover, against a stand-in. The real ones are tested beside this."""

import base64
import contextlib
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.language import save_tiny_vlm, tiny_policy
from support.runs import metrics
from support.serving import answers, gone, group, listens, nudge, open_engine, until

import etude
from etude.engines.interface import Request
from etude.engines.servers.handover import digest
from etude.engines.servers.pictures import collapse, data_url
from etude.engines.servers.process import free_port

REQUESTS = [Request([3, 4, key], key) for key in range(6)]
SENT = ["/flush_cache", "/update_weight_version"]


@pytest.fixture(autouse=True)
def _the_stand_in_is_installed(tmp_path, monkeypatch):
    (package := tmp_path / "site/sglang").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(Path(__file__).parents[1] / "support/fake_server.py", package / "launch_server.py")
    for folder in (Path(etude.__file__).parents[1], package.parent):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def faulty(fault="none", policy=None, url=None, **keys):
    server = {"args": f"--fault {fault}", "folder": "server"} | keys
    return open_engine(policy or tiny_policy(), "sglang", url=url, server=server)


def routes():
    """Return the calls since the last time, other than those for text."""
    called = Path("routes.txt").read_text().split()
    Path("routes.txt").write_text("")
    return [route for route in called if route != "/generate"]


def left_behind():
    return [path.suffix for path in Path("server").iterdir()]


@contextlib.contextmanager
def elsewhere(port, fault="none"):
    address = ["--host", "127.0.0.1", "--port", str(port), "--fault", fault]
    command = [sys.executable, "-m", "sglang.launch_server", *address]
    with subprocess.Popen(command) as process:
        try:
            until(lambda: listens(process.pid))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_a_run_starts_one_server_late_and_leaves_only_its_log(grpo):
    keys = {"rollout.engine": "sglang", "rollout.server.folder": "server", "train.iterations": 2}
    etude.train("grpo", grpo | keys)
    assert len(metrics()) == 2 and metrics()[0]["completion_length"] == 1
    assert left_behind() == [".log"]
    etude.load("run")
    assert left_behind() == [".log"]
    moved = {"rollout.server.max_restarts": 1, "rollout.batch_size": 2, "train.iterations": 3}
    etude.train("grpo", grpo | keys | moved)
    assert len(metrics()) == 3


@pytest.mark.parametrize("rank", [0, 2])
def test_weights_are_sent_only_when_they_have_changed(rank):
    policy = tiny_policy()
    if rank:
        policy.add_lora(rank)
    adapter = ["/unload_lora_adapter", "/load_lora_adapter"] if rank else []
    with faulty(policy=policy) as engine:
        answers(engine, REQUESTS)
        assert routes() == adapter + SENT
        answers(engine, REQUESTS)
        assert routes() == []
        nudge(policy)
        answers(engine, REQUESTS)
        assert routes() == (adapter or ["/update_weights_from_disk"]) + SENT


def test_the_digest_notices_one_bit():
    model = tiny_policy().model
    before, weight = digest(model), model.lm_head.weight.data
    weight[0, 0] = torch.nextafter(weight[0, 0], torch.tensor(9.0))
    assert digest(model) != before


def test_it_sleeps_between_the_outermost_turns():
    with faulty(sleep=True) as engine:
        with engine.turn():
            answers(engine, REQUESTS)
            assert routes() == SENT
        assert routes() == ["/flush_cache", "/release_memory_occupation"]
        with engine.turn():
            assert routes() == ["/resume_memory_occupation"]


@pytest.mark.parametrize("fault", ["dies-once", "hangs-once", "stale-once"])
def test_open_requests_are_sent_again_after_one_restart(fault, capsys):
    with faulty(fault, timeout=3 if fault == "hangs-once" else 600) as engine:
        assert [c.tokens for c in answers(engine, REQUESTS)] == [[7]] * len(REQUESTS)
    assert capsys.readouterr().err.count("Starting it again") == 1


def test_a_server_that_died_between_turns_is_restarted():
    with faulty() as engine:
        answers(engine, REQUESTS)
        engine.server.process.stop()
        assert answers(engine, REQUESTS)[0].tokens == [7]


@pytest.mark.parametrize(
    ("fault", "keys", "message"),
    [
        ("exits", {}, r"did not start \(it exited with status 1\).*\n  ValueError: this model"),
        ("stalls", {"start_timeout": 2}, r"not ready in 2 s.*start_timeout.*\n  Loading weights"),
        ("dies", {"max_restarts": 2}, r"lost 3 time.*restarts=2.*(\n  MemoryError: no room.*){3}$"),
        ("stale", {"max_restarts": 0}, "answered with other weights"),
        ("garbles", {"max_restarts": 0}, "its answer is cut short"),
        ("cuts", {}, "read a prompt of 3 tokens as 2"),
        ("nan", {}, "not finite"),
    ],
)
def test_a_failure_names_its_cause(fault, keys, message):
    with pytest.raises(etude.EtudeError, match=message), faulty(fault, **keys) as engine:
        answers(engine, REQUESTS)
    assert left_behind() == [".log"]


def test_abort_ends_running_and_queued_requests_and_so_does_the_end_of_a_turn():
    keys = {"batch_size": 2, "server": {"args": "--fault hangs", "folder": "server"}}
    with open_engine(tiny_policy(), "sglang", **keys) as engine:
        with engine.turn():
            first = engine.submit(REQUESTS[:4], engine.config)
            until(lambda: Path("routes.txt").read_text().count("/generate") == 2)
            engine.abort(first)
            assert [each.result().tokens for each in first] == [[7], [7], [], []]
            forgotten = engine.submit(REQUESTS, engine.config)
        assert all(each.result(0).aborted for each in first + forgotten)


def test_workers_that_ignore_a_signal_end_with_the_engine():
    with faulty("forks") as engine:
        answers(engine, REQUESTS)
        family = group(engine.server.process.pid)
    assert len(family) == 3  # with the watcher
    until(lambda: gone(family))


def test_no_process_outlives_a_killed_trainer():
    code = (
        "import sys, pathlib; from etude.engines.servers.process import Process\n"
        "command = [sys.executable, '-m', 'sglang.launch_server', '--fault', 'forks']\n"
        "command += ['--host', '127.0.0.1', '--port', '0']\n"
        "server = Process(command, {}, pathlib.Path('log'), pathlib.Path('scratch'))\n"
        "print(server.pid, flush=True); input()"
    )
    Path("scratch").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as trainer:
        leader = int(trainer.stdout.readline())
        until(lambda: listens(leader))
        assert len(group(leader)) == 3
        trainer.kill()
    until(lambda: not group(leader))
    assert not Path("scratch").exists()


def test_a_server_at_a_url_that_was_restarted_gets_the_weights_again(capsys):
    port = free_port()
    with faulty(url=f"http://127.0.0.1:{port}/v1/") as engine:
        for _ in range(2):
            with elsewhere(port):
                answers(engine, REQUESTS)
                assert routes() == ["/resume_memory_occupation", "/update_weights_from_disk", *SENT]
    assert "no longer has the weights" in capsys.readouterr().err
    assert left_behind() == []


def test_a_url_without_the_right_server_gives_the_command_that_starts_one():
    def assert_refused(name, url, message):
        opened = open_engine(tiny_policy(), name, url=url)
        with opened as engine, pytest.raises(etude.InputError, match=message):
            answers(engine, REQUESTS)

    with elsewhere(free_port(), "stranger") as url:
        assert_refused("sglang", url, r"status 404.*python -m sglang.launch_server")
    with elsewhere(free_port()) as url:
        assert_refused("vllm", url, r"not answer as vLLM.*VLLM_SERVER_DEV_MODE=1")
    assert_refused("sglang", url, "No server answers")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollout.engine": "vllm"}, "pip install vllm`. Then set rollout.server.python="),
        ({"rollout.server.python": "nowhere/python"}, "nowhere/python can't be run"),
        ({"rollout.url": "localhost:8000"}, "http://HOST:PORT"),
        ({"rollout.url": "http://localhost:80000"}, "http://HOST:PORT"),
        ({"rollout.url": "http://localhost", "rollout.engine": "builtin"}, "needs rollout.engine"),
        ({"rollout.server.args": "--name 'open"}, "close its quotes"),
        ({"rollout.server.folder": "sums.jsonl"}, "can't be written"),
    ],
)
def test_wrong_keys_are_refused(grpo, keys, message):
    with pytest.raises(etude.InputError, match=message):
        etude.train("grpo", grpo | {"rollout.engine": "sglang"} | keys)


def test_each_image_keeps_one_placeholder_and_those_that_the_model_wrote_stay():
    assert collapse([1, 9, 9, 9, 2, 9, 9, 3, 9, 9], 9, images=2) == [1, 9, 2, 9, 3, 9, 9]
    assert collapse([1, 1], None, images=0) == [1, 1]


def test_an_image_is_sent_as_the_very_pixels_that_the_trainer_sees():
    sight = etude.load(save_tiny_vlm("model")).sight
    pixels = np.random.default_rng(0).integers(256, size=(70, 150, 4), dtype=np.uint8)
    (turned := Image.Exif())[0x0112] = 6
    for mode, kind in ("RGBA", "png"), ("P", "png"), ("L", "png"), ("RGB", "jpeg"):
        Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), kind, exif=turned)
        sent = base64.b64decode(data_url(sight, file.getvalue()).partition(",")[2])
        plain = sight.processor(
            [Image.open(io.BytesIO(sent))], do_resize=False, return_tensors="pt"
        )
        assert torch.equal(plain["pixel_values"], sight.patches(file.getvalue())[0])


def test_an_agent_takes_its_turns_from_a_server(grpo):
    keys = {"rollout.engine": "sglang", "rollout.server.folder": "server", "train.iterations": 1}
    etude.train("grpo", grpo | keys | {"agent.name": "support.agents:twice", "eval.episodes": 0})
    assert (metrics()[0]["turns"], metrics()[0]["completion_length"]) == (3, 3)
