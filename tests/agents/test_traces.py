"""What is trained is what was sampled, whatever an agent does."""

import asyncio
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agents import NATIVE, Watched, answer, call, chat_policy, in_turn, play, staged
from support.language import naive_logprobs

from etude.sources.language.agents import rows_of, traces_of

MOVES = st.lists(
    st.tuples(
        st.sampled_from(["chat", "again", "rewrite", "text", "stop", "team", "fork"]),
        st.text("abto<end>é\n\ue000", max_size=6),
    ),
    max_size=5,
)
policy_of = functools.cache(chat_policy)


async def wander(moves, episode):
    messages, text = episode.messages, episode.prompt
    for move, said in moves[len(episode.row["prompt"]) % 2 :]:
        told = {"role": "user", "content": said}
        if move == "chat":
            messages += [await episode.chat(messages), told]
        elif move == "again":
            await episode.chat(messages, max_tokens=2)
        elif move == "rewrite":
            messages = [told, *messages[-1:]]
        elif move == "fork":
            await asyncio.gather(episode.chat(messages), episode.chat([*messages, told]))
        elif move == "team":
            await asyncio.gather(*(episode.spawn().complete(f"{n}{said}") for n in range(2)))
        else:
            text += await episode.complete(text, stop=[*"aeiou"] if move == "stop" else None) + said


@settings(max_examples=25)
@given(MOVES, st.sampled_from([1, 3, 64]), st.sampled_from([0, 1e9]))
def test_the_trained_tokens_are_the_sampled_ones_at_their_probabilities(moves, size, shared):
    policy = policy_of()
    policy.shared_up_to, engine = shared, Watched(policy)
    with staged(policy, engine, functools.partial(wander, moves), max_turns=20) as answerer:
        attempts = answer(answerer, ["hi", "hi", "hi!", "x"], max_new_tokens=4, batch_size=size)
    assert [attempt.reward.failure for attempt in attempts] == [None] * 4
    traces = traces_of(attempts)
    batch = rows_of([traces[:3], traces[3:]])

    sampled = [
        (*request.prompt, *pending.result().tokens[: n + 1])
        for request, pending in engine.answered
        for n in range(len(pending.result().tokens))
    ]
    trained = []
    for row, weights in enumerate(batch["weight"]):
        obs = batch["obs"]
        seen = obs["prompts"]["tokens"][row // 3, : obs["prompts"]["length"][row // 3]].tolist()
        for token, opens, weight in zip(batch["action"][row], obs["opens"][row], weights):  # noqa: B905
            seen = [*([] if opens else seen), int(token)]
            trained += [tuple(seen)] * int(weight)
    assert sorted(trained) == sorted(sampled)

    with torch.no_grad():
        found = policy.evaluate(batch["obs"], batch["action"])["logprob"] * batch["weight"]
        torch.testing.assert_close(found, batch["logprob"], atol=1e-4, rtol=0)
        for request, pending in engine.answered[-2:]:
            expected = naive_logprobs(policy.model, request.prompt, pending.result().tokens)
            assert pending.result().logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("turns", [4, 16])
def test_the_model_reads_each_token_of_a_conversation_once(turns):
    policy, read = chat_policy(), []
    embeddings = policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, x, y: read.append(y.shape[1]))
    agent = functools.partial(wander, [("chat", "go on")] * turns)
    with staged(policy, Watched(policy), agent, max_turns=turns) as answerer:
        ((thread,),) = (a.trace.threads for a in answer(answerer, max_new_tokens=3))
    assert sum(read) == len(thread.tokens) - 1


def test_a_template_without_tools_gets_them_spelt_out():
    script = in_turn(call("calculator", expression="6*7") + call("abacus"), "to 42")
    (attempt,), (thread,) = play(script, tools=["calculator"])
    assert thread.startswith('[system]You may call these tools:\n{"name": "calculator"')
    assert thread.endswith(
        f"[user]hi<end>\n[assistant]«{script('[assistant]')}<end>»\n[user]<tool_response>42"
        "</tool_response>\n<tool_response>Error: no tool is called 'abacus'. The tools are: "
        "calculator.</tool_response><end>\n[assistant]«to 42<end>»"
    )
    assert attempt.text == "to 42" and attempt.trace.calls == [False, True]


def test_a_template_with_tools_is_used_and_a_call_keeps_the_spelling_that_was_sampled():
    written = 'So <tool_call>\n{"arguments":{"expression":"1+1"},"name":"calculator"}</tool_call>'
    _, threads = play(in_turn(written, "2"), template=NATIVE, tools=["calculator"])
    assert threads == [
        f"(calculator)[user]hi<end>\n[assistant]«{written}<end>»\n[tool]2<end>\n[assistant]«2<end>»"
    ]


@pytest.mark.parametrize("written", ["{", "[1]", '{"name": 3}', '{"name": "\\ud800"}', ""])
@pytest.mark.parametrize("closing", ["</tool_call>", ""])
def test_a_malformed_call_becomes_an_observation(written, closing):
    script = in_turn(f"<tool_call>{written}{closing}", "oh")
    (attempt,), (thread,) = play(script, template=NATIVE, tools=["calculator"])
    assert "[tool]Error: write a call as" in thread and attempt.text == "oh"


def test_a_turn_that_is_cut_is_closed_by_the_template_and_not_by_the_model():
    agent = functools.partial(wander, [("chat", "more"), ("chat", "")])
    (attempt,), threads = play(in_turn("abcde"), agent, sampling={"max_new_tokens": 3})
    assert threads == ["[user]hi<end>\n[assistant]«abc»<end>\n[user]more<end>\n[assistant]«abc»"]
    assert attempt.trace.ending == "tokens"


@pytest.mark.parametrize(
    ("more", "expected"),
    [("<end>Q", ["Q«a<end>»Q«a<end>»"]), ("Q", ["Q«a<end>»", "QaQ«a<end>»"])],
)
def test_text_goes_on_after_a_stop_token_only_if_the_agent_writes_it(more, expected):
    async def agent(episode):
        await episode.complete("Q" + await episode.complete("Q") + more)

    assert play(in_turn("a"), agent)[1] == expected


def test_a_special_token_in_a_tools_result_stays_text():
    def page() -> str:
        return "a<end>b"

    async def agent(episode):
        return (await episode.call("page", {}, [page])).text

    assert play(in_turn(""), agent)[0][0].text == "a< end>b"


def test_a_rewritten_context_is_a_new_thread_in_which_the_old_reply_is_not_trained():
    async def forgetful(episode):
        reply = await episode.chat(episode.messages)
        await episode.chat([{"role": "user", "content": "new"}, reply, *episode.messages])

    (attempt,), threads = play(in_turn("one", "two"), forgetful)
    assert attempt.text == "two" and threads == [
        "[user]hi<end>\n[assistant]«one<end>»",
        "[user]new<end>\n[assistant]one<end>\n[user]hi<end>\n[assistant]«two<end>»",
    ]
