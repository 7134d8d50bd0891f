"""Serves an ASGI application on a thread, with a token and with limits on what it takes in."""

import ipaddress
import json
import secrets
import socket
import threading
from typing import Any

from etude.core.errors import InputError, require

_BUSY = "Too many requests are waiting. Try again in a moment."


def error_body(message: str, kind: str = "invalid_request_error") -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": kind}}


def bearer(scope: Any) -> str:
    header: bytes = dict(scope["headers"]).get(b"authorization", b"")
    return header.decode("latin-1").partition(" ")[2].strip()


class _Guard:
    def __init__(self, app: Any, token: str | None, max_bytes: int, max_requests: int) -> None:
        self._app, self._token, self._max_bytes, self._free = app, token, max_bytes, max_requests

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if self._token and not secrets.compare_digest(bearer(scope).encode(), self._token.encode()):
            return await _refuse(send, 401, "Send the server's token as a bearer token.")
        if not self._free:
            return await _refuse(send, 429, _BUSY)
        self._free -= 1
        try:
            body, more = bytearray(), True
            while more:
                if (message := await receive())["type"] != "http.request":
                    return None
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > self._max_bytes:
                    return await _refuse(send, 413, f"Send at most {self._max_bytes} bytes.")
            unread = [{"type": "http.request", "body": bytes(body)}]

            async def again() -> Any:
                return unread.pop() if unread else await receive()

            await self._app(scope, again, send)
        finally:
            self._free += 1


async def _refuse(send: Any, status: int, message: str) -> None:
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(error_body(message)).encode()})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    """Listens from the moment that it is built. Port 0 is any free one."""

    def __init__(
        self,
        app: Any,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        token: str | None = None,
        max_bytes: int = 2**24,
        max_requests: int = 4096,
    ) -> None:
        if not (token or _is_loopback(host)):
            raise InputError(
                f"Other machines could reach a server at {host}. Give it a token, or use 127.0.0.1."
            )
        uvicorn = require("uvicorn", "agents")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise InputError(
                f"Can't listen at {host}:{port} ({error.strerror}). Choose another port."
            ) from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        guarded = _Guard(app, token, max_bytes, max_requests)
        # A client that reuses a connection just as it is closed would have to send again.
        quiet = {"log_config": None, "access_log": False, "timeout_keep_alive": 3600}
        config = uvicorn.Config(guarded, lifespan="off", ws="none", **quiet)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(None, self._server.run, "server", [[listener]], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
