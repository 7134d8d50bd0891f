"""Keeps one server running, awake and holding the policy's weights."""

import contextlib
import os
import secrets
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from etude.core import devices, timeline
from etude.core.console import say, warn
from etude.core.devices import Runtime
from etude.core.errors import EtudeError, InputError
from etude.engines.interface import SamplingConfig
from etude.engines.servers import cpu, process
from etude.engines.servers.client import Client, Lost, Refused, Unreachable
from etude.engines.servers.dialect import Dialect, Setup
from etude.engines.servers.handover import Handover
from etude.policies.language import LanguagePolicy

T = TypeVar("T")
KEY_VARIABLE = "ETUDE_ENGINE_API_KEY"


class Abandoned(Exception):
    """Nobody waits for the server any more."""


class Server:
    """Etude's own, or the one at `rollout.url`.

    Attributes:
        abandoned: While it is set, every wait for the server ends in `Abandoned`.
    """

    def __init__(
        self, kind: type[Dialect], policy: LanguagePolicy, runtime: Runtime, config: SamplingConfig
    ) -> None:
        self.runtime, self.url, self.config = runtime, config.url, config.server
        self.python = "" if self.url else process.find_python(self.config.python, kind.package)
        on_cpu = runtime.device.type == "cpu"
        rank = 0 if self.config.merge_lora else policy.lora_rank
        # On an accelerator, their kernels take 16 bits only.
        dtype = "float32" if on_cpu and runtime.precision == "fp32" else "bfloat16"
        key = os.environ.get(KEY_VARIABLE, "").strip() if self.url else secrets.token_hex()
        self.client = Client(key, self.config.timeout, self._check)
        stops, tied = sorted(policy.stop_tokens), cpu.is_tied(policy.model)
        self.dialect = kind(self.client, Setup(config, stops, rank, tied, on_cpu, dtype))
        self.weights = Handover(policy, self.config.folder, bool(rank), self.dialect.unties())
        self.log = Path(f"{self.weights.folder}.log")
        self.process: process.Process | None = None
        self.abandoned = threading.Event()
        self._title = f"The {kind.name} server" + (f" at {self.url}" if self.url else "")
        self._mending = threading.Lock()
        self._held: str | None = None  # the stamp of what it has; None if it is not known to be up
        self._met = self._asleep = False
        self._losses, self._failure = 0, ""

    def begin(self) -> None:
        """Make it ready to answer with the weights that the policy has now."""
        self._losses, self._failure = 0, ""
        with timeline.span("send weights"):
            self.weights.refresh()
            self.runtime.release()
            self._mend(None)

    def persist(self, call: Callable[[], T]) -> T:
        """Return what `call` gives, and call again whenever the server has had to be mended."""
        while True:
            with self._mending:
                if self._failure:
                    raise EtudeError(self._failure)
                losses = self._losses
            try:
                return call()
            except Refused as refusal:
                raise EtudeError(f"{self._title} refused a request ({refusal}).") from None
            except Lost as loss:
                with self._mending:
                    if self._losses == losses:  # no other thread has seen to it
                        self._mend(loss)

    def end(self) -> None:
        if self.config.sleep and self._held is not None:
            try:
                self._asleep = True
                self.dialect.sleep()
            except Lost as loss:
                warn(f"{self._title} was lost on its way to sleep ({loss}).")
                self._drop()
            except Refused as refusal:
                raise self._unsuitable(refusal) from None

    def close(self) -> None:
        try:
            if self.url and self._asleep:
                with contextlib.suppress(Lost, Refused):
                    self.dialect.wake()
            self._drop()
        finally:
            self.weights.close()

    def _check(self) -> None:
        if self.abandoned.is_set():
            raise Abandoned
        if (running := self.process) and (ending := running.ending()):
            raise Lost(ending)

    def _mend(self, loss: Lost | None) -> None:
        try:
            while True:
                if loss:
                    self._count(loss)
                try:
                    return self._prepare()
                except Lost as another:
                    loss = another
                except Refused as refusal:
                    raise self._unsuitable(refusal) from None
        except BaseException as error:
            self._failure = str(error) or f"{self._title} was given up."
            self._drop()
            raise

    def _count(self, loss: Lost) -> None:
        self._losses += 1
        reason = (self.process and self.process.ending()) or loss
        self._drop()
        if self._losses > self.config.max_restarts:
            raise EtudeError(
                f"{self._title} was lost {self._losses} time(s) in one batch ({reason}), and "
                f"rollout.server.max_restarts={self.config.max_restarts}. {self._clue()}"
            )
        remedy = "Waiting for it" if self.url else f"Starting it again; its log is {self.log}"
        warn(f"{self._title} was lost ({reason}). {remedy}.")

    def _drop(self) -> None:
        running, self.process, self._held = self.process, None, None
        if running:
            running.stop()

    def _prepare(self) -> None:
        dialect, weights = self.dialect, self.weights
        is_new = self._held is None
        if is_new:
            self._join(self.url) if self.url else self._start()
        if self._asleep or (is_new and self.url):
            dialect.wake()
        self._asleep = False
        if not is_new and dialect.stamp() != self._held:
            raise Lost("it no longer has the weights that it was sent")
        if self._held == weights.stamp:
            return
        if self.url if is_new else weights.adapter is None:  # Etude's own starts with the model
            dialect.load_model(weights.model)
        if weights.adapter:
            dialect.load_adapter(weights.adapter)
        dialect.flush()
        dialect.put_stamp(weights.stamp)
        self._held = weights.stamp

    def _start(self) -> None:
        dialect, config, port = self.dialect, self.config, process.free_port()
        arguments, variables = dialect.launch(self.weights.model)
        indices = config.devices or [self.runtime.device.index or 0]
        variables |= process.private_variables(devices.of_device(self.runtime.device), indices)
        arguments += ["--dtype", dialect.setup.dtype, "--tensor-parallel-size", str(len(indices))]
        if dialect.setup.on_cpu:
            arguments += cpu.ARGUMENTS[dialect.package]
            variables |= cpu.VARIABLES[dialect.package]
        arguments += [*dialect.needs(), *shlex.split(config.args)]
        arguments += ["--host", process.HOST, "--port", str(port)]
        if not self._met:
            say(f"Starting {dialect.name}. Its log is {self.log}.")
        self.client.url, self._met, self._asleep = f"http://{process.HOST}:{port}", True, False
        # -P, as a file in the working directory could otherwise pass for one of its modules.
        command = [self.python, "-P", "-m", dialect.module, *arguments]
        self.process = process.Process(
            command, variables | dialect.variables, self.log, self.weights.folder
        )
        self._await()

    def _join(self, url: str) -> None:
        self.client.url = url
        self._await()
        self._met = True
        try:
            self.dialect.require_suitable()
        except (LookupError, TypeError):
            raise Refused(f"it does not answer as {self.dialect.name} does") from None

    def _await(self) -> None:
        deadline = time.monotonic() + self.config.start_timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._check()
                self.client.get(self.dialect.health, left)
                return
            except Lost as loss:
                if self.process and (ending := self.process.ending()):
                    raise EtudeError(
                        f"{self._title} did not start ({ending}). {self._clue()}"
                    ) from None
                if isinstance(loss, Unreachable) and not self._met:
                    raise InputError(
                        f"No server answers at rollout.url={self.url} ({loss}). {self._recipe()}"
                    ) from None
            time.sleep(0.1)
        raise EtudeError(
            f"{self._title} was not ready in {self.config.start_timeout:g} s. If it is just slow, "
            f"raise rollout.server.start_timeout. {self._clue()}"
        )

    def _unsuitable(self, refusal: Refused) -> EtudeError:
        problem = f"{self._title} can't be used ({refusal})."
        if self.weights.adapter:
            problem += " If it can't take this adapter, set rollout.server.merge_lora=true."
        if self.url:
            return InputError(f"{problem} {self._recipe()} {self._clue()}")
        return EtudeError(f"{problem} {self._clue()}")

    def _recipe(self) -> str:
        dialect = self.dialect
        variables = [f"{name}={value}" for name, value in dialect.variables.items()]
        command = [*variables, "python -m", dialect.module, "--model MODEL", *dialect.needs()]
        return (
            f"Start it with `{' '.join(command)} {dialect.key_argument} KEY`, and put the key in "
            f"{KEY_VARIABLE}. Or unset rollout.url, and Etude starts one."
        )

    def _clue(self) -> str:
        if self.url:
            folder = self.weights.folder.parent
            return f"It must be able to read the weights in {folder} (rollout.server.folder)."
        return process.excerpt(self.log)
