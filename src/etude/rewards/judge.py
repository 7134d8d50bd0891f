"""Asks a model behind an OpenAI-compatible chat endpoint for a verdict."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import imageio.v3 as imageio
import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from etude.core.config import Config
from etude.core.console import warn
from etude.core.errors import InputError
from etude.rewards.endpoint import Endpoint, is_url

KEY_VARIABLE = "ETUDE_JUDGE_API_KEY"


class JudgeConfig(Config):
    free = ("url", "concurrency", "timeout", "retries")

    model: str | None = None
    """The name under which the server knows the judge."""
    url: str | None = None
    """The judge's OpenAI-compatible server, such as http://localhost:8000/v1."""
    concurrency: PositiveInt = 8
    """Questions that the judge is asked at once."""
    timeout: float = Field(60.0, gt=0)
    """Seconds to wait for one answer."""
    retries: NonNegativeInt = 4
    """How often a question is asked again if the server fails or is busy."""


def picture(image: np.ndarray) -> dict[str, Any]:
    """Return an image as a part of a message."""
    encoded = base64.b64encode(imageio.imwrite("<bytes>", image, extension=".png")).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}


def verdict(reply: str) -> bool | None:
    """Read a yes or a no that opens a reply, or else the last that is in it."""
    words = re.findall(r"[a-z']+", reply.rpartition("</think>")[2].lower())
    said = [word for word in (*words, *words[:1]) if word in ("yes", "no")]
    return said[-1] == "yes" if said else None


class Judge:
    def __init__(self, config: JudgeConfig) -> None:
        if not (config.model and is_url(config.url)):
            raise InputError(
                "A judge needs reward.url, such as http://localhost:8000/v1, and reward.model, the "
                f"name that the server gives it. Put a key, if it wants one, in {KEY_VARIABLE}."
            )
        base = str(config.url).rstrip("/").removesuffix("/chat/completions")
        self.config, self._warned = config, False
        self.endpoint = Endpoint(
            "judge", f"{base}/chat/completions", KEY_VARIABLE, config.timeout, config.retries
        )

    def ask(self, content: Sequence[dict[str, Any]]) -> str:
        """Return the reply to one user's message."""
        message = {"role": "user", "content": content}
        body = {"model": self.config.model, "messages": [message], "temperature": 0}
        return self.endpoint.post(
            json.dumps(body).encode(),
            lambda reply: str(reply["choices"][0]["message"]["content"] or ""),
        )

    def decide(self, questions: Iterable[Sequence[dict[str, Any]]]) -> list[bool]:
        """Ask yes-or-no questions. A reply that says neither counts as no."""
        with ThreadPoolExecutor(self.config.concurrency, "judge") as threads:
            replies = list(threads.map(self.ask, questions))
        unclear = [reply for reply in replies if verdict(reply) is None]
        if unclear and not self._warned:
            self._warned = True
            warn(f"The judge said neither yes nor no, which counts as no: {unclear[0][:200]!r}")
        return [bool(verdict(reply)) for reply in replies]
