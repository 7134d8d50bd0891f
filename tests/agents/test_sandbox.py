import asyncio
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
from support.tools import Opened, json_server

from etude.core.errors import EtudeError, InputError

SLEEPS = "import os, time\nos.fork()\ntime.sleep(30)"


@pytest.fixture(scope="module")
def python():
    limits = {"memory_mb": 512, "processes": 4, "files_mb": 2, "output_kb": 64, "concurrency": 2}
    with Opened(["python"], python=limits) as tools:
        yield lambda code, **more: tools("python", code=code, **more)


def test_a_program_reads_its_input_and_shows_its_last_expression(python):
    assert python("print('sum')\nsum(map(int, input().split()))", input="1 2").text == "sum\n3"
    assert python("open(0).read()", input="é").text == "'é'"
    assert python("x = 1\nexit()").text == "(no output)"
    assert python("import numpy\nint(numpy.arange(4).sum())").text == "6"
    assert python("import multiprocessing\nmultiprocessing.Lock().acquire()").text == "True"


def test_a_failure_repeats_exactly_and_names_no_path(python):
    seen = python("print(1)\nfrom json import nothing")
    assert seen.failed and seen.text == (
        "Error: the program failed with status 1.\n1\nline 2: from json import nothing\n"
        "ImportError: cannot import name 'nothing' from 'json' (json/__init__.py)"
    )
    assert python("set('abcdefg')") == python("set('abcdefg')")
    assert "SyntaxError" in python("def").text


def test_an_endless_loop_ends():
    with Opened(["python"], python={"timeout": 0.3}) as tools:
        seen = tools("python", code="while True: pass")
    assert seen.failed and seen.text == "Error: the program took over 0.3 s."


def test_memory_output_and_files_are_limited(python):
    assert python("len(bytearray(600 * 2**20))").text.endswith("MemoryError")
    assert python("while True: print('x' * 999)").text == "Error: the program printed over 64 KB."
    filling = "for n in range(4):\n with open(str(n), 'wb') as f: f.write(bytes(2**20))"
    assert "No space left" in python(filling).text
    assert python("import os\nos.path.exists('0')").text == "False"
    for folder in ("/", "/dev", os.path.dirname(os.path.realpath(os.__file__))):
        assert "Read-only" in python(f"open('{folder}/new', 'w')").text


def test_processes_are_limited(python):
    forks = """import os, time
for count in range(1, 10):
    try:
        if not os.fork():
            time.sleep(30)
    except BlockingIOError:
        break
count"""
    assert python(forks).text == "4"
    assert "PermissionError" in python("import os\nos.setuid(0)").text or os.getuid()


def test_files_and_variables_outside_are_out_of_sight(python, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE_NOTE", "1")
    (note := tmp_path / "note.txt").write_text("private")
    for path in (note, __file__):
        assert "FileNotFoundError" in python(f"open({str(path)!r}).read()").text
    assert python("import os\n'PRIVATE_NOTE' in os.environ").text == "False"
    assert "ModuleNotFoundError" in python("import support.tools").text


def test_a_listener_outside_is_out_of_reach(python):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        seen = python(f"import socket\nsocket.create_connection({listener.getsockname()}, 2)")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert seen.failed and "ConnectionRefusedError" in seen.text


def _family(parent, known=()):
    """Wait for bubblewrap's two processes and the program's two."""
    for _ in range(2000):
        if len(found := set(parent.children(recursive=True)) - set(known)) == 4:
            return found
        time.sleep(0.01)
    raise AssertionError("the program did not start")


def _all_end(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return any(not any(map(lives, processes)) or time.sleep(0.01) for _ in range(500))


def test_cancelling_a_call_ends_its_processes():
    async def cancel(box):
        known = psutil.Process().children(recursive=True)
        task = asyncio.create_task(box.call("python", {"code": SLEEPS}))
        family = await asyncio.to_thread(_family, psutil.Process(), known)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return family

    with Opened(["python"]) as tools:
        assert _all_end(tools.run(cancel(tools.box)))


def test_a_program_dies_with_its_parent():
    script = (
        "from support.tools import Opened\n"
        f"with Opened(['python']) as tools: tools('python', code={SLEEPS!r})"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            family = _family(psutil.Process(parent.pid))
        finally:
            parent.kill()
    assert _all_end(family)


def test_the_wait_for_a_turn_does_not_count():
    async def several(box):
        code = {"code": "import time\nstart = time.time()\ntime.sleep(0.1)\nstart, time.time()"}
        return await asyncio.gather(*(box.call("python", code) for _ in range(2)))

    with Opened(["python"], tool_timeout=0.05, python={"concurrency": 1}) as tools:
        first, second = (eval(seen.text) for seen in tools.run(several(tools.box)))
    assert first[1] <= second[0]


def test_without_bubblewrap_code_runs_only_if_the_recipe_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"no `bwrap`.*sandbox=unsafe-none"), Opened(["python"]):
        pass
    (broken := tmp_path / "bwrap").write_text("#!/bin/sh\necho No permission >&2\nexit 1")
    broken.chmod(0o755)
    with pytest.raises(InputError, match=r"No permission.*namespaces"), Opened(["python"]):
        pass
    with Opened(["python"], python={"sandbox": "unsafe-none"}) as tools:
        assert tools("python", code="2 + 2").text == "4"


def test_a_code_judge_runs_the_program_instead():
    down = []

    def judge(path, body):
        (job,) = body["submissions"]
        assert (path, body["type"], job["type"]) == ("/run/long-batch", "batch", "python")
        if down:
            return {"results": [{"success": False, "run_success": False, "reason": down[0]}]}
        command = [sys.executable, "-S", "-c", job["solution"]]
        done = subprocess.run(command, input=job["input"], capture_output=True, text=True)
        worked = dict.fromkeys(("success", "run_success"), done.returncode == 0)
        return {"results": [worked | {"stdout": done.stdout, "stderr": done.stderr, "reason": ""}]}

    with json_server(judge) as url, Opened(["python"], python={"url": url, "retries": 0}) as tools:
        assert tools("python", code="input() + 'é'", input="a").text == "'aé'"
        assert tools("python", code="1 / 0").text.endswith("ZeroDivisionError: division by zero")
        down.append("queue_timeout")
        with pytest.raises(EtudeError, match=r"queue_timeout.*agent\.python\.url"):
            tools("python", code="1")
