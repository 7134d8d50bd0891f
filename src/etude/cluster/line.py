"""Direct connections to `env` and `reward` workers.

An environment is called at every step, and a call through Ray takes longer than most steps do.
Only a process that has the worker's key, which it gets through Ray, is listened to.
"""

import contextlib
import os
import pickle
import queue
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Pipe, answer_challenge, deliver_challenge
from typing import Any

import cloudpickle
import ray

from etude.cluster.host import Lost, Seat, outcome
from etude.cluster.peer import Peer
from etude.core import timeline

_BUFFERED = 2**14  # bytes that a socket takes without waiting for its reader


def listening() -> socket.socket:
    """Listen on a free port, at the address by which Ray knows this node and no other."""
    address = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=4096)


def _connection(plug: socket.socket) -> Connection:
    plug.settimeout(None)
    plug.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(os.dup(plug.fileno()))


def serve(seat: Seat, session: Callable[[], Any]) -> None:
    """Answer calls until the run ends, each connection's with a `session()` of its own."""
    listener, key = listening(), os.urandom(32)
    arrivals: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()
    bell, rope = Pipe(duplex=False)

    def announce(arrival: Connection | None) -> None:
        arrivals.put(arrival)
        os.write(rope.fileno(), b".")

    def admit(plug: socket.socket) -> None:
        with plug, contextlib.suppress(OSError, EOFError, AuthenticationError, AssertionError):
            deliver_challenge(connection := _connection(plug), key)
            answer_challenge(connection, key)
            announce(connection)

    def accept() -> None:
        while True:
            threading.Thread(target=admit, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    seat.post((seat.component, seat.rank, "line"), (listener.getsockname()[:2], key))
    ending = seat.board.read.remote("closing", 0)
    ending.future().add_done_callback(lambda _: announce(None))
    selector = selectors.DefaultSelector()
    selector.register(bell, selectors.EVENT_READ)
    while selector.get_map():
        for ready, _ in selector.select():
            if ready.fileobj is bell:
                os.read(bell.fileno(), 1)
                if (arrival := arrivals.get()) is None:  # those that are left will hang up
                    selector.unregister(bell)
                else:
                    selector.register(arrival, selectors.EVENT_READ, _Caller(arrival, session()))
            elif not ready.data.answer(seat):
                selector.unregister(ready.fileobj)
                ready.data.close()


class _Caller:
    def __init__(self, connection: Connection, session: Any) -> None:
        self.connection, self.session = connection, session
        self._sender = ThreadPoolExecutor(1, "reply")

    def answer(self, seat: Seat) -> bool:
        """Return False if it has hung up."""
        try:
            request = self.connection.recv_bytes()
        except (OSError, EOFError):
            return False
        try:
            method, *arguments = pickle.loads(request)
            call = timeline.stop if method == "timeline" else getattr(self.session, method)
            reply = (pickle if method == "step" else cloudpickle).dumps(call(*arguments), 5)
        except BaseException as error:
            reply = pickle.dumps(seat.failure(error))
        if len(reply) > _BUFFERED:  # its process may first be waiting for another line's reply
            self._sender.submit(self.connection.send_bytes, reply)
        else:
            with contextlib.suppress(OSError):
                self.connection.send_bytes(reply)
        return True

    def close(self) -> None:
        self._sender.shutdown()
        self.connection.close()
        self.session.close()


class Line:
    """One connection to a peer. Once it has raised `Lost`, it is of no more use."""

    def __init__(self, peer: Peer) -> None:
        peer.find()
        self.peer, self._generation, self._limit = peer, peer.generation, 0.0
        address, key = self._address()
        with peer.watching(self._generation, "connect"):
            self._plug = socket.create_connection(address, peer.timeout)
            self._connection = _connection(self._plug)
            self._wait_at_most(peer.timeout)
            answer_challenge(self._connection, key)
            deliver_challenge(self._connection, key)

    def _address(self) -> tuple[Any, bytes]:
        peer = self.peer
        asked = peer.seat.board.read.remote((peer.component, peer.rank, "line"), self._generation)
        if not ray.wait([asked], timeout=peer.longest)[0]:
            raise peer.give_up(self._generation, "connect", hung=True)
        generation, found = ray.get(asked)
        if generation != self._generation:  # it died before it could listen
            raise peer.give_up(self._generation, "connect", hung=False)
        return pickle.loads(found)

    def _wait_at_most(self, limit: float) -> None:
        if limit != self._limit:
            self._limit, interval = limit, struct.pack("ll", int(limit), int(limit % 1 * 1e6))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._plug.setsockopt(socket.SOL_SOCKET, option, interval)

    def send(self, method: str, *arguments: Any, size: int = 0) -> None:
        """Begin a call. It is expected to take as long as earlier ones of about its `size`."""
        self._method, self._began = (method, size.bit_length()), time.monotonic()
        request = pickle.dumps((method, *arguments), 5)
        with self.peer.watching(self._generation, self._method):
            self._wait_at_most(self.peer.limit(self._method))
            self._connection.send_bytes(request)

    def receive(self) -> Any:
        with self.peer.watching(self._generation, self._method):
            reply = self._connection.recv_bytes()
        self.peer.answered(self._method, self._began)
        return outcome(pickle.loads(reply))

    def close(self) -> None:
        self._connection.close()
        self._plug.close()


def ask(peer: Peer, method: str, *arguments: Any) -> Any:
    """Make one call that depends on no earlier one, again and again until it is answered."""
    while True:
        with contextlib.suppress(Lost), contextlib.closing(Line(peer)) as line:
            line.send(method, *arguments)
            return line.receive()
