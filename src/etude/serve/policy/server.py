"""Puts the parts of a policy's server together."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etude.core.console import say
from etude.core.errors import InputError, require
from etude.core.hub import require_model_name
from etude.core.serving import TOKEN_VARIABLE, Server, listen, serve_token
from etude.policies.served import is_url
from etude.run.stopping import Signals
from etude.run.stored import open_stored
from etude.run.tasks.embodied import lineage
from etude.serve.policy.batcher import Batcher
from etude.serve.policy.config import read_settings
from etude.serve.policy.weights import Weights


def is_policy(model: str) -> bool:
    """Say whether a model acts, unlike a language model."""
    if is_url(model):
        raise InputError(f"{model} is a server already. Give a run, a checkpoint or a model.")
    if stored := open_stored(model):
        return bool(stored.card.keys() & {"embodiment", "observation_space"})
    if not Path(model).expanduser().exists():
        require_model_name(model, ownerless=True)
    return bool(lineage.published_keys(model))


@contextlib.contextmanager
def serving(model: str | Path, overrides: Mapping[str, Any], trust: bool = False) -> Iterator[str]:
    """Serve on other threads, and yield the ws:// address."""
    settings = read_settings(overrides)
    for package in ("fastapi", "msgpack", "uvicorn", "websockets"):
        require(package, "serve")
    from etude.serve.policy.routes import Routes

    config = settings.serve
    with contextlib.ExitStack() as stack:
        fix = f"Put a token in {TOKEN_VARIABLE}"
        listener = listen(config.host, config.port, serve_token(), fix)
        stack.enter_context(listener.socket)
        weights = Weights(Path(model).expanduser().absolute(), settings.device, trust)
        threads = int(weights.model.small) if config.threads == "auto" else config.threads
        batcher = Batcher(lambda: weights.model, config.batch_size, threads)
        stack.callback(batcher.close)
        app = Routes(weights, batcher, config).application()
        limits = config.max_bytes, config.max_clients
        stack.callback(Server(app, listener, *limits, websockets=True).close)
        if config.reload_every:
            arguments = config.reload_every, (stopped := threading.Event())
            follower = threading.Thread(None, weights.follow, "reload", arguments, daemon=True)
            follower.start()
            stack.callback(follower.join)
            stack.callback(stopped.set)
        url = listener.url.replace("http", "ws", 1)
        say(
            f"Serving version {weights.model.facts['version']} on {weights.model.runtime.device} "
            f"at {url} and {listener.url}/infer"
        )
        yield url


def serve(model: str, overrides: Mapping[str, Any], trust: bool) -> None:
    """Serve until a signal ends the process."""
    with Signals().installed(), serving(model, overrides, trust):
        while True:
            time.sleep(0.5)  # a signal that reaches another thread wakes no wait
