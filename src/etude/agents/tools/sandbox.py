"""Runs a program in a process of its own, under bubblewrap and with limits."""

import asyncio
import contextlib
import inspect
import math
import os
import secrets
import shutil
import signal
import site
import sys
import sysconfig
import tempfile
from pathlib import Path

from etude.agents.tools import runner
from etude.agents.tools.base import ToolError
from etude.agents.tools.config import PythonConfig
from etude.core.errors import EtudeError, InputError

_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_PROBE = "import fractions, math\nmath.floor(fractions.Fraction(85, 2))"
_WAYS_ON = (
    "Or set agent.python.url to a code judge. agent.python.sandbox=unsafe-none runs the model's "
    "code without a sandbox, with your rights, your files and your network."
)


class _Output(asyncio.SubprocessProtocol):
    def __init__(self, most: int) -> None:
        self.data, self._most = bytearray(), most
        self.stopped, self.exited, self.complete = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @property
    def flooded(self) -> bool:
        return len(self.data) > self._most

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if not self.flooded:
            self.data += data
        if self.flooded:
            self.stopped.set()

    def process_exited(self) -> None:
        self.stopped.set()
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.complete.set()


class Sandbox:
    def __init__(self, config: PythonConfig) -> None:
        self._config, self._source = config, inspect.getsource(runner)
        self._slots = asyncio.Semaphore(config.concurrency or os.cpu_count() or 1)
        self._python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
        self._standard = Path(sysconfig.get_path("stdlib")).resolve()
        installed = [*site.getsitepackages(), site.getusersitepackages()]
        self._packages = [path for path in sys.path if path in installed and os.path.isdir(path)]
        self._wrapper = self._bubblewrap() if config.sandbox == "bubblewrap" else []

    def _bubblewrap(self) -> list[str]:
        if not (program := shutil.which("bwrap")):
            raise InputError(
                "The python tool needs bubblewrap, and there is no `bwrap` here. On Linux, install "
                f"it, as with `apt install bubblewrap`. {_WAYS_ON}"
            )
        command = [program, "--die-with-parent", "--cap-drop", "ALL"]
        command += [f"--unshare-{kind}" for kind in ("net", "pid", "ipc", "uts", "cgroup-try")]
        if os.getuid() == 0:  # no limit on processes binds root, so the runner changes its user
            command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            command += ["--unshare-user"]
        command += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
        for folder in ("/tmp", "/dev/shm"):
            size = str(self._config.files_mb * 2**20)
            command += ["--perms", "1777", "--size", size, "--tmpfs", folder]
        for path in (*_LIBRARIES, str(self._standard.parent), *self._packages, self._python):
            # Without --dir, only their owner could enter the folders that lead there.
            command += ["--dir", os.path.dirname(path), "--ro-bind-try", path, path]
        return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]

    async def check(self) -> None:
        try:
            output, status = await self._run(_PROBE, "", max(self._config.timeout, 30))
        except ToolError as error:
            output, status = str(error), 1
        if status or output.split()[-1:] != ["42"]:
            raise InputError(
                f"The python tool can't run a program here ({output.strip()[-300:]}). It needs "
                f"bubblewrap 0.7 or later, and the right to create namespaces. {_WAYS_ON}"
            )

    async def run(self, code: str, given: str) -> tuple[str, int]:
        """Return what the program has printed, and its exit status."""
        async with self._slots:
            return await self._run(code, given, self._config.timeout)

    def _command(self, size: int, seconds: float) -> list[str]:
        config, user = self._config, 0
        limits = {
            "RLIMIT_AS": config.memory_mb * 2**20,
            "RLIMIT_FSIZE": config.files_mb * 2**20,
            "RLIMIT_CPU": math.ceil(seconds) * config.processes + 1,  # should Etude be killed
            "RLIMIT_NOFILE": 256,
            "RLIMIT_CORE": 0,
        }
        if self._wrapper:
            # Processes count by user, so each program has its own. Bubblewrap's first one counts
            # too, unless it is root's.
            user = 2**30 + secrets.randbelow(2**29) if os.getuid() == 0 else 0
            limits["RLIMIT_NPROC"] = config.processes + (not user)
        text = f"{self._source}\nconfine({user}, {limits})\nrun(receive({size}))"
        # -S, as a .pth file may point at the user's project.
        return [*self._wrapper, self._python, "-S", "-B", "-u", "-c", text]

    def _environment(self, home: str) -> dict[str, str]:
        return {
            **dict.fromkeys(("HOME", "TMPDIR"), home),
            **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONUTF8"), "1"),
            "MALLOC_ARENA_MAX": "1",  # each thread would reserve 64 MB of the address space
            "LD_LIBRARY_PATH": str(self._standard.parent),
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": os.pathsep.join(self._packages),
        }

    async def _run(self, code: str, given: str, seconds: float) -> tuple[str, int]:
        program = code.encode(errors="replace")
        with contextlib.ExitStack() as stack:
            home = "/tmp"
            if not self._wrapper:
                home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            try:
                process, output = await asyncio.get_running_loop().subprocess_exec(
                    lambda: _Output(self._config.output_kb * 1024),
                    *self._command(len(program), seconds),
                    stderr=asyncio.subprocess.STDOUT,
                    env=self._environment(home),
                    cwd=home,
                    start_new_session=True,
                )
            except OSError as error:
                raise EtudeError(
                    f"The python tool can't start a process ({error.strerror}). Lower "
                    "agent.python.concurrency."
                ) from None
            stack.callback(process.close)
            try:
                stdin = process.get_pipe_transport(0)
                assert isinstance(stdin, asyncio.WriteTransport)
                stdin.write(program + given.encode(errors="replace"))
                stdin.close()
                in_time = await _happens(output.stopped, seconds)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.get_pid(), signal.SIGKILL)
                await _happens(output.exited, 5)
            await _happens(output.complete, 1)
        if output.flooded:
            raise ToolError(f"the program printed over {self._config.output_kb} KB.")
        if not in_time:
            raise ToolError(f"the program took over {seconds:g} s.")
        text = output.data.decode(errors="replace")
        for path in (*self._packages, str(self._standard)):
            text = text.replace(f"{path}/", "")
        return text, process.get_returncode() or 0


async def _happens(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
