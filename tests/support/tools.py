"""An open toolbox for plain tests, and a stand-in for the servers behind tools."""

import asyncio
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from etude.agents.tools.box import Toolbox
from etude.agents.tools.config import ToolsConfig


class Opened:
    """Each step is a task of its own on one event loop, as in a run."""

    def __init__(self, tools, **keys):
        self.box, self._runner = Toolbox(ToolsConfig(tools=tools, **keys)), asyncio.Runner()
        self.run = self._runner.run

    def __enter__(self):
        try:
            self.run(self.box.open())
        except BaseException:
            self._runner.close()
            raise
        return self

    def __exit__(self, *_):
        self.run(self.box.close())
        self._runner.close()

    def __call__(self, name, /, **arguments):
        return self.run(self.box.call(name, arguments))


@contextlib.contextmanager
def json_server(answer):
    """Yield the address of a server that replies with `answer(path, body)`, or fails with it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = answer(self.path, body)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
