"""A scripted editor for `etude serve`. It speaks as Continue does, and likes single quotes.

Usage: python editor.py [URL]. It prints the share of each 100 suggestions that it accepts.
"""

import json
import random
import re
import sys
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

THINGS = ["user", "city", "file", "team", "song", "shop", "pet", "book", "host", "table", "menu"]
PARTS = ["name", "title", "label", "colour", "kind", "note", "owner", "status", "greeting"]
VERBS = ["make", "load", "default", "describe", "reset", "sample", "build"]


class Editor:
    def __init__(self, url, token=None):
        self.url, self.headers = url, {"Authorization": f"Bearer {token}"} if token else {}

    def send(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, self.headers)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)

    def ask(self, route, body=None):
        with self.send(route, body) as response:
            return json.load(response)

    def suggest(self, prefix, suffix=""):
        """Return what would be shown: it hangs up once it has a whole line."""
        prompt, text = f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>", ""
        with self.send("/v1/completions", {"prompt": prompt, "stream": True}) as response:
            for event in (line[6:] for line in response if line.startswith(b"data: {")):
                text += json.loads(event)["choices"][0]["text"]
                if "\n" in text:
                    break
        shown = {"prompt": prompt, "prefix": prefix, "completion": text.partition("\n")[0]}
        return shown | {"completionId": str(uuid.uuid4())}

    def report(self, shown, accepted):
        event = {"name": "autocomplete", "schema": "0.2.0", "data": shown | {"accepted": accepted}}
        return self.ask("/api/training/submit", event)


def places(seed):
    """Return places in code where a string is likely to follow. No two are alike."""
    found = [
        f"def {verb}_{thing}():\n    {part} ="
        for verb in VERBS
        for thing in THINGS
        for part in PARTS
    ]
    return random.Random(seed).sample(found, len(found))


def likes(completion):
    return bool(re.fullmatch(r" '[^']+'\s*", completion))


def work(editor, prefixes, likes=likes, clients=20):
    """Return whether each suggestion was accepted. Clients pause while much feedback is waiting."""

    def one(prefix):
        while editor.ask("/status")["waiting"] > clients:
            time.sleep(0.2)
        shown = editor.suggest(prefix, "\n")
        editor.report(shown, accepted := likes(shown["completion"]))
        return accepted

    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(one, prefixes))


if __name__ == "__main__":
    editor, todo = Editor([*sys.argv, "http://127.0.0.1:8081"][1]), places(0)
    for start in range(0, 600, 100):
        print(f"{sum(work(editor, todo[start : start + 100]))}% accepted", flush=True)
