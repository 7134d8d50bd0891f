"""A user's function: where it runs, and what happens when it fails or never returns."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from support.rewards import problem, scoring

from etude import InputError, NonFiniteError
from etude.core import errands
from etude.core.errors import EtudeError
from etude.rewards.scorer import Failures


def cases(*texts):
    return [(text, problem(line)) for line, text in enumerate(texts)]


def on_a_thread(function):
    thread = errands.ServedThread("test")
    try:
        return errands.result(thread.submit(function))
    finally:
        thread.leave()


def spin():
    while True:
        pass


def retry():
    while True:
        try:  # noqa: SIM105
            time.sleep(999)
        except:  # noqa: E722
            pass


def swallow():
    try:
        time.sleep(999)
    except BaseException:
        return


def own_alarm():
    signal.alarm(500)
    signal.alarm(0)
    time.sleep(999)


HANGS = {
    "spin": spin,
    "sleep": lambda: time.sleep(999),
    "lock": lambda: threading.Event().wait(),
    "power": lambda: 9**9 ** len("123456789") ** 2,
    "retry": retry,
    "swallow": swallow,
    "alarm": own_alarm,
}


def hanging(completion, row):
    HANGS.get(completion, int)()
    return 1


async def hanging_async(completion, row):
    await asyncio.sleep(999 if completion == "wait" else 0.01)
    return hanging(completion, row)


def assert_only_the_middle_is_late(rewards):
    first, late, last = rewards
    assert first.total == last.total == 1
    assert "reward.timeout" in late.failure and "line 1" in late.failure and not late.parts


@pytest.mark.parametrize("how", HANGS)
def test_a_function_that_hangs_is_interrupted(how):
    with scoring(hanging, timeout=0.2) as scorer:
        assert_only_the_middle_is_late(scorer.stream(cases("", how, "")))


@pytest.mark.parametrize(
    ("function", "how", "keys"),
    [
        (hanging, "spin", {}),
        (hanging, "spin", {"concurrency": 1}),
        (hanging, "sleep", {"concurrency": 2}),
        (hanging_async, "wait", {}),
        (hanging_async, "spin", {}),
        (lambda completion, row: hanging_async(completion, row), "wait", {}),
    ],
)
def test_so_is_one_off_the_main_thread(function, how, keys):
    with scoring(function, timeout=0.4, **keys) as scorer:
        assert_only_the_middle_is_late(on_a_thread(lambda: scorer.stream(cases("", how, ""))))


def test_a_pattern_that_backtracks_without_end_is_interrupted():
    with scoring("format", pattern="^(a+)+$", timeout=0.2) as scorer:
        assert_only_the_middle_is_late(scorer.stream(cases("a", "a" * 99 + "b", "a")))


def test_a_call_that_still_blocks_is_never_joined_by_another():
    release, entered = threading.Event(), []

    def reward(completion, row):
        entered.append(completion)
        return release.wait()

    with scoring(reward, timeout=0.1, concurrency=1) as scorer:
        late, refused = scorer.stream(cases("a", "b"))
    release.set()
    assert entered == ["a"] and late.failure and "still blocks" in refused.failure


def test_hung_calls_do_not_hold_up_the_exit():
    script = """
import asyncio, time
from support.rewards import problem, scoring
async def blocks(completion, row): time.sleep(999)
async def delegates(completion, row): await asyncio.to_thread(time.sleep, 999)
for function in (blocks, delegates, lambda completion, row: time.sleep(999)):
    with scoring(function, timeout=0.1, concurrency=2) as scorer:
        assert "reward.timeout" in scorer(["a"], [problem()])[0].failure
"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env=variables)


def test_a_batch_without_any_answer_is_given_up_and_the_next_is_tried():
    called = []

    def reward(completion, row):
        called.append(completion)
        return hanging(completion, row)

    with scoring(reward, timeout=0.05) as scorer:
        assert all(reward.failure for reward in scorer.stream(cases(*["sleep"] * 100)))
        assert len(called) == 8 and scorer.stream(cases(""))[0].total == 1


def test_a_plain_function_is_called_on_this_thread_as_each_case_arrives():
    events = []

    def arriving():
        for case in cases("a", "b"):
            events.append("generate")
            yield case

    def reward(completion, row):
        events.append((completion, threading.current_thread() is threading.main_thread()))
        return 1

    with scoring(reward) as scorer:
        scorer.stream(arriving())
    assert events == ["generate", ("a", True), "generate", ("b", True)]


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_overlap_generation_and_each_other_and_keep_their_order(is_async):
    started, release = threading.Semaphore(0), threading.Event()

    def plain(completion, row):
        started.release()
        return release.wait(30) * len(completion)

    async def awaited(completion, row):
        return await asyncio.to_thread(plain, completion, row)

    def arriving():
        for case in cases("a", "bb", "ccc"):
            yield case
            assert started.acquire(timeout=30)
        release.set()

    with scoring(awaited) if is_async else scoring(plain, concurrency=3) as scorer:
        assert [reward.total for reward in scorer.stream(arriving())] == [1, 2, 3]


def test_concurrency_bounds_an_async_function():
    inside = set()

    async def reward(completion, row):
        inside.add(completion)
        await asyncio.sleep(0.02)
        count = len(inside)
        inside.remove(completion)
        return count

    with scoring(reward, concurrency=2) as scorer:
        assert max(reward.total for reward in scorer.stream(cases(*"abcdef"))) <= 2


def test_a_function_that_needs_signals_goes_to_the_main_thread():
    def reward(completion, row):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return hanging(completion, row)

    with scoring(reward, timeout=0.3) as scorer:
        assert_only_the_middle_is_late(on_a_thread(lambda: scorer.stream(cases("", "sleep", ""))))
    with scoring(reward, concurrency=2) as scorer, pytest.raises(InputError, match="by a signal"):
        scorer.stream(cases(""))


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_is_a_failure_that_keeps_its_traceback(is_async):
    def plain(completion, row):
        return 1 / len(completion)

    async def awaited(completion, row):
        return plain(completion, row)

    with scoring(awaited if is_async else plain) as scorer:
        rewards = scorer.stream(cases("a", ""))
    assert rewards[0].total == 1
    with pytest.raises(EtudeError, match=r"(?s)line 1.*test_limits.py.*1 / len\(completion\)"):
        Failures(scorer.config).check(rewards)


def test_a_nan_stops_generation_at_once():
    arriving = iter(cases("a", "b"))
    with scoring(lambda completion, row: float("nan")) as scorer, pytest.raises(NonFiniteError):
        scorer.stream(arriving)
    assert next(arriving)[0] == "b"
