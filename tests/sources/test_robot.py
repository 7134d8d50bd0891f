from pathlib import Path
from unittest import mock

import numpy as np

from etude.data.spool import Spool
from etude.sources.robot import live


def test_new_episodes_are_found_without_a_listing_and_a_gap_only_delays_them(monkeypatch):
    spool, clock = Spool(Path(), 0, "steps"), mock.Mock(monotonic=lambda: 100.0)
    monkeypatch.setattr(live, "time", clock)
    source = live.RobotSource(None, range(1), lambda _: spool, mock.Mock(), 0, None)

    def arrive(*numbers):
        for number in numbers:
            flags = dict.fromkeys(("success", "intervened", "late"), np.zeros(1, bool))
            spool.write(number, {"steps": flags | {"reward": np.array([number])}})
        return [episode["steps"]["reward"].item() for episode in source._arrivals(0)]

    assert arrive() == [] and arrive(0, 2) == [0, 2]
    with mock.patch.object(spool, "numbers", side_effect=AssertionError):
        assert arrive(3, 4, 6) == [3, 4]
    clock.monotonic = lambda: 200.0
    assert arrive() == [6]
