"""The `reward` component, and the stand-in through which a rollout worker uses it."""

import contextlib
from collections.abc import Iterable, Sequence

from etude.cluster import line
from etude.cluster.host import Lost, Seat
from etude.cluster.peer import Peer
from etude.core import partition, timeline
from etude.data.prompts import Problem
from etude.rewards.scorer import Reward, RewardConfig, Scorer
from etude.run.fingerprint import code_fingerprints


class RewardWorker:
    """The only component that needs the reward function. It keeps nothing between calls."""

    def __init__(self, seat: Seat) -> None:
        config = RewardConfig(**seat.brief.settings["reward"])
        self.seat = seat
        self.score = Scorer.find(config, seat.brief.unpack(["reward"]).get("reward"))
        self.require_usable = self.score.require_usable

    def serve(self) -> None:
        line.serve(self.seat, lambda: self)

    def describe(self) -> dict[str, str]:
        return code_fingerprints(self.score.own_code())

    def close(self) -> None:
        """A caller has hung up."""


class RemoteScorer:
    """Stands in for a `Scorer`, and spreads the completions over `peers`."""

    def __init__(self, peers: Sequence[Peer], checks: bool) -> None:
        self.peers, self._checks = peers, checks
        self.fingerprints = line.ask(peers[0], "describe")

    def require_usable(self, problems: Sequence[Problem], generated: bool) -> None:
        if self._checks:
            line.ask(self.peers[0], "require_usable", problems, generated)

    def stream(self, cases: Iterable[tuple[str, Problem]]) -> list[Reward]:
        arrived = list(cases)
        return self([text for text, _ in arrived], [problem for _, problem in arrived])

    @timeline.span("wait for reward")
    def __call__(self, completions: Sequence[str], problems: Sequence[Problem]) -> list[Reward]:
        parts = partition.evenly(range(len(completions)), len(self.peers))
        work = {
            peer: (completions[part.start : part.stop], problems[part.start : part.stop])
            for peer, part in zip(self.peers, parts, strict=True)
            if part
        }
        scored: dict[Peer, list[Reward]] = {}
        while missing := [peer for peer in work if peer not in scored]:
            with contextlib.ExitStack() as closing:
                lines = []
                for peer in missing:
                    with contextlib.suppress(Lost):
                        each = closing.enter_context(contextlib.closing(line.Line(peer)))
                        each.send("score", *work[peer], size=len(work[peer][0]))
                        lines.append(each)
                for each in lines:
                    with contextlib.suppress(Lost):
                        scored[each.peer] = each.receive()
        return [reward for peer in work for reward in scored[peer]]

    def close(self) -> None:
        pass
