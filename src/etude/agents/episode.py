"""What an agent is given: its problem, the model and the tools."""

import asyncio
import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from etude.agents import trace
from etude.agents.context import BadMessages, Context, as_messages
from etude.agents.tools.base import Delegating, Observation, Tool, tool_of
from etude.core import seeds
from etude.engines.interface import Request
from etude.engines.stops import Stops
from etude.policies.tool_calls import Message, read_calls

if TYPE_CHECKING:
    from etude.agents.runner import Play

Tools = Sequence[Tool | Callable[..., Any]]
Stop = str | Sequence[str] | None
_ENDLESS = 2**62
_SHAPE = {"name": "NAME", "arguments": {}}


class OutOfBudget(Exception):
    """The agent has used up its turns, tokens, context or time, or may start no more agents."""

    WORDS = "The agent is out of"

    def __init__(self, budget: str) -> None:
        super().__init__(f"{self.WORDS} {budget}.")
        self.budget = budget


@dataclass(frozen=True)
class Sampled:
    text: str
    """Up to and with the stop string, if one ended it."""
    stop: str
    cut: str
    """The budget that ended it, if one did."""
    prompt_tokens: int
    tokens: int


class Episode:
    """One agent's view of an episode. docs/agents.md describes what is public.

    Attributes:
        notes: Numbers that become metrics, as `agent/NAME`.
        bonus: Numbers that are added to the reward.
    """

    def __init__(self, play: "Play", agent: int) -> None:
        self._play, self._agent, self._stage = play, agent, play.stage
        self._context, self._config = Context(play.wording), play.stage.config
        self.row, self.notes, self.bonus = play.row, play.notes, play.bonus
        self.turns = self.tokens = self.longest_turn = self._asked = 0
        self.threads: list[trace.Thread] = []
        self.conversation: list[Message] = []
        self.last: Sampled | None = None
        self._last_began: tuple[trace.Thread | None, int] = None, 0
        self._described: dict[int, tuple[Any, Tool]] = {}
        self.spent: str | None = None
        """The budget for which its latest turn was refused."""

    @property
    def messages(self) -> list[Message]:
        return copy.deepcopy(self._play.cue.messages)

    @property
    def prompt(self) -> str:
        return self._play.cue.text

    @property
    def tools(self) -> list[Tool]:
        return list(self._stage.toolbox.tools.values())

    @property
    def base_url(self) -> str:
        return self._stage.endpoint().url

    @property
    def api_key(self) -> str:
        return self._stage.endpoint().key_of(self)

    def client(self) -> Any:
        """Return an `openai.AsyncOpenAI` whose calls are this agent's turns."""
        return self._stage.client().with_options(api_key=self.api_key)

    def spawn(self) -> "Episode":
        """Return a sub-agent, with a context and budgets of its own."""
        agents = self._play.agents
        with self._play.lock:
            if len(agents) > self._config.max_agents:
                raise OutOfBudget("agents")
            agents.append(Episode(self._play, len(agents)))
            return agents[-1]

    def leave_out(self, *, but_last: bool = False) -> None:
        """Train none of this agent's turns so far, or only the last."""
        last, start = self._last_began
        for thread in self.threads:
            thread.left_out = start if but_last and thread is last else len(thread.tokens)

    async def chat(
        self,
        messages: Sequence[Any],
        tools: Tools | None = None,
        *,
        stop: Stop = None,
        max_tokens: int | None = None,
    ) -> Message:
        """Return the assistant's next message. `tools` are by default those of the recipe."""
        schemas = [tool.schema for tool in self._offered(tools).values()]
        return (await self.chatted(messages, schemas, stop, max_tokens))[0]

    async def chatted(
        self,
        given: Any,
        schemas: Sequence[dict[str, Any]],
        stop: Stop,
        most: int | None,
        forced: str | None = None,
    ) -> tuple[Message, Sampled]:
        """`forced` is the tool that the reply must call, or "" for any."""
        messages, wording = as_messages(given, schemas), self._play.wording
        after, prompt = self._context.of_chat(messages)
        opening = "" if forced is None else wording.call_opening(forced)
        turn, sampled, _ = await self._sample(after, prompt + wording.tokens(opening), stop, most)
        text, calls = opening + sampled.text.removesuffix(sampled.stop), list[dict[str, str]]()
        if schemas and "<tool_call>" in text:
            text, calls = read_calls(text)
        reply: Message = {"role": "assistant", "content": text}
        if calls:
            reply["tool_calls"] = [
                {"id": f"call_{self.turns}_{i}", "type": "function", "function": call}
                for i, call in enumerate(calls)
            ]
        self.conversation = copy.deepcopy([*messages, reply])
        self._context.add_chat(turn, self.conversation)
        return reply, sampled

    async def complete(self, text: str, *, stop: Stop = None, max_tokens: int | None = None) -> str:
        """Return what follows `text`, with the stop string if one ended it."""
        return (await self.completed(text, stop, max_tokens)).text

    async def completed(self, text: str, stop: Stop, most: int | None) -> Sampled:
        turn, sampled, whole = await self._sample(*self._context.of_text(text), stop, most)
        self._context.add_text(turn, text + sampled.text, text + whole)
        return sampled

    async def _sample(
        self, after: trace.Turn | None, prompt: list[int], stop: Stop, most: int | None
    ) -> tuple[trace.Turn, Sampled, str]:
        play, policy = self._play, self._play.wording.policy
        stops = Stops(policy.tokenizer, stop, play.sampling.stop)
        if not prompt or (most is not None and most < 1):
            raise BadMessages("Give a prompt that is not empty, and max_tokens of 1 or more.")
        await asyncio.sleep(0)  # an agent that ignores OutOfBudget must not block the others
        with play.lock:
            budget, room = self._room(len(prompt), most)
            self.turns, self._asked, self.spent = self.turns + 1, self._asked + 1, None
            order = self._agent, self._asked
        key, memory = seeds.key(play.key, *order), after and after.memory
        request = Request(prompt, key, (), stops or None, True, memory, stops.texts)
        try:
            reply = await asyncio.wrap_future(play.ask(order, request, room))
        except asyncio.CancelledError:
            with play.lock:
                self.turns -= 1
            raise
        whole = policy.decode(reply.tokens)
        text, met = stops.split(whole)
        cut = "" if reply.finished else budget
        sampled = Sampled(text + met, met, cut, len(prompt), len(reply.tokens))
        with play.lock:
            if play.ending:
                raise OutOfBudget("time")
            self.tokens += len(reply.tokens)
            self.last, self.longest_turn = sampled, max(self.longest_turn, len(reply.tokens))
            play.turns += 1
            turn = trace.record(self.threads, self._agent, after, prompt, reply)
            self._last_began = turn.thread, len(prompt)
            return turn, sampled, whole

    def _room(self, prompt: int, asked: int | None) -> tuple[str, int]:
        """Return how many tokens the next turn may have, after the budget that says so."""
        config, play = self._config, self._play
        turns = config.turns(sub=self._agent > 0)
        longest = min(config.max_context or _ENDLESS, play.wording.policy.max_length or _ENDLESS)
        unspent = (config.max_tokens or _ENDLESS) - self.tokens
        left = {
            "time": 0 if play.ending else _ENDLESS,
            "turns": _ENDLESS if self.turns < turns else 0,
            "tokens": min(unspent, play.sampling.max_new_tokens, asked or _ENDLESS),
            "context": longest - prompt,
        }
        budget = min(left, key=lambda name: max(left[name], 0))
        if left[budget] <= 0:
            self.spent = budget
            raise OutOfBudget(budget)
        return budget, left[budget]

    def _offered(self, tools: Tools | None) -> dict[str, Tool]:
        listed = self.tools if tools is None else tools
        return {tool.name: tool for tool in map(self._as_tool, listed)}

    def _as_tool(self, given: Any) -> Tool:
        if not (isinstance(given, Tool) or id(given) in self._described):
            self._described[id(given)] = given, tool_of(given)  # kept, so that its id stays its own
        return given if isinstance(given, Tool) else self._described[id(given)][1]

    async def call(
        self, name: str, arguments: str | dict[str, Any], tools: Tools | None = None
    ) -> Observation:
        """Return a tool's result, or the error that the model is to be told."""
        offered = self._offered(tools)
        with self._play.working(name in offered and not isinstance(offered[name], Delegating)):
            observation = await self._stage.toolbox.call(name, arguments, offered)
        self._play.calls.append(observation.failed)
        return Observation(self._play.wording.defused(observation.text), observation.failed)

    async def run_tools(self, reply: Any, tools: Tools | None = None) -> list[Message]:
        """Make the calls in a reply, all at once, and return a message with each one's result."""
        calls = as_messages([reply], ())[0].get("tool_calls") or ()
        offered = list(self._offered(tools).values())

        async def answer(place: int, call: dict[str, Any]) -> Message:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if place >= self._config.max_calls:
                text = self._refused(f"make at most {self._config.max_calls} calls at a time.")
            elif not name:
                text = self._refused(f"write a call as {json.dumps(_SHAPE)}, in valid JSON.")
            else:
                text = (await self.call(name, arguments, offered)).text
            return {"role": "tool", "tool_call_id": call.get("id"), "content": text}

        return list(await asyncio.gather(*(answer(*each) for each in enumerate(calls))))

    def _refused(self, why: str) -> str:
        self._play.calls.append(True)
        return f"Error: {why}"

    def release(self) -> None:
        """Let go of what only a running episode needs, such as the engine's keys and values."""
        self._context.release()
        self._stage.forget(self)
