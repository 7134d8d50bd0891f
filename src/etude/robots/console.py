"""The operator's keys, from the run's own terminal or from one that attaches to it."""

import contextlib
import os
import re
import select
import socket
import stat
import sys
import tempfile
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from etude.core.console import printable, say
from etude.core.errors import InputError

STOP, APPROVE, GO_ON, SUCCESS, FAILURE, CLUTCH = " ", "y", "\n", "s", "f", "t"
GONE = "gone"
"""Comes as a key when the last terminal has closed."""
HELP = "Space stops. s ends an episode as a success, f as a failure. t takes over, and hands back."
_ESCAPED = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|O.)")  # arrows and the like end in letters
_GLANCE_S = 0.05


def _is_in_front(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:  # it is not this session's own, and so has no jobs
        return True


def _sockets() -> Path:
    folder = Path(tempfile.gettempdir(), f"etude-robots-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise InputError(f"Others could approve a robot through {folder}. Remove that folder.")
    return folder


@contextlib.contextmanager
def _key_by_key(terminal: int) -> Iterator[None]:
    """What was typed earlier is dropped, so that it approves nothing."""
    if not os.isatty(terminal):
        yield
        return
    before = termios.tcgetattr(terminal)
    tty.setcbreak(terminal, termios.TCSAFLUSH)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSANOW, before)


class Console:
    """Its threads call `press` with each key. Printing has one too, as a terminal can block."""

    def __init__(self, press: Callable[[str], None], name: str) -> None:
        self._press, self._name, self._prompt = press, name, ""
        self._attached: set[socket.socket] = set()
        self._has_terminal = False
        self._closing = contextlib.ExitStack()
        self._printer = self._closing.enter_context(ThreadPoolExecutor(1, "console"))
        path, listener = _sockets() / str(os.getpid()), socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        listener.listen()
        self._closing.callback(path.unlink, missing_ok=True)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        if os.isatty(0):
            self._saved = termios.tcgetattr(0)
            self._closing.callback(self._restore_terminal)
            self._look_for_terminal()
            threading.Thread(target=self._read_terminal, daemon=True).start()

    def _read(self, file: int) -> bool:
        """Take some keys, and say whether more can come."""
        typed = os.read(file, 4096)
        for key in _ESCAPED.sub("", typed.decode(errors="ignore")).replace("\r", GO_ON).lower():
            self._press(key)
        return bool(typed)

    def _left(self) -> None:
        if not (self._has_terminal or self._attached):
            self._press(GONE)

    def _look_for_terminal(self) -> bool:
        """It is the shell's while the run is in the background, or suspended."""
        had, has = self._has_terminal, _is_in_front(0)
        if has and not had:
            tty.setcbreak(0, termios.TCSAFLUSH)
        self._has_terminal = has
        if had and not has:
            self._left()
        return has

    def _restore_terminal(self) -> None:
        with contextlib.suppress(termios.error):
            if _is_in_front(0):
                termios.tcsetattr(0, termios.TCSANOW, self._saved)

    def _read_terminal(self) -> None:
        with contextlib.suppress(OSError, termios.error):
            while True:
                is_typed = select.select([0], [], [], _GLANCE_S)[0]
                if not (self._has_terminal & self._look_for_terminal()):
                    time.sleep(_GLANCE_S)
                elif is_typed and not self._read(0):
                    break
        self._has_terminal = False
        self._left()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            if connection.recv(1) != b"\0":  # it only looks whether anyone is here
                return
            self._attached.add(connection)
            _tell(connection, f"{self._name}. {HELP}\n{self._prompt}".strip())
            with contextlib.suppress(OSError):
                while self._read(connection.fileno()):
                    pass
            self._attached.discard(connection)
        self._left()

    def say(self, text: str) -> None:
        self._printer.submit(say, f"{self._name}: {text}")
        for connection in list(self._attached):
            _tell(connection, text)

    def ask(self, prompt: str) -> None:
        """Say what is waited for, once. Whoever attaches later is told too."""
        if prompt and prompt != self._prompt:
            self.say(prompt)
            if not (self._has_terminal or self._attached):
                self.say(
                    f"For that, run `etude robot attach {os.getpid()}` on {socket.gethostname()}."
                )
        self._prompt = prompt

    def close(self) -> None:
        self._closing.close()


def _tell(connection: socket.socket, text: str) -> None:
    with contextlib.suppress(OSError):
        connection.send(f"{printable(text)}\n".encode(), socket.MSG_DONTWAIT)


def _connected(path: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(str(path)) == 0:
        return connection
    connection.close()
    return None


def connect(number: int | None) -> socket.socket:
    """Return a line to a robot on this machine, which takes keys and gives text."""
    with contextlib.ExitStack() as others:
        found = {
            p.name: others.enter_context(c) for p in _sockets().iterdir() if (c := _connected(p))
        }
        chosen = [each for name, each in found.items() if number is None or name == str(number)]
        if len(chosen) != 1:
            raise InputError(
                f"Give the number of one of the robots here: {', '.join(sorted(found))}."
                if found
                else "No robot of yours is running on this machine. Start its run first."
            )
        chosen[0].sendall(b"\0")
        return chosen[0].dup()


def attach(number: int | None) -> None:
    """Be the robot's terminal, until either side ends."""
    with connect(number) as connection, _key_by_key(keys := sys.stdin.fileno()):
        while True:
            ready = select.select([keys, connection], [], [])[0][0]
            if not (data := os.read(keys, 64) if ready == keys else connection.recv(4096)):
                return
            connection.sendall(data) if ready == keys else os.write(sys.stdout.fileno(), data)
