import asyncio
import functools
import json
import threading
import urllib.error
import urllib.request

import openai
import pytest
from support.agents import NATIVE, call, in_turn, play

import etude
from etude.core.serving import Server, listen

SCRIPT = in_turn("Hm. " + call("calculator", expression="6*7"), "42")


def test_the_openai_client_leaves_the_same_trace_as_the_plain_agent():
    async def streaming(episode):
        messages, tools = episode.messages, [tool.schema for tool in episode.tools]
        while True:
            asked = {"model": "any", "messages": messages, "tools": tools}
            usage = {"stream_options": {"include_usage": True}}
            async with episode.client().chat.completions.stream(**asked, **usage) as stream:
                response = await stream.get_final_completion()
            choice = response.choices[0]
            episode.notes[choice.finish_reason] = response.usage.completion_tokens
            if not choice.message.tool_calls:
                return choice.message.content
            messages += [choice.message, *await episode.run_tools(choice.message)]

    keys = {"template": NATIVE, "tools": ["calculator"]}
    (plain,), expected = play(SCRIPT, **keys)
    for agent in ({"name": "calc-x"}, {"agent": streaming}):
        (attempt,), threads = play(SCRIPT, **keys, **agent)
        assert attempt.reward.failure is None, attempt.reward.traceback
        assert (attempt.text, threads) == (plain.text, expected) and len(threads) == 1
    assert attempt.trace.notes == {"tool_calls": len(SCRIPT("[assistant]")) + 1, "stop": 3}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI calls that route legacy
def test_plain_functions_with_blocking_clients_complete_text_side_by_side():
    together = threading.Barrier(3)

    def agent(episode):
        with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            model, text = client.models.list().data[0].id, episode.row["prompt"]
            text += client.completions.create(model=model, prompt=text, stop=";").choices[0].text
            together.wait(20)
            chunks = client.completions.create(model=model, prompt=text + "; so", stream=True)
            return "".join(chunk.choices[0].text for chunk in chunks)

    attempts, threads = play(lambda text: f"{text[0]}!;x", agent, prompts="abc")
    assert [attempt.text for attempt in attempts] == ["a!;x", "b!;x", "c!;x"]
    assert threads == ["a«a!;» so«a!;x<end>»"]


def test_a_reply_that_the_client_gave_up_on_is_neither_trained_nor_counted():
    asked, free = threading.Event(), threading.Event()

    def script(text):
        asked.set()
        return "late" if not free.is_set() and free.wait(20) else "seen"

    async def agent(episode):
        create = functools.partial(episode.client().chat.completions.create, model="etude")
        first = asyncio.ensure_future(create(messages=episode.messages))
        await asyncio.to_thread(asked.wait, 20)
        first.cancel()
        await asyncio.sleep(0.5)
        free.set()
        while episode.turns:
            await asyncio.sleep(0.01)
        await create(messages=episode.messages)

    (attempt,), threads = play(script, agent, max_turns=1, max_time=20)
    assert threads == ["[user]hi<end>\n[assistant]«seen<end>»"] and attempt.trace.turns == 1


def test_a_budget_that_ends_at_the_endpoint_is_no_failure():
    (attempt,), _ = play(SCRIPT, name="calc-x", tools=["calculator"], max_turns=1)
    assert (attempt.trace.ending, attempt.reward.failure) == ("turns", None)


@pytest.mark.parametrize(
    ("choice", "sampled"),
    [
        ("required", '{"name": "add", "arguments": {"a": 1}}</tool_call>'),
        ({"type": "function", "function": {"name": "add"}}, ' {"a": 1}}</tool_call>'),
    ],
)
def test_the_start_of_a_forced_call_is_given_and_not_trained(choice, sampled):
    async def agent(episode):
        asked = {"model": "etude", "messages": episode.messages, "tool_choice": choice}
        with pytest.raises(openai.BadRequestError, match="does not list"):
            await episode.client().chat.completions.create(**asked)
        tools = [{"type": "function", "function": {"name": "add"}}]
        response = await episode.client().chat.completions.create(**asked, tools=tools)
        function = response.choices[0].message.tool_calls[0].function
        return function.name + function.arguments

    (attempt,), (thread,) = play(lambda _: sampled, agent)
    assert attempt.text == 'add{"a": 1}' and thread.endswith(f"«{sampled}<end>»")
    assert "[assistant]<tool_call>" in thread


def test_bad_requests_and_other_keys_are_refused_and_leave_no_trace():
    user = {"role": "user", "content": "x"}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    bad = [{"messages": m} for m in ([], [{"content": "x"}], [image], [user | {"tool_calls": [1]}])]
    bad += [{"messages": [user], **more} for more in ({"n": 2}, {"max_tokens": 0})]

    async def agent(episode):
        client = episode.client()
        for body in bad:
            with pytest.raises(openai.BadRequestError):
                await client.chat.completions.create(model="etude", **body)
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key="another").models.list()
        return episode.base_url

    (attempt,), threads = play(SCRIPT, agent)
    assert attempt.reward.failure is None, attempt.reward.traceback
    assert attempt.text.startswith("http://127.0.0.1:") and threads == []


def test_a_server_wants_its_token_and_limits_size_and_queue():
    entered, leave = threading.Event(), threading.Event()

    async def echo(scope, receive, send):
        if (body := (await receive())["body"]) == b"wait":
            entered.set()
            await asyncio.to_thread(leave.wait, 20)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})

    def post(body, token="secret"):
        request = urllib.request.Request(server.url, body, {"Authorization": f"Bearer {token}"})
        try:
            with urllib.request.urlopen(request) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            assert json.load(error)["error"]["message"]
            return error.code

    with pytest.raises(etude.InputError, match="Give it a token"):
        listen("0.0.0.0")
    server = Server(echo, listen(token="secret"), max_bytes=10, max_requests=1)
    try:
        assert [post(b"hi"), post(b"hi", "guess"), post(b"x" * 11)] == [b"hi", 401, 413]
        (waiting := threading.Thread(target=post, args=[b"wait"])).start()
        assert entered.wait(20) and post(b"hi") == 429
        leave.set()
        waiting.join()
    finally:
        server.close()
