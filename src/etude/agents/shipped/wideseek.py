"""WideSeek-R1 (arXiv:2602.04634): a lead agent splits a question among parallel sub-agents.

All are the same model. The lead has one tool, which starts them, and they have the recipe's.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Sequence

from pydantic import BaseModel

from etude.agents.episode import Episode, OutOfBudget
from etude.agents.shipped.tool_loop import converse
from etude.agents.tools.base import Tool, delegating
from etude.policies.tool_calls import Message

WORKER = "Find what you are asked for with the tools, then reply with it briefly."
_ANSWER = re.compile(r"\\boxed\{|```markdown|<answer>.*</answer>", re.DOTALL)
_FORM, _ACCESS, _LENGTH = 0.1, 0.05, 0.1
_LONG, _TOO_LONG = 3000, 5000


class Subtask(BaseModel):
    prompt: str


def team_tool(work: Callable[[str], Awaitable[str]]) -> Tool:
    async def create_sub_agents(sub_agents: list[Subtask]) -> str:
        """Have each prompt researched by an agent that sees nothing else."""
        return reported(await asyncio.gather(*(work(task.prompt) for task in sub_agents)))

    return delegating(create_sub_agents)


def reported(reports: Sequence[str]) -> str:
    return "\n".join(f"Agent {n}: {report}" for n, report in enumerate(reports, start=1))


def _ran_on(agent: Episode) -> bool:
    return bool(agent.last and agent.last.cut)


def _choose_turns(lead: Episode, workers: list[Episode], formed: bool) -> None:
    """An agent that hit a limit shares no success, and only the turns at fault share a failure."""
    team = [lead, *workers]
    one_ran_on = any(map(_ran_on, team))
    for agent in team:
        if formed:
            if agent.spent or _ran_on(agent):
                agent.leave_out()
        elif one_ran_on or not agent.spent:
            agent.leave_out(but_last=_ran_on(agent) or (agent is lead and not lead.spent))


async def wideseek(episode: Episode) -> str:
    team: dict[Episode, list[Message]] = {}

    async def work(prompt: str) -> str:
        messages = [{"role": "system", "content": WORKER}, {"role": "user", "content": prompt}]
        try:
            team[worker := episode.spawn()] = messages
            return (await converse(worker, messages)).rpartition("</think>")[2].strip()
        except OutOfBudget as error:
            return f"Error: {error}"

    answer = ""
    with contextlib.suppress(OutOfBudget):
        answer = await converse(episode, episode.messages, [team_tool(work)])
    episode.notes["sub_agents"] = len(team)
    formed = bool(_ANSWER.search(answer.rpartition("</think>")[2])) and not _ran_on(episode)
    _choose_turns(episode, list(team), formed)
    if not formed:
        return ""
    calls = (call for said in team.values() for m in said for call in m.get("tool_calls", ()))
    longest = max(agent.longest_turn for agent in (episode, *team))
    episode.bonus["form"] = _FORM
    episode.bonus["access"] = _ACCESS * any(call["function"]["name"] == "access" for call in calls)
    episode.bonus["length"] = -_LENGTH * min(1, max(0, (longest - _LONG) / (_TOO_LONG - _LONG)))
    return answer
