"""Stands in for `sglang.launch_server`, to fail in ways that the real one can't be made to.

It answers every prompt with the token 7, and notes the routes that it serves in `routes.txt`.
`--fault` says what goes wrong. A fault that ends in `-once` is gone after a restart.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--fault", default="")
given = parser.parse_known_args()[0]
routes = Path("routes.txt")
fault = "" if given.fault.endswith("-once") and routes.exists() else given.fault.split("-")[0]
state, aborted = {"weight_version": "default"}, set()


def generate(body):
    if fault == "dies":
        print("MemoryError: no room for the cache", flush=True)
        os._exit(3)
    while fault == "hangs" and body["rid"] not in aborted:
        time.sleep(0.01)
    stamp = "another" if fault == "stale" else state["weight_version"]
    facts = {
        "output_token_logprobs": [[None if fault == "nan" else -0.5, 7, None]],
        "finish_reason": {"type": "abort" if body["rid"] in aborted else "length"},
        "prompt_tokens": len(body["input_ids"]) - (fault == "cuts"),
        "weight_versions": [{"version": stamp}],
    }
    return {} if fault == "garbles" else {"meta_info": facts}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(state)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with routes.open("a") as file:
            print(self.path.split("?")[0], file=file)
        if self.path == "/update_weight_version":
            state["weight_version"] = body["new_version"]
        if self.path == "/abort_request":
            aborted.add(body["rid"])
        self.reply(generate(body) if self.path == "/generate" else {})

    def reply(self, body):
        self.send_response(404 if fault == "stranger" else 200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


if fault == "exits":
    sys.exit("ValueError: this model is not supported")
if fault == "stalls":
    print("Loading weights", flush=True)
    time.sleep(600)
if fault == "forks":
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
Server((given.host, given.port), Handler).serve_forever()
