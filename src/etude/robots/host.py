"""Gives a station a process and a port. One that a run has started ends with that run."""

import contextlib
import functools
import gc
import os
import queue
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from etude.core.config import validate
from etude.core.errors import EtudeError, InputError
from etude.robots.config import RobotConfig
from etude.robots.station import Abandoned, Caller, Station
from etude.sims.wire import Wire

FORMAT, TOKEN_VARIABLE = 1, "ETUDE_ROBOT_TOKEN"
_PULSE_S = 0.02
_METHODS, _SILENCE_S, _MOST_BYTES = ("look", "reset", "step", "finish"), 3.0, 2**16
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def hurry() -> None:
    """Ask for this process's turn before a learner's, and keep its own pauses short."""
    with contextlib.suppress(OSError):
        os.nice(-10)
    sys.setswitchinterval(5e-4)
    gc.collect()
    gc.freeze()


def _outcome(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": work()}
    except Abandoned:
        return {"error": "The robot's process has closed.", "kind": "Lost"}
    except EtudeError as error:
        return {"error": str(error), "kind": type(error).__name__}
    except Exception:
        return {"error": f"In the robot's process:\n{traceback.format_exc()}", "kind": ""}


def _greeting(station: Station, hello: Any, token: str | None) -> Any:
    if token and not secrets.compare_digest(str(hello["token"]).encode(), token.encode()):
        raise InputError(f"The robot wants its own token in {TOKEN_VARIABLE}.")
    if hello["format"] != FORMAT:
        raise InputError("The robot's computer has another version of Etude. Install the same.")
    return station.describe()


def _converse(station: Station, connection: socket.socket, token: str | None) -> None:
    wire, caller, replies = Wire(connection), Caller(""), queue.SimpleQueue[Any]()

    def answer(work: Callable[[], Any]) -> None:
        if not caller.gone:
            replies.put(_outcome(work))

    with connection, contextlib.suppress(Exception):  # it has gone, or speaks another protocol
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_SILENCE_S)
        hello = wire.receive(_MOST_BYTES)
        wire.send(reply := _outcome(lambda: _greeting(station, hello, token)))
        caller.run = f"run {hello['run']}"
        while "result" in reply:
            connection.settimeout(None)  # a policy may take its time, as the watchdog holds
            method, *arguments = wire.receive(_MOST_BYTES)
            connection.settimeout(_SILENCE_S)
            caller.heard_at = time.monotonic()
            call = getattr(station, _METHODS[_METHODS.index(method)])
            station.request(functools.partial(answer, functools.partial(call, caller, *arguments)))
            wire.send(_awaited(replies, wire, caller) if method == "reset" else replies.get())
    caller.gone = True
    station.request(lambda: station.finish(caller))


def _awaited(replies: queue.SimpleQueue[Any], wire: Wire, caller: Caller) -> Any:
    """Meanwhile both sides show that they live, with empty messages."""
    while True:
        with contextlib.suppress(queue.Empty):
            return replies.get(timeout=_PULSE_S)
        wire.send({})
        wire.receive(_MOST_BYTES)
        caller.heard_at = time.monotonic()


def _accept(station: Station, listener: socket.socket, token: str | None) -> None:
    while True:
        with contextlib.suppress(ConnectionError):
            arguments = station, listener.accept()[0], token
            threading.Thread(target=_converse, args=arguments, daemon=True).start()


def _stop_on(number: signal.Signals, station: Station) -> None:
    signal.signal(number, lambda *_: station.post_stop(f"The run has got {number.name}."))


@contextlib.contextmanager
def opened(keys: Any, name: str, listener: socket.socket, token: str | None) -> Iterator[Station]:
    """Connect to the hardware, and take callers. A signal closes the station."""
    for number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):  # or the watchdog would sleep
        signal.signal(number, signal.SIG_IGN)
    station = Station(validate(RobotConfig, keys), name)
    with contextlib.closing(station.console), contextlib.closing(station.rig):
        station.rig.open()
        for number in _ENDINGS:
            signal.signal(number, lambda *_: station.close())
        _stop_on(signal.SIGTSTP, station)
        threading.Thread(target=_accept, args=(station, listener, token), daemon=True).start()
        yield station


def _work_for(parent: Wire) -> None:
    def outlive_it() -> None:
        with contextlib.suppress(OSError):
            parent.connection.recv(1)
        station.close()

    brief = parent.receive()
    sys.path[:] = brief["path"]
    hurry()
    listener = socket.create_server((brief["host"], 0))
    with opened(brief["keys"], brief["name"], listener, brief["token"]) as station:
        for number in _ENDINGS:  # the run decides when it ends, and saves first
            _stop_on(number, station)
        threading.Thread(target=outlive_it, daemon=True).start()
        gc.freeze()
        parent.send({"result": listener.getsockname()[1]})
        station.run()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # what a vendor's package prints is no result
    line = Wire(socket.socket(fileno=int(sys.argv[1])))
    if "error" in (ending := _outcome(lambda: _work_for(line))):
        with contextlib.suppress(OSError):
            line.send(ending)
    os._exit(0)  # vendors' threads and graphics contexts often fail while Python shuts down
