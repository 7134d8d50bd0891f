"""A device at the far end of a pseudo-terminal."""

import contextlib
import os
import select
import threading
import time
import tty


class SerialDevice:
    """Subclasses give `split`, which finds a request, and `answer`, which yields its replies."""

    def __init__(self):
        self.silent = False
        """It still takes requests, but does not reply."""
        self.damaged = 0
        """For how many more requests the replies have a bad checksum."""
        self.noise = b""
        """Sent over and over, if set."""
        self.lock = threading.RLock()

    def __enter__(self):
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        os.set_blocking(self._master, False)
        self.port = os.ttyname(self._slave)
        self._running = True
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.unplug()

    def unplug(self):
        if self._running:
            self._running = False
            self._thread.join()
            os.close(self._master)
            os.close(self._slave)

    def advance(self, seconds):
        """Let time pass."""

    def _serve(self):
        buffer, last = bytearray(), time.monotonic()
        while self._running:
            if select.select([self._master], [], [], 0.0002 if self.noise else 0.004)[0]:
                buffer += os.read(self._master, 4096)
            with self.lock:
                now = time.monotonic()
                self.advance(now - last)
                last, out = now, self.noise
                while length := self.split(buffer):
                    replies = list(self.answer(bytes(buffer[:length])))
                    del buffer[:length]
                    if replies and self.damaged:
                        self.damaged -= 1
                        replies = [reply[:-1] + bytes([reply[-1] ^ 1]) for reply in replies]
                    out += b"" if self.silent else b"".join(replies)
            with contextlib.suppress(BlockingIOError):
                os.write(self._master, out)


def toward(position, goal, step):
    return position + max(-step, min(step, goal - position))


def eventually(condition, seconds=3):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return met
