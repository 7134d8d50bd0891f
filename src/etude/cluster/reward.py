"""The `reward` component, and the stand-in through which a rollout worker uses it."""

import contextlib
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from etude.cluster import line
from etude.cluster.host import Lost, Seat
from etude.cluster.peer import Peer
from etude.core import timeline
from etude.data.prompts import Problem
from etude.rewards.limits import settle
from etude.rewards.scorer import Reward, RewardConfig, Scorer, Scoring
from etude.run.fingerprint import code_fingerprints

Cases = list[tuple[str, Problem]]
_LOT = 8


class RewardWorker:
    """The only component that needs the reward function. It keeps nothing between batches."""

    def __init__(self, seat: Seat) -> None:
        config = RewardConfig(**seat.brief.settings["reward"])
        self.seat = seat
        self.scorer = Scorer.find(config, seat.brief.unpack(["reward"]).get("reward"))

    def serve(self) -> None:
        with contextlib.closing(self.scorer):
            line.serve(self.seat, lambda: _Session(self.scorer))


class _Session:
    """What one connection asks for: a check, or the rewards of one batch."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._scoring = scorer, Scoring(scorer)
        self.require_usable = scorer.require_usable
        self.finish, self.close = self._scoring.finish, self._scoring.close

    def describe(self) -> dict[str, str]:
        return code_fingerprints(self._scorer.own_code())

    def add(self, cases: Cases) -> None:
        for case in cases:
            self._scoring.add(*case)


class _Courier:
    """Takes one peer's share of a batch to it in lots, on a thread, and again if it is lost."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._lot: Cases = []
        self._sent: list[Cases] = []
        self._lots: queue.SimpleQueue[Cases] = queue.SimpleQueue()
        self._dropped = False
        self.rewards: Future[list[Reward]] = Future()
        threading.Thread(None, settle, "reward", (self._deliver, self.rewards), daemon=True).start()

    def add(self, case: tuple[str, Problem]) -> None:
        if self.rewards.done():
            self.rewards.result()
        self._lot.append(case)
        if len(self._lot) == _LOT:
            self.send()

    def send(self) -> None:
        """A lot that is not full is the last."""
        self._lots.put(self._lot)
        self._lot = []

    def drop(self) -> None:
        self._dropped = True
        self._lots.put([])

    def _all_lots(self) -> Iterator[Cases]:
        yield from self._sent
        while not self._sent or len(self._sent[-1]) == _LOT:
            self._sent.append(self._lots.get())
            yield self._sent[-1]

    def _deliver(self) -> list[Reward]:
        while not self._dropped:
            with contextlib.suppress(Lost), contextlib.closing(line.Line(self._peer)) as open_line:
                for lot in filter(None, self._all_lots()):
                    if self._dropped:
                        return []
                    open_line.send("add", lot)
                    open_line.receive()
                if not self._dropped:
                    open_line.send("finish", size=sum(map(len, self._sent)))
                    return list(open_line.receive())
        return []


class RemoteScorer:
    """Stands in for a `Scorer`, and deals the completions out to `peers` in turn."""

    def __init__(self, peers: Sequence[Peer], checks: bool) -> None:
        self.peers, self._checks = peers, checks
        self.fingerprints = line.ask(peers[0], "describe")

    def require_usable(self, problems: Sequence[Problem], generated: bool) -> None:
        if self._checks:
            line.ask(self.peers[0], "require_usable", problems, generated)

    def stream(self, cases: Iterable[tuple[str, Problem]]) -> list[Reward]:
        couriers: list[_Courier] = []
        count, peers = 0, len(self.peers)
        try:
            for case in cases:
                if count < peers:
                    couriers.append(_Courier(self.peers[count]))
                couriers[count % peers].add(case)
                count += 1
            for courier in couriers:
                courier.send()
            with timeline.span("wait for reward"):
                shares = [courier.rewards.result() for courier in couriers]
        finally:
            for courier in couriers:
                courier.drop()
        return [shares[index % peers][index // peers] for index in range(count)]

    def __call__(self, completions: Sequence[str], problems: Sequence[Problem]) -> list[Reward]:
        return self.stream(zip(completions, problems, strict=True))

    def close(self) -> None:
        pass
