"""Agent Lightning's Calc-X (arXiv:2508.03680): an agent that is written for OpenAI's client."""

from typing import Any

from etude.agents.episode import Episode


async def calc_x(episode: Episode) -> str:
    client, messages = episode.client(), list[Any](episode.messages)
    offer = {"tools": [tool.schema for tool in episode.tools]} if episode.tools else {}
    while True:
        response = await client.chat.completions.create(model="etude", messages=messages, **offer)
        reply = response.choices[0].message
        if not reply.tool_calls:
            return str(reply.content)
        messages += [reply, *await episode.run_tools(reply)]
