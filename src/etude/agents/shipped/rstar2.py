"""rStar2-Agent (arXiv:2508.20722): it runs code, and notes its faults for resample-on-correct."""

import re
from collections.abc import Sequence

from etude.agents.episode import Episode
from etude.agents.shipped.tool_loop import converse, said


def faults(replies: Sequence[str], results: Sequence[str]) -> float:
    """Add the share of calls that failed (a half, if none was made) to a penalty for form."""
    errors = sum("error" in text.lower() for text in results) / len(results) if results else 0.5
    text = "".join(replies)
    answers = len(re.findall(r"<answer>.*?</answer>", text, re.DOTALL))
    if not answers or {text.count("<answer>"), text.count("</answer>")} != {answers}:
        return errors + 1
    return errors + min(1, (answers - 1) / len(replies))


async def rstar2(episode: Episode) -> str:
    messages = episode.messages
    asked = len(messages)
    try:
        return await converse(episode, messages)
    finally:
        own = messages[asked:]
        episode.notes["faults"] = faults(said(own, "assistant"), said(own, "tool"))
