import asyncio
import threading

import numpy as np
import pytest
from support.agents import Watched, answer, call, chat_policy, in_turn, play, staged, twice

import etude
from etude.data.prompts import Problem
from etude.engines.interface import SamplingConfig

ADD = call("calculator", expression="1+1")


@pytest.mark.parametrize(
    ("keys", "ending", "turns"),
    [
        ({"max_turns": 3}, "turns", 3),
        ({"max_tokens": len(ADD) + 20}, "tokens", 2),
        ({"max_context": 600}, "context", None),
    ],
)
def test_a_budget_ends_an_episode(keys, ending, turns):
    (attempt,), _ = play(in_turn(ADD), tools=["calculator"], **keys)
    trace = attempt.trace
    assert (trace.ending, attempt.reward.failure) == (ending, None)
    assert attempt.text == "" or ending == "context"  # which cuts a turn before it calls
    assert trace.turns == (turns or trace.turns) and not attempt.completion.finished
    assert len(trace.sampled) <= keys.get("max_tokens", 1e9)
    assert len(trace.threads[0].tokens) <= keys.get("max_context", 1e9)


@pytest.mark.parametrize("stuck", ["waiting", "ignoring"])
def test_time_ends_an_episode_and_keeps_its_turns(stuck):
    async def agent(episode):
        await episode.chat(episode.messages)
        while True:
            try:
                await (asyncio.sleep(60) if stuck == "waiting" else episode.complete("x"))
            except etude.OutOfBudget:
                continue

    (attempt,), threads = play(in_turn("a"), agent, max_time=0.5, max_turns=1)
    assert attempt.trace.ending == "time" and threads == ["[user]hi<end>\n[assistant]«a<end>»"]


def test_a_tool_that_waits_for_the_other_episodes_to_end_holds_up_none_of_them():
    policy, others = chat_policy(), threading.Barrier(2)
    done = []

    def slow() -> str:
        others.wait(20)
        return "at last"

    async def agent(episode):
        if episode.row["prompt"] == "slow":
            return (await episode.call("slow", {}, [slow])).text
        done.append(await twice(episode))
        if len(done) == 5:
            await asyncio.to_thread(others.wait, 20)

    with staged(policy, Watched(policy), agent, concurrency=3) as answerer:
        attempts = answer(answerer, ["slow", *"abcde"], max_new_tokens=3)
    assert attempts[0].text == "at last" and [a.trace.turns for a in attempts] == [0, *[3] * 5]


def test_the_order_in_which_tools_return_changes_no_bit():
    def traces(seed):
        policy, delays = chat_policy(), np.random.default_rng(seed)

        async def pause() -> str:
            await asyncio.sleep(delays.uniform(0, 0.01))
            return "ok"

        async def agent(episode):
            await episode.call("pause", {}, [pause])
            await asyncio.gather(twice(episode.spawn()), episode.call("pause", {}, [pause]))
            await twice(episode)

        with staged(policy, Watched(policy), agent, patience=30, concurrency=4) as answerer:
            return [a.trace for a in answer(answerer, [*"abcdef"], max_new_tokens=5, batch_size=3)]

    assert traces(0) == traces(1)


def test_an_episode_that_began_ahead_goes_on_with_new_weights_and_forgets_the_old_keys():
    policy, config = chat_policy(), SamplingConfig(max_new_tokens=3)

    async def agent(episode):
        text = episode.prompt
        for _ in range(len(episode.row["prompt"])):
            text += await episode.complete(text) + "?"

    with staged(policy, engine := Watched(policy), agent, patience=30) as answerer:
        short, long = (answerer.poser.prompt(Problem("", t, {"prompt": t})) for t in ("a", "abcd"))
        answerer.foresee([long], np.array([5]), config)
        with engine.turn():
            answerer([short], np.array([4]), config)
        before = len(engine.answered)
        policy.model.model.layers[0].self_attn.k_proj.weight.data.neg_()
        answerer.runner.version = 1
        with engine.turn():
            (attempt,) = answerer([long], np.array([5]), config)
    assert 2 <= before < 5 == len(engine.answered)
    assert (attempt.trace.version, len(attempt.trace.threads)) == (0, 1)
    request, pending = engine.answered[before]
    fresh = type(request)(request.prompt, request.key)
    assert pending.result().logprobs == pytest.approx(engine.generate([fresh], config)[0].logprobs)


def test_an_agents_own_error_fails_its_episode_alone_and_keeps_the_traceback():
    async def agent(episode):
        await episode.chat(episode.messages)
        return str(1 / len(episode.row["prompt"].strip("x")))

    (bad, good), _ = play(in_turn("a"), agent, prompts=["x", "y"])
    assert "ZeroDivisionError" in bad.reward.failure and "in agent" in bad.reward.traceback
    assert (good.text, good.reward.failure) == ("1.0", None)


async def _overruns_in_a_team(episode):
    helper = episode.spawn()
    async with asyncio.TaskGroup() as team:
        for _ in range(2):
            team.create_task(helper.complete("x"))


async def _spawns_too_many(episode):
    episode.spawn(), episode.spawn()


async def _shortens(episode):
    with pytest.raises(etude.OutOfBudget):
        await episode.complete("x" * 99)
    episode.notes["tries"] = np.float32(2)
    await episode.complete("x")


async def _has_a_bug_later(episode):
    await _shortens(episode)
    raise KeyError


async def _exits(episode):
    async def part():
        raise SystemExit

    await asyncio.gather(part())


@pytest.mark.parametrize(
    ("agent", "ending", "text"),
    [
        (_overruns_in_a_team, "turns", ""),
        (_spawns_too_many, "agents", ""),
        (_shortens, "done", "a"),
        (_has_a_bug_later, "error", ""),
        (_exits, "error", ""),
    ],
)
def test_budgets_are_told_from_errors(agent, ending, text):
    (attempt,), _ = play(in_turn("a"), agent, max_turns=1, max_agents=1, max_context=50)
    assert (attempt.trace.ending, attempt.text) == (ending, text)
    assert (attempt.reward.failure is not None) == (ending == "error")


async def _returns_a_number(episode):
    return 1.0


async def _notes_nan(episode):
    episode.bonus["x"] = float("nan")


@pytest.mark.parametrize(
    ("agent", "words"),
    [(_returns_a_number, "episode.bonus"), (_notes_nan, "'x' to nan"), (lambda: 0, "one argument")],
)
def test_an_agent_of_the_wrong_form_is_refused(agent, words):
    with pytest.raises(etude.EtudeError, match=words):
        play(in_turn("a"), agent)
    assert "agents" not in [thread.name for thread in threading.enumerate()]
