"""A policy that `etude serve` runs elsewhere. It needs neither the weights nor torch."""

import contextlib
import re
import socket
import struct
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from etude.core import wire
from etude.core.embodiment import Embodiment
from etude.core.errors import EtudeError, InputError, first_line, require
from etude.core.serving import TOKEN_VARIABLE, serve_token
from etude.core.spaces import space_from_json, space_tree
from etude.core.tree import pick, walk

_MAY_CHANGE = ("version", "max_bytes")


def is_url(model: Any) -> bool:
    """Say whether a server is meant, even by an address that is wrong."""
    return isinstance(model, str) and bool(re.match(r"\w+://|(localhost|[\d.]+):\d+$", model))


class ServedPolicy:
    """Connects at once, and again on the call after a failure, which also clears any memory.

    Args:
        timeout: Seconds of silence after which a call fails.

    Attributes:
        metadata: What the server said first. Its `version` follows the replies.
        observation_space: Like `action_space`, None unless it is a control policy.
    """

    def __init__(self, url: str, timeout: float = 30.0) -> None:
        self.url, self.timeout, self._address = url, timeout, _address(url)
        if not 0 < timeout < 1e9:
            raise InputError(f"timeout={timeout} is no time to wait. Give positive seconds.")
        self._library = require("websockets", "serve")
        self._lock, self._open = threading.Lock(), contextlib.ExitStack()
        self._connection: Any = None
        self._forgets = False
        self.metadata: dict[str, Any] = {}
        self._exchange(None)
        body = self.metadata["embodiment"]
        self.embodiment: Embodiment | None = body and Embodiment(**body)
        described = (self.metadata.get(f"{side}_space") for side in ("observation", "action"))
        self.observation_space, self.action_space = (x and space_from_json(x) for x in described)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.timeout)

    def predict(self, obs: Any, *, deterministic: bool = True) -> Any:
        """Return what the model's own `predict` does, for an observation or a batch."""
        return self.infer(obs, deterministic=deterministic)[self.metadata["output"]].copy()

    def infer(self, obs: Any, *, deterministic: bool = True) -> dict[str, Any]:
        """Return the whole reply, with its `version` and `server_timing`."""
        options = {"deterministic": bool(deterministic), "reset": self._forgets}
        reply = self._exchange(wire.pack(self._named(obs) | options))
        self._forgets, self.metadata["version"] = False, reply["version"]
        return reply

    def reset(self) -> None:
        """Make a policy with a memory forget, at the start of an episode."""
        self._forgets = True

    def close(self) -> None:
        self._connection = None
        self._open.close()

    def _named(self, obs: Any) -> dict[str, Any]:
        if (space := self.observation_space) is not None:
            paths = [path for path, _ in walk(space_tree(space))]
            try:
                return {wire.part_name(path): np.asarray(pick(obs, path)) for path in paths}
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(f"Pass an observation of {space} ({error!r}).") from None
        if isinstance(obs, Mapping):
            return {key: obs[key] for key in ("images", "state", "instruction") if key in obs}
        cameras = self.embodiment.cameras if self.embodiment else {}
        return {"images": dict.fromkeys(cameras, obs)} if cameras else {"state": obs}

    def _exchange(self, request: bytes | None) -> dict[str, Any]:
        with self._lock:
            try:
                if self._connection is None:
                    self._connect()
                reply = request and self._ask(request)
            except BaseException as error:
                self.close()  # or a late reply would answer the next request
                if isinstance(error, OSError | self._library.WebSocketException):
                    raise self._explained(error) from None
                raise
        if isinstance(reply, str):
            kind = InputError if reply.startswith(wire.BAD_REQUEST) else EtudeError
            raise kind(f"The server at {self.url} says: {reply.removeprefix(wire.BAD_REQUEST)}")
        return wire.unpack(reply) if reply else {}

    def _ask(self, request: bytes) -> bytes | str:
        if len(request) > (most := self.metadata["max_bytes"]):
            return f"{wire.BAD_REQUEST}Send at most {most} bytes, or raise serve.max_bytes."
        self._connection.send(request)
        return self._connection.recv(self.timeout)

    def _connect(self) -> None:
        # Given a socket, the library follows no redirect.
        line = self._open.enter_context(socket.create_connection(self._address, self.timeout))
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The library limits only the wait for a reply, and a frozen server also blocks a send.
        patience = struct.pack("ll", *divmod(max(1, int(self.timeout * 1e6)), 10**6))
        line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
        token = serve_token()
        connecting = require("websockets.sync.client", "serve").connect(
            self.url,
            sock=line,
            proxy=None,
            additional_headers={"Authorization": f"Api-Key {token}"} if token else None,
            compression=None,
            max_size=None,
            open_timeout=self.timeout,
            ping_interval=None,
            close_timeout=0.05,
        )
        connection = self._open.enter_context(connecting)
        self.metadata = self._accepted(connection.recv(self.timeout))
        self._connection = connection

    def _accepted(self, greeting: bytes | str) -> dict[str, Any]:
        metadata = wire.unpack(greeting) if isinstance(greeting, bytes) else {}
        if not isinstance(metadata.get("format"), int):
            raise InputError(f"{self.url} is not a server of Etude. Start one with `etude serve`.")
        if metadata["format"] > wire.FORMAT:
            raise InputError(
                f"{self.url} speaks format {metadata['format']}, and this Etude reads up to "
                f"{wire.FORMAT}. Upgrade Etude."
            )
        for key, before in self.metadata.items():
            if key not in _MAY_CHANGE and metadata.get(key) != before:
                raise EtudeError(
                    f"{self.url} now serves a policy with another {key}. Serve the earlier one, "
                    "or load this one anew."
                )
        return metadata

    def _explained(self, error: BaseException) -> EtudeError:
        if getattr(getattr(error, "response", None), "status_code", None) == 401:
            return InputError(f"{self.url} wants its token. Put that in {TOKEN_VARIABLE}.")
        if any(isinstance(e, TimeoutError | BlockingIOError) for e in (error, error.__cause__)):
            return EtudeError(f"The server at {self.url} was silent for {self.timeout:g} s.")
        return EtudeError(
            f"There is no connection to {self.url} ({first_line(error)}). Check that "
            "`etude serve` runs there."
        )


def _address(url: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("ws", "wss") and parts.hostname:
            return parts.hostname, parts.port or (443 if parts.scheme == "wss" else 80)
    raise InputError(f"'{url}' is no server's address. Write it as ws://HOST:PORT.")
