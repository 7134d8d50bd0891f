"""What a client talks to: a WebSocket as openpi's, and the same over plain HTTP."""

import asyncio
import contextlib
import time
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket, WebSocketDisconnect

from etude.core import wire
from etude.core.console import warn
from etude.core.errors import EtudeError, InputError, first_line
from etude.core.serving import HEALTH, error_body
from etude.serve.policy.batcher import Batcher
from etude.serve.policy.config import ServeConfig
from etude.serve.policy.requests import Reader, flag
from etude.serve.policy.weights import Weights

_JSON, _MSGPACK = "application/json", "application/msgpack"


def _json(message: dict[str, Any], status: int = 200) -> Response:
    return Response(wire.pack_json(message), status, media_type=_JSON)


class Routes:
    def __init__(self, weights: Weights, batcher: Batcher, config: ServeConfig) -> None:
        self._weights, self._batcher, self._max_bytes = weights, batcher, config.max_bytes
        self._reader = Reader(weights.model.parts, weights.model.facts, config.keys)
        self._output = weights.model.facts["output"]

    def application(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.router.add_websocket_route("/", self._converse)
        app.add_route("/infer", self._infer, ["POST"])
        app.add_route("/reload", self._reload, ["POST"])
        app.add_route("/metadata", lambda _: _json(self._metadata()), ["GET"])
        app.add_route(HEALTH, lambda _: Response("OK\n", media_type="text/plain"), ["GET"])
        return app

    def _metadata(self) -> dict[str, Any]:
        return {"format": wire.FORMAT, **self._weights.model.facts, "max_bytes": self._max_bytes}

    async def _answer(self, message: dict[str, Any]) -> dict[str, Any]:
        request = self._reader.read(message)
        try:
            answer = await self._batcher.answer(request)
        except EtudeError:
            raise
        except Exception as error:
            warn(failure := f"The policy failed ({type(error).__name__}: {first_line(error)}).")
            raise EtudeError(failure) from None
        arrays = {self._output: answer.output}
        if self._output == "action":
            arrays["actions"] = answer.output.reshape(request.rows, 1, -1)
        if answer.memory is not None:
            arrays["memory"] = answer.memory
        reply = {name: x[0] if request.single else x for name, x in arrays.items()}
        timing = {"infer_ms": 1000 * answer.seconds}
        return reply | {"version": answer.version, "server_timing": timing}

    async def _converse(self, client: WebSocket) -> None:
        memory, previous = None, dict[str, float]()
        with contextlib.suppress(WebSocketDisconnect):
            await client.accept()
            await client.send_bytes(wire.pack(self._metadata()))
            while (frame := await client.receive())["type"] == "websocket.receive":
                started = time.perf_counter()
                try:
                    message = self._opened(frame.get("bytes"))
                    memory = None if flag(message, "reset", False) else memory
                    reply = await self._answer({"memory": memory} | message)
                except EtudeError as error:
                    blame = wire.BAD_REQUEST if isinstance(error, InputError) else ""
                    await client.send_text(f"{blame}{error}")
                    continue
                memory = reply.pop("memory", None)
                reply["server_timing"] |= previous
                await client.send_bytes(wire.pack(reply))
                previous = {"prev_total_ms": 1000 * (time.perf_counter() - started)}

    def _opened(self, data: bytes | None) -> dict[str, Any]:
        if data is None:
            raise InputError("Send a msgpack map in a binary frame, or post JSON to /infer.")
        if len(data) > self._max_bytes:
            raise InputError(f"Send at most {self._max_bytes} bytes, or raise serve.max_bytes.")
        return wire.unpack(data)

    async def _infer(self, request: Request) -> Response:
        packed = "msgpack" in request.headers.get("content-type", "")
        try:
            reply = await self._answer(wire.unpack(await request.body(), as_json=not packed))
        except InputError as error:
            return _json(error_body(str(error)), 400)
        except EtudeError as error:
            return _json(error_body(str(error), "server_error"), 500)
        return Response(wire.pack(reply), media_type=_MSGPACK) if packed else _json(reply)

    async def _reload(self, _: Request) -> Response:
        try:
            return _json({"version": await asyncio.to_thread(self._weights.reload)})
        except EtudeError as error:
            return _json(error_body(str(error), "reload_error"), 409)
