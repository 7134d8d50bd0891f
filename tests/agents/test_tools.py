import asyncio
import shlex
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.tools import Opened

from etude.agents.tools.base import Observation, ToolError, tool_of
from etude.agents.tools.box import Toolbox
from etude.agents.tools.config import ToolsConfig
from etude.core.config import validate
from etude.core.errors import EtudeError, InputError


def call(function, arguments="", name=None, **keys):
    tool = tool_of(function)
    box = Toolbox(ToolsConfig(**keys))
    return asyncio.run(box.call(name or tool.name, arguments, {tool.name: tool}))


def shelve(title: str, /, json: int = 1) -> dict:
    """Put a book away.

    Args:
        title: What it
            is called.
    """
    return {title: np.arange(json)}


def test_a_function_describes_itself():
    title = {"type": "string", "description": "What it is called."}
    properties = {"title": title, "json": {"type": "integer", "default": 1}}
    assert tool_of(shelve).schema["function"] == {
        "name": "shelve",
        "description": "Put a book away.",
        "parameters": {"type": "object", "properties": properties, "required": ["title"]},
    }
    assert call(shelve, '{"title": 7, "json": "2"}') == Observation('{"7": [0, 1]}', False)


def test_a_type_that_json_lacks_is_refused():
    def wait(event: threading.Event): ...

    with pytest.raises(InputError, match="wait can't be a tool"):
        tool_of(wait)


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("shelf", "{}", "The tools are: shelve."),
        ("shelve", '{"title": ', "not valid JSON"),
        ("shelve", "[" * 10**5, "not valid JSON"),
        ("shelve", "[1]", "must be a JSON object"),
        ("shelve", {}, "title: Field required"),
        ("shelve", {"title": "a", "colour": 1}, "colour: Extra"),
    ],
    ids=range(6),
)
def test_a_malformed_call_is_an_observation(name, arguments, said):
    seen = call(shelve, arguments, name)
    assert seen.failed and seen.text.startswith("Error: ") and said in seen.text


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (ToolError("no such shelf."), "no such shelf."),
        (KeyError("a"), "KeyError: 'a'"),
        (SystemExit(3), "SystemExit: 3"),
        (TimeoutError("its own"), "TimeoutError: its own"),
        (asyncio.CancelledError(), "CancelledError"),
    ],
)
def test_an_exception_is_an_observation(error, said):
    def plain():
        raise error

    async def waiting():
        raise error

    assert call(plain) == call(waiting) == Observation(f"Error: {said}", True)


def test_a_slow_function_is_given_up_and_stopped():
    stopped = threading.Event()

    def spin():
        try:
            while True:
                time.sleep(0.01)
        finally:
            stopped.set()

    assert call(spin, tool_timeout=0.2) == Observation("Error: spin took over 0.2 s.", True)
    assert stopped.wait(5)


def test_a_result_is_cut_in_the_middle_and_is_valid_text():
    text = call(lambda: "a\ud800" + "x" * 99 + "z", max_observation=40).text
    assert len(text) == 40 and text.startswith("a?x") and "[...]" in text and text.endswith("z")


def test_the_calculator():
    right = {"6 / 2": "3", "0.1 + 0.2": "0.3", "2^10 × -1": "-1024", "round(sqrt(2), 2)": "1.41"}
    wrong = ["9**9**9", "1/0", "(-1)**.5", "open('a')", "'a' * 9", "1 +", "1e999", "-" * 1999 + "1"]
    wrong += ["factorial(10**9)", "round(1, -10**9)", "comb(10**9, 10**8)", "1 << 99", "\ud800"]
    with Opened(["calculator"]) as tools:
        assert {each: tools("calculator", expression=each).text for each in right} == right
        assert [each for each in wrong if not tools("calculator", expression=each).failed] == []


def test_own_functions_are_found_by_name_and_only_once():
    Path("own_tools.py").write_text("def calculator(x: int):\n    return -x\n")
    with Opened(["own_tools:calculator"]) as tools:
        assert tools("calculator", x=2).text == "-2"
        assert [function.__module__ for function in tools.box.own_code()] == ["own_tools"]
    both = Opened(["calculator", "own_tools:calculator"])
    with pytest.raises(InputError, match="two tools called 'calculator'"), both:
        pass


def test_the_keys():
    with pytest.raises(InputError, match="Did you mean 'python'"):
        validate(ToolsConfig, {"tools": "search,pyton"})
    assert ToolsConfig(tools=["python", "calculator"]).needs_trust() == {}
    python = {"sandbox": "unsafe-none", "url": "http://judge.invalid"}
    config = ToolsConfig(tools=["search", "mcp:a b"], search={"path": "."}, python=python)
    assert config.absolute_paths() == {"agent.search.path": str(Path.cwd())}
    keys = ("tools", "search.path", "python.url", "python.sandbox")
    assert config.needs_trust().keys() == {f"agent.{key}" for key in keys}


SERVER = '''
import asyncio, os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@server.tool()
async def linger():
    await asyncio.sleep(60)

@server.tool()
def pid() -> int:
    return os.getpid()

@server.tool()
def crash():
    os._exit(1)

if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
'''


@pytest.fixture
def server():
    Path("a server.py").write_text(SERVER)
    return [sys.executable, "a server.py"]


def test_an_mcp_server_gives_tools_and_ends_with_the_box(server):
    with Opened([f"mcp:{shlex.join(server)}"], tool_timeout=1) as tools:
        schema = tools.box.tools["add"].schema["function"]
        assert schema["description"] == "Add two numbers." and "title" not in str(schema)
        assert tools("add", a="\ud800").failed
        assert tools("linger").text == "Error: linger took over 1 s."
        assert tools("add", a=1, b=2) == Observation("3", False)
        pid = int(tools("pid").text)
    assert not psutil.pid_exists(pid)


@pytest.mark.extras
def test_an_mcp_server_that_dies_ends_the_run(server):
    with Opened([f"mcp:{shlex.join(server)}"]) as tools:
        for name in ("crash", "pid"):
            with pytest.raises(EtudeError, match="no longer answers"):
                tools(name)


@pytest.mark.extras
def test_an_mcp_server_over_http(server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*server, str(port)]) as process:
        try:
            while process.poll() is None and not psutil.Process(process.pid).net_connections():
                time.sleep(0.05)
            with Opened([f"mcp:http://127.0.0.1:{port}/mcp"]) as tools:
                assert tools("add", a=1, b=2).text == "3"
                process.kill()
                with pytest.raises(EtudeError, match="no longer answers"):
                    tools("add", a=1, b=2)
        finally:
            process.kill()


@pytest.mark.parametrize("command", ["./no-such-server", "true"])
def test_an_mcp_server_that_does_not_start_is_named(command):
    with pytest.raises(InputError, match=f"`{command}` gave no tools"), Opened([f"mcp:{command}"]):
        pass
