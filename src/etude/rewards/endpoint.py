"""Posts JSON to a server that the recipe names, and tries again while it fails."""

import http.client
import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar

from etude.core.errors import InputError, first_line
from etude.rewards.reward import NoAnswer

T = TypeVar("T")
_PASSING = (408, 409, 429)
_ABOUT_CONTENT = re.compile(r"context.(length|window|size)|too long|content.(filter|policy)", re.I)


class ContentRefused(InputError):
    """The server won't take this one request, as when it is too long."""


class _Direct(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key to a host that the recipe did not name."""

    def redirect_request(self, *_: Any) -> None:
        return None


def is_url(url: str | None) -> bool:
    return bool(re.match(r"https?://[^/\s]", url or ""))


class Endpoint:
    def __init__(
        self,
        kind: str,
        url: str,
        variable: str,
        timeout: float,
        retries: int,
        setting: str = "reward.url",
    ) -> None:
        """`kind` is what errors call the server, `variable` holds its key, `setting` its URL."""
        self._setting = setting
        self._url, self._variable, self._timeout = url, variable, timeout
        self._called, self._opener = f"The {kind} at {url}", urllib.request.build_opener(_Direct)
        self._settings = f"{setting}, reward.model" if kind == "judge" else setting
        self._pauses = [0.25 * (2 ** min(attempt, 8) - 1) for attempt in range(retries + 1)]

    @property
    def longest(self) -> float:
        """The seconds that all tries take if the server is silent. One that trickles takes more."""
        return sum(pause + self._timeout for pause in self._pauses)

    def post(self, body: bytes, read: Callable[[Any], T]) -> T:
        """Return what `read` makes of the reply."""
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(self._variable):
            headers["Authorization"] = f"Bearer {key.strip()}"
        request = urllib.request.Request(self._url, body, headers)
        for pause in self._pauses:
            time.sleep(pause)
            try:
                with self._opener.open(request, timeout=self._timeout) as response:
                    return read(json.load(response))
            except urllib.error.HTTPError as error:
                reason = f"status {error.code}: {_start_of(error)}"
                if error.code < 500 and error.code not in _PASSING:
                    long = error.code in (400, 422) and _ABOUT_CONTENT.search(reason)
                    raise (ContentRefused if long or error.code == 413 else InputError)(
                        f"{self._called} refused the question ({reason}). Check "
                        f"{self._settings} and {self._variable}."
                    ) from None
            except (OSError, http.client.HTTPException) as error:
                reason = first_line(error)
            except (ValueError, LookupError, TypeError):
                reason = "its reply is not the JSON that was expected"
        raise NoAnswer(
            f"{self._called} gave no answer in {len(self._pauses)} tries ({reason}). Start it "
            f"or check {self._setting}; the same command then resumes."
        )


def _start_of(error: urllib.error.HTTPError) -> str:
    try:
        with error:
            return " ".join(error.read(300).decode(errors="replace").split())
    except (OSError, http.client.HTTPException):
        return str(error.reason)
