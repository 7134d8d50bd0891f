"""Search-R1 (arXiv:2503.09516): one running text, into which the results of searches are put."""

import re

from etude.agents.episode import Episode

_QUERY = re.compile(r"<search>((?:(?!<search>).)*)</search>\Z", re.DOTALL)


def information(found: str) -> str:
    return f"\n\n<information>{found}</information>\n\n"


async def search_r1(episode: Episode) -> str:
    """Return only what the model wrote, so that no answer is read out of a document."""
    text, written = episode.prompt, ""
    while True:
        turn = await episode.complete(text, stop=["</search>", "</answer>"])
        written += turn
        if not (query := _QUERY.search(turn)):
            return written
        found = await episode.call("search", {"query": query[1].strip()})
        text += turn + information(found.text)
