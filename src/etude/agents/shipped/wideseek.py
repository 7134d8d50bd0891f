"""WideSeek-R1 (arXiv:2602.04634): a lead agent splits a question among parallel sub-agents.

All are the same model. The lead has one tool, which starts them, and they have the recipe's.
"""

import asyncio
import re

from pydantic import BaseModel

from etude.agents.episode import Episode, OutOfBudget
from etude.agents.shipped.tool_loop import converse
from etude.agents.tools.base import Delegating, tool_of
from etude.policies.tool_calls import Message

WORKER = "Find what you are asked for with the tools, then reply with it briefly."
_ANSWER = re.compile(r"\\boxed\{|```markdown|<answer>.*</answer>", re.DOTALL)
_FORM, _ACCESS, _LENGTH = 0.1, 0.05, 0.1
_LONG, _TOO_LONG = 3000, 5000


class Subtask(BaseModel):
    prompt: str


async def wideseek(episode: Episode) -> str:
    team: list[tuple[Episode, list[Message]]] = []

    async def work(task: Subtask) -> str:
        messages = [{"role": "system", "content": WORKER}, {"role": "user", "content": task.prompt}]
        try:
            team.append((worker := episode.spawn(), messages))
            return (await converse(worker, messages)).rpartition("</think>")[2].strip()
        except OutOfBudget as error:
            return f"Error: {error}"

    async def create_sub_agents(sub_agents: list[Subtask]) -> str:
        """Have each prompt researched by an agent that sees nothing else."""
        reports = await asyncio.gather(*map(work, sub_agents))
        return "\n".join(f"Agent {n}: {report}" for n, report in enumerate(reports, start=1))

    start = Delegating(**vars(tool_of(create_sub_agents)))
    try:
        answer = await converse(episode, episode.messages, [start])
    finally:
        episode.notes["sub_agents"] = len(team)
    if not _ANSWER.search(answer):
        return ""
    calls = (call for _, messages in team for m in messages for call in m.get("tool_calls", ()))
    longest = max(agent.longest_turn for agent in (episode, *(worker for worker, _ in team)))
    episode.bonus["form"] = _FORM
    episode.bonus["access"] = _ACCESS * any(call["function"]["name"] == "access" for call in calls)
    episode.bonus["length"] = -_LENGTH * min(1, max(0, (longest - _LONG) / (_TOO_LONG - _LONG)))
    return answer
