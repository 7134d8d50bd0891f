"""Serves an ASGI application on a thread, with a token and with limits on what it takes in."""

import functools
import ipaddress
import json
import os
import secrets
import socket
import threading
from dataclasses import dataclass
from typing import Any

from etude.core.errors import InputError, first_line, require

BUSY = "Too many requests are waiting. Try again in a moment."
TOKEN_VARIABLE = "ETUDE_SERVE_TOKEN"
HEALTH = "/healthz"


def serve_token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def error_body(message: str, kind: str = "invalid_request_error") -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": kind}}


def read_json(body: bytes) -> Any:
    """Half of a character, as an editor leaves where it cuts a file, becomes a question mark."""
    try:
        text = json.dumps(json.loads(body), ensure_ascii=False)
        return json.loads(text.encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"Send a JSON object ({first_line(error)}).") from None


def bearer(scope: Any) -> str:
    header: bytes = dict(scope["headers"]).get(b"authorization", b"")
    return header.decode("latin-1").partition(" ")[2].strip()


class _Guard:
    def __init__(self, app: Any, token: str | None, max_bytes: int, max_requests: int) -> None:
        self._app, self._token, self._max_bytes, self._free = app, token, max_bytes, max_requests

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if (scope.get("method"), scope["path"]) == ("GET", HEALTH):  # a probe has no token
            return await self._app(scope, receive, send)
        refuse = functools.partial(_refuse, scope, send)
        if self._token and not secrets.compare_digest(bearer(scope).encode(), self._token.encode()):
            return await refuse(401, "Send the server's token as a bearer token.")
        if not self._token and b"origin" in dict(scope["headers"]):  # any page may post to loopback
            return await refuse(403, "A web page may call only a server that has a token.")
        if not self._free:
            return await refuse(429, BUSY)
        self._free -= 1
        try:
            if scope["type"] == "websocket":
                return await self._app(scope, receive, send)
            parts, size, more = [], 0, True
            while more:
                if (message := await receive())["type"] != "http.request":
                    return None
                parts.append(message.get("body", b""))
                more = message.get("more_body", False)
                if (size := size + len(parts[-1])) > self._max_bytes:
                    return await refuse(413, f"Send at most {self._max_bytes} bytes.")
            unread = [{"type": "http.request", "body": b"".join(parts)}]

            async def again() -> Any:
                return unread.pop() if unread else await receive()

            await self._app(scope, again, send)
        finally:
            self._free += 1


async def _refuse(scope: Any, send: Any, status: int, message: str) -> None:
    kind = "websocket.http.response" if scope["type"] == "websocket" else "http.response"
    headers = [(b"content-type", b"application/json")]
    await send({"type": f"{kind}.start", "status": status, "headers": headers})
    await send({"type": f"{kind}.body", "body": json.dumps(error_body(message)).encode()})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    url: str
    token: str | None


def listen(
    host: str = "127.0.0.1", port: int = 0, token: str | None = None, fix: str = "Give it a token"
) -> Listener:
    """Take the port, where clients wait until there is a server. Port 0 is any free one."""
    if not (token or _is_loopback(host)):
        raise InputError(
            f"Other machines could reach a server at '{host}'. {fix}, or use 127.0.0.1."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        bound = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Can't listen at {host}:{port} ({error.strerror}). Choose another host or port."
        ) from None
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}"
    return Listener(bound, url, token)


class Server:
    def __init__(
        self,
        app: Any,
        listener: Listener,
        max_bytes: int = 2**24,
        max_requests: int = 4096,
        *,
        websockets: bool = False,
    ) -> None:
        uvicorn, self.url = require("uvicorn", "agents"), listener.url
        guarded = _Guard(app, listener.token, max_bytes, max_requests)
        # A client that reuses a connection just as it is closed would have to send again.
        quiet = {"log_config": None, "access_log": False, "timeout_keep_alive": 3600}
        sockets = {
            "ws": "websockets-sansio" if websockets else "none",
            "ws_per_message_deflate": False,
            # A larger message ends its connection. Up to here, the application can refuse in words.
            "ws_max_size": 2 * max_bytes + 2**20,
        }
        config = uvicorn.Config(guarded, lifespan="off", **sockets, **quiet)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            None, self._server.run, "server", [[listener.socket]], daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
