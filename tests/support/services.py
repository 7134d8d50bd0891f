"""A scoring service or a judge, whose `answer(body)` a test writes."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.headers["Authorization"], body))
        status, reply = self.server.answer(body)
        self.send_response(status)
        self.end_headers()
        try:
            while reply == "trickle":
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(json.dumps(reply).encode())
        except OSError:
            pass

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def chat(text):
    return 200, {"choices": [{"message": {"content": text}}]}
