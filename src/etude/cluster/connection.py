"""Joins the Ray that is running, or else starts a private one."""

import contextlib
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader

from etude.cluster.private import CALM, QUIET, private_ray
from etude.core.errors import InputError, first_line


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def running_address() -> str | None:
    """Return the address that RAY_ADDRESS gives, or that `ray start` left on this machine."""
    if ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    given = os.environ.get("RAY_ADDRESS", "")
    if "://" in given:
        raise InputError(
            f"RAY_ADDRESS={given} is for a remote client, and Etude runs on a node of the cluster. "
            "Run the command there, or with `ray job submit`, and give HOST:PORT of the head."
        )
    if given not in ("", "auto", "local"):
        if not _answers(given):
            raise InputError(
                f"Nothing answers at RAY_ADDRESS={given}. Give the HOST:PORT that `ray start "
                "--head` printed, or unset it to use this machine alone."
            )
        return given
    usual = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    for root in () if given == "local" else (os.environ.get("RAY_TMPDIR", usual),):
        with contextlib.suppress(OSError):
            if _answers(left := Path(root, "ray/ray_current_cluster").read_text().strip()):
                return left
    if given == "auto":
        raise InputError("RAY_ADDRESS=auto, and no Ray runs here. Run `ray start`, or unset it.")
    return None


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connect to `address`, or without one to a private Ray. Leave the process as it was."""
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, QUIET))
        if not sys.stderr.isatty():
            os.environ.setdefault("RAY_COLOR_PREFIX", "0")
        if address is None:
            os.environ.update(CALM | dict(os.environ))
            # Other users of this machine can reach loopback too, but they lack this token.
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
            forget_token = AuthenticationTokenLoader.instance().reset_cache
            forget_token()
            stack.callback(forget_token)
            address = stack.enter_context(private_ray())
            # Or else Ray takes the address of a network interface for this node's.
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        in_main = threading.current_thread() is threading.main_thread()
        handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level="ERROR")
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(
                f"Can't join the Ray at {address} ({first_line(error)}). It takes a node of that "
                "cluster on this machine, with the same Python, Ray and token."
            ) from None
        sys.excepthook = hook
        if in_main and handler is not None:
            signal.signal(signal.SIGTERM, handler)
        yield
