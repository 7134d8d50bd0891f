"""Runs a simulator for Etude in another interpreter, on this machine or behind a socket."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from typing import Any

from .base import SimError
from .catalog import open_simulator
from .wire import FORMAT, Wire

TOKEN_VARIABLE = "ETUDE_SIM_TOKEN"
_METHODS = ("reset", "step", "observe", "advise", "draw")
_GREETING_S, _GREETING_BYTES, _MOST_GUESTS = 30, 2**16, 256


def _admit(hello: dict[str, Any], token: str) -> None:
    if token and not secrets.compare_digest(str(hello.get("token", "")).encode(), token.encode()):
        raise SimError(f"The simulator's server wants its own token in {TOKEN_VARIABLE}.")
    if hello.get("format") != FORMAT:
        raise SimError("The simulator's server is of another version of Etude. Copy sims/ again.")


def _reply(wire: Wire, work: Any) -> None:
    try:
        wire.send({"result": work()})
    except SimError as error:
        wire.send({"refused": str(error)})
    except Exception:
        wire.send({"failed": traceback.format_exc()})


def serve(wire: Wire, token: str) -> None:
    """Open the simulator that the first message names, and call it until the other side leaves."""
    opened: list[Any] = []

    def begin() -> Any:
        _admit(hello, token)
        if ":" in hello["id"] and not token and wire.connection.family != socket.AF_UNIX:
            raise SimError(
                f"env.id={hello['id']} names a module, which a server imports only for those who "
                f"know its token. Put one in {TOKEN_VARIABLE}, on both sides."
            )
        opened.append(open_simulator(hello["id"], hello["count"], hello["options"]))
        return vars(opened[0].facts)

    with contextlib.suppress(EOFError, OSError, ValueError):
        wire.connection.settimeout(_GREETING_S)
        hello = wire.receive(_GREETING_BYTES)
        wire.connection.settimeout(None)
        _reply(wire, begin)
        while opened:
            method, *arguments = wire.receive()
            call = getattr(opened[0], _METHODS[_METHODS.index(method)])
            _reply(wire, lambda: call(*arguments))  # noqa: B023 - it is called at once
    for simulator in opened:
        simulator.close()


def listen(address: str) -> None:
    """Give each connection a process, so that a crash ends only that one."""
    host, _, port = address.rpartition(":")
    try:
        local = ipaddress.ip_address(socket.gethostbyname(host or "127.0.0.1")).is_loopback
        if not (local or os.environ.get(TOKEN_VARIABLE)):
            sys.exit(f"Other machines could reach {host}. Put a token in {TOKEN_VARIABLE}.")
        listener = socket.create_server((host or "127.0.0.1", int(port)))
    except (OSError, ValueError, OverflowError) as error:
        sys.exit(f"Can't listen at {address} ({error}). Give a free HOST:PORT.")
    print("Serving simulators at {}:{}".format(*listener.getsockname()), flush=True)
    guests: list[Any] = []
    while True:
        with listener.accept()[0] as connection:
            guests = [guest for guest in guests if guest.poll() is None]
            if len(guests) < _MOST_GUESTS:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                guests.append(start(sys.executable, connection))


def start(python: str, connection: socket.socket, memory: int | None = None, **options: Any) -> Any:
    files = [connection.fileno(), *([] if memory is None else [memory])]
    command = [python, os.path.dirname(os.path.abspath(__file__)), "--files", *map(str, files)]
    return subprocess.Popen(command, pass_fds=files, stdin=subprocess.DEVNULL, **options)


def _end_with(parent: int) -> None:
    """A simulator that hangs would never see its socket close."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    ways = parser.add_mutually_exclusive_group(required=True)
    ways.add_argument("--listen", metavar="HOST:PORT", help="Where env.url is to find it.")
    ways.add_argument("--files", type=int, nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.listen:
        with contextlib.suppress(KeyboardInterrupt):
            listen(given.listen)
        return
    # A scheduler signals every process of a job, and the trainer needs this one while it saves.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    os.dup2(2, 1)  # what a simulator prints is no result
    connection, memory = socket.socket(fileno=given.files[0]), [*given.files, None][1]
    serve(Wire(connection, memory), os.environ.get(TOKEN_VARIABLE, ""))
    sys.stdout.flush()
    os._exit(0)  # graphics contexts often fail while the interpreter shuts down
