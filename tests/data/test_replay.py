"""The ring of transitions, against a plain list of episodes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core import seeds, store
from etude.core.errors import InputError
from etude.core.ledger import StoredLedger
from etude.data.replay import Replay, row_bytes

KEYS = seeds.keys(0, np.arange(3000))
NUMBER = np.zeros((), np.int64)


def fed(replay, seed, envs, length, rounds):
    """Play episodes whose observations are all different numbers. Return the step from each."""
    rng, known, numbers = np.random.default_rng(seed), {}, iter(range(1, 10**6))
    now, rows = [next(numbers) for _ in range(envs)], [-1] * envs
    for _ in range(rounds):
        steps, last, final, after, open_ends = [], [], [], [], {}
        for env in range(envs):
            after.append(rows[env])
            rows[env] = -1
            for t in range(length):
                ending, following = rng.choice(3, p=[0.7, 0.15, 0.15]), next(numbers)
                step = (now[env], -now[env], rng.normal(), ending == 1, rng.integers(1, 4))
                known[now[env]] = (*step[2:], following)
                steps.append(step)
                last.append(ending > 0 or t == length - 1)
                final += [following] * int(last[-1])
                after += [-1] * int(ending > 0 and t < length - 1)
                now[env] = next(numbers) if ending else following
            if not ending:
                open_ends[env] = len(final) - 1
        names = ("obs", "action", "reward", "terminated", "length")
        columns = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
        ends = replay.add(columns, np.array(last), np.array(final), np.array(after))
        for env, stretch in open_ends.items():
            rows[env] = ends[stretch]
    return known


def expected(known, obs, gamma, n):
    total, discount = 0.0, 1.0
    for _ in range(n):
        reward, terminated, length, obs = known[obs]
        total, discount = total + discount * reward, discount * gamma**length * (not terminated)
        if obs not in known:
            break
    return total, discount, obs


@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_transitions_are_those_of_the_episodes(seed, envs, length, n, wraps):
    replay = Replay(NUMBER, NUMBER, 50 if wraps else 1000)
    known = fed(replay, seed, envs, length, rounds=20)
    drawn = replay.sample(KEYS[:200], 0.9, n)
    assert (drawn["action"] == -drawn["obs"]).all()
    found = np.stack([drawn["reward"], drawn["discount"], drawn["next_obs"]], 1)
    wanted = [expected(known, obs, 0.9, n) for obs in drawn["obs"].tolist()]
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


def test_every_step_is_drawn_equally_often():
    known = fed(replay := Replay(NUMBER, NUMBER, 1000), 0, 2, 3, rounds=5)
    seen, counts = np.unique(replay.sample(KEYS, 1.0)["obs"], return_counts=True)
    assert seen.tolist() == sorted(known)
    assert ((counts - 100) ** 2 / 100).sum() < 58  # chi-square with 29 degrees, at 99.9%


def test_only_the_newest_are_kept():
    known = fed(replay := Replay(NUMBER, NUMBER, 40), 0, 1, 2, rounds=100)
    seen = np.unique(replay.sample(KEYS, 1.0)["obs"]).tolist()
    assert len(replay) == 40 and len(seen) > 20 and seen == sorted(known)[-len(seen) :]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_frame_is_stored_once_as_bytes(on_disk, tmp_path):
    obs = {"image": np.zeros((32, 32, 3), np.uint8), "parts": (np.zeros(2, np.float32),)}
    chunk = np.zeros((4, 2), np.float32)
    replay, rng = Replay(obs, chunk, 64, tmp_path if on_disk else None), np.random.default_rng(0)
    images, times = rng.integers(0, 256, (11, 32, 32, 3), np.uint8), np.arange(11.0)[:, None]
    seen = {"image": images[:10], "parts": (times[:10] * [1, 1],)}
    steps = {"obs": seen, "action": times[:10, None] + chunk, "reward": 0, "terminated": False}
    final = {"image": images[10:], "parts": (times[10:],)}
    replay.add(steps, np.arange(10) == 9, final, np.array([-1]))
    assert len(replay) == 11 and row_bytes(obs, chunk) < 1.03 * images[0].nbytes
    drawn = replay.sample(KEYS[:50], 0.9)
    time = drawn["obs"]["parts"][0][:, 0].astype(int)
    assert drawn["obs"]["image"].dtype == np.uint8 and (time == drawn["action"].T).all()
    assert (drawn["obs"]["image"] == images[time]).all()
    assert (drawn["next_obs"]["image"] == images[time + 1]).all()
    assert not list(tmp_path.iterdir())  # nothing is left behind, however the run ends


@pytest.mark.parametrize("capacity", [60, 1000])
def test_a_saved_ring_draws_the_same(capacity, tmp_path, monkeypatch):
    monkeypatch.setattr("etude.core.ledger._FILE_BYTES", 1000)
    fed(replay := Replay(NUMBER, NUMBER, capacity), 1, 3, 2, rounds=30)
    replay.ledger().save(tmp_path, None)
    store.save_state(tmp_path, {"replay": replay.ledger()})
    stored = store.load_state(tmp_path)["replay"]
    assert isinstance(stored, StoredLedger) and len(list(tmp_path.glob("replay-*"))) > 2
    (again := Replay(NUMBER, NUMBER, capacity)).load(stored)
    np.testing.assert_equal(again.sample(KEYS, 0.9, 3), replay.sample(KEYS, 0.9, 3))
    with pytest.raises(InputError, match="other observations"):
        Replay(np.zeros(2), NUMBER, capacity).load(stored)


def test_a_ring_that_a_few_steps_would_overrun_is_refused():
    with pytest.raises(InputError, match="buffer_size=10 is too small"):
        fed(Replay(NUMBER, NUMBER, 10), 0, 4, 2, rounds=3)
