"""JSON over HTTP, straight to one server: no proxy, and no redirect."""

import http.client
import json
import selectors
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from etude.core.errors import EtudeError, first_line

_CONNECT_S = 10
_PATIENCE_S = 0.2


class Lost(EtudeError):
    """The server is dead, unreachable or failing. The message is a phrase that says how."""


class Unreachable(Lost):
    """Nothing answered in HTTP."""


class Refused(EtudeError):
    """The server is well, and rejects the request."""


class Client:
    """Any thread may call.

    Attributes:
        key: Goes with every call.
        check: Runs again and again while an answer is awaited, and may raise to give up.
    """

    def __init__(self, key: str, timeout: float, check: Callable[[], None]) -> None:
        self.url, self.key, self.timeout, self.check = "", key, timeout, check

    def get(self, route: str, timeout: float | None = None) -> Any:
        return self._call("GET", route, None, timeout or self.timeout, None)

    def post(
        self, route: str, body: Any = None, meanwhile: Callable[[], None] | None = None
    ) -> Any:
        return self._call("POST", route, json.dumps(body or {}), self.timeout, meanwhile)

    def _call(
        self,
        method: str,
        route: str,
        body: str | None,
        timeout: float,
        meanwhile: Callable[[], None] | None,
    ) -> Any:
        deadline = time.monotonic() + timeout
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), None, _CONNECT_S)
        try:
            with closing(connection), selectors.PollSelector() as selector:
                connection.connect()
                connection.sock.settimeout(timeout)
                connection.request(method, route, body, headers)
                selector.register(connection.sock, selectors.EVENT_READ)
                while not selector.select(_PATIENCE_S):
                    self.check()
                    if meanwhile:
                        meanwhile()
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"no answer in {timeout:g} s")
                response = connection.getresponse()
                status, text = response.status, response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(f"{route}: {first_line(error)}") from None
        if status >= 300:
            reason = f"{route}: status {status}, {' '.join(text.split())[:600]}"
            raise Lost(reason) if status >= 500 else Refused(reason)
        try:
            return json.loads(text)
        except ValueError:
            return text
