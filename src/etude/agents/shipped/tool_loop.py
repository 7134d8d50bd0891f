"""The plain agent: it calls tools until the model replies without a call."""

from collections.abc import Sequence

from etude.agents.episode import Episode, Tools
from etude.policies.tool_calls import Message


async def converse(episode: Episode, messages: list[Message], tools: Tools | None = None) -> str:
    """Extend `messages` until the model answers, and return that answer."""
    while True:
        messages.append(reply := await episode.chat(messages, tools))
        if not reply.get("tool_calls"):
            return str(reply["content"])
        messages += await episode.run_tools(reply, tools)


def said(messages: Sequence[Message], role: str) -> list[str]:
    return [message["content"] for message in messages if message["role"] == role]


async def tool_loop(episode: Episode) -> str:
    return await converse(episode, episode.messages)
