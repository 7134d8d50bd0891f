"""A command in a process of its own, which another thread may ask to stop."""

import os
import signal
import subprocess
import sys
import threading


class Child:
    def __init__(self) -> None:
        self._lock, self._stopped = threading.Lock(), False
        self._process: subprocess.Popen | None = None

    def run(self, arguments: list[str], folder: str, log: str, threads: int) -> int:
        """Return the exit status of `etude` with those arguments, in the working `folder`."""
        with self._lock, open(log, "ab") as file:
            if self._stopped:
                return 128 + signal.SIGTERM
            self._process = subprocess.Popen(
                [sys.executable, "-m", "etude", *arguments],
                cwd=folder,
                env={"OMP_NUM_THREADS": str(threads)} | dict(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        return self._process.wait()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._process:
                self._process.terminate()
