"""Runs math-verify in processes, as it holds the interpreter and may never return."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from etude.core.errors import EtudeError, InputError, first_line, require
from etude.data.prompts import Problem, answers_of
from etude.rewards import limits, verifiers
from etude.rewards.background import Pool
from etude.rewards.config import PartConfig
from etude.rewards.extract import NUMBER
from etude.rewards.grader import Case, Grader, now, require_answers
from etude.rewards.reward import NoScore

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_CHECKED = 200  # each parse takes milliseconds; later rows are reported when they come up
_SECONDS_TO_START = 300


class Math(Grader):
    usual_timeout = 10.0

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        if importlib.util.find_spec("math_verify") is None:
            require("math_verify", "math")
        self._pool = Pool(config.concurrency or 1, lambda: _Verifier(self.timeout))

    def require_usable(self, problems: Iterable[Problem], generated: bool) -> None:
        left = _CHECKED
        for problem in problems:
            answers = require_answers(problem)
            if left and not NUMBER.fullmatch(answers[0]):
                left -= 1
                try:
                    self._pool.submit((answers, None)).result()
                except NoScore:
                    raise InputError(
                        f"{problem.where}: math-verify can't parse the answer {answers[0]!r}. "
                        "Correct it, or use reward.name=exact."
                    ) from None

    def start(self, case: Case) -> Future[Any]:
        answers = answers_of(case.problem.row)
        if answers and all(_INTEGER.fullmatch(text or "") for text in (case.extracted, *answers)):
            return now(lambda: verifiers.verdict(case.extracted in answers))
        return self._pool.submit((answers, case.extracted))

    def close(self) -> None:
        self._pool.close()


class _Verifier:
    """One process, which starts when it is needed and again after it has ended."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._process: Any = None

    def __call__(self, job: tuple[list[str], str | None]) -> Any:
        if self._process is None:
            self._start()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            self.close()
            if status == -signal.SIGALRM:
                raise limits.late(self._seconds)
            raise NoScore(f"math-verify's process ended with status {status}.")
        if isinstance(reply := json.loads(line), str):
            raise NoScore(reply)
        return reply

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # after Ctrl-C, the run still finishes its iteration
        )
        if not self._process.stdout.readline():
            self.close()
            raise EtudeError("math-verify did not start. Its own message is above.")

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def _serve(seconds: float) -> None:
    """Answer until the input ends. The alarm has no handler, so the kernel ends a slow check."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals us all
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGALRM, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    replies, sys.stdout = sys.stdout, sys.stderr
    signal.alarm(_SECONDS_TO_START)
    verifiers.math("", {"answer": "\\frac{x}{2}"}, "x/2")  # the first parse loads the grammar
    signal.alarm(0)
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        answers, extracted = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            reply: Any = verifiers.math("", {"answer": answers}, extracted)
        except Exception as error:
            reply = f"{first_line(error)}."
        signal.alarm(0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
