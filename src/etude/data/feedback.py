"""Completions that were served and the verdicts on them, in SQLite. A write is on disk at once."""

import contextlib
import hashlib
import json
import re
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from etude.core import disk
from etude.core.errors import DamagedError, EtudeError, InputError

FOLDER, FORMAT = "editor-feedback", 1
TAIL = 256
"""How many characters before the cursor are kept, to know the place by."""
_CANDIDATES = 64
_FILTERED = r"(?:(?:[^\w\n]*+|```\w++)\n)*?[^\S\n]*"  # blank lines, empty comments and fences
_SCHEMA = """
CREATE TABLE about (id TEXT NOT NULL, vocabulary TEXT NOT NULL);
CREATE TABLE served (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, digest TEXT NOT NULL,
    tail TEXT NOT NULL, text TEXT NOT NULL, sample TEXT NOT NULL, judged INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX by_prompt ON served (digest);
CREATE INDEX unjudged ON served (judged, number);
CREATE TABLE feedback (
    number INTEGER PRIMARY KEY, id TEXT, accepted INTEGER NOT NULL, time REAL NOT NULL,
    prompt TEXT, completion TEXT, served INTEGER REFERENCES served, shown INTEGER
);
CREATE INDEX by_id ON feedback (id);
CREATE INDEX by_served ON feedback (served);
"""
# An editor rejects after a timeout, and may yet accept. Then only the acceptance is learned.
_TO_LEARN = """
FROM feedback AS f JOIN served AS s ON s.number = f.served WHERE f.number > ? AND (f.accepted OR NOT
EXISTS (SELECT 1 FROM feedback WHERE served = f.served AND accepted))
"""
Outcome = Literal["submitted", "duplicate", "unknown"]


@dataclass(frozen=True)
class Sample:
    """What a model read and sampled."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    ends: list[int]
    """How many characters of its text there were after each token."""
    version: int
    finished: bool


@dataclass(frozen=True)
class Verdict:
    """What an editor reports. Its id is its own, unless it passes on that of the response."""

    accepted: bool
    id: str | None = None
    prompt: str | None = None
    prefix: str | None = None
    completion: str | None = None


@dataclass(frozen=True)
class Judged:
    number: int
    accepted: bool
    sample: Sample
    shown: int
    """How many characters of its text the user saw."""


def _digest(prompt: str) -> str:
    return hashlib.sha256(prompt.encode()).hexdigest()


class Journal:
    """Any thread may use it.

    Args:
        vocabulary: Stands for the tokeniser, as tokens mean nothing to another.
        remember: How many completions may wait for a verdict. Older ones are forgotten.
    """

    def __init__(self, run: Path, vocabulary: str, remember: int) -> None:
        (run / FOLDER).mkdir(mode=0o700, exist_ok=True)  # it holds the user's code
        self.path, self._remember = run / FOLDER / "feedback.sqlite", remember
        self._lock = threading.Lock()
        with contextlib.ExitStack() as on_failure:
            try:
                self._db = sqlite3.connect(self.path, check_same_thread=False)
                on_failure.callback(self._db.close)
                self.id = self._open(vocabulary)
            except sqlite3.Error as error:
                raise DamagedError(
                    f"Can't open {self.path} ({error}). Restore it from a copy, or move "
                    f"{self.path.parent} away to go on without the feedback that it holds."
                ) from None
            on_failure.pop_all()
        disk.sync(run)

    def _open(self, vocabulary: str) -> str:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}. Upgrade Etude to open it.")
        for setting in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON"):
            self._db.execute(f"PRAGMA {setting}")
        if not version:
            with self._db:
                self._db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version={FORMAT};")
                self._db.execute("INSERT INTO about VALUES (?, ?)", (uuid.uuid4().hex, vocabulary))
        name, stored = self._db.execute("SELECT id, vocabulary FROM about").fetchone()
        if stored != vocabulary:
            raise InputError(
                f"{self.path} holds the tokens of another model. Serve that model, choose another "
                "`out`, or set the run aside with --fresh."
            )
        return str(name)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise EtudeError(f"Can't use {self.path} ({error}). Is its disk full?") from None

    def add_served(self, name: str, prompt: str, prefix: str, text: str, sample: Sample) -> None:
        row = name, _digest(prompt), prefix[-TAIL:], text, json.dumps(vars(sample))
        with self._transaction() as db:
            columns = "id, digest, tail, text, sample"
            newest = db.execute(f"INSERT INTO served ({columns}) VALUES (?, ?, ?, ?, ?)", row)
            old = (newest.lastrowid or 0) - self._remember
            db.execute("DELETE FROM served WHERE judged = 0 AND number <= ?", (old,))

    def add_verdict(self, verdict: Verdict) -> Outcome:
        """Keep it, unless it is a duplicate. It is `unknown` if no completion fits it."""
        with self._transaction() as db:
            query = "SELECT served, shown, accepted FROM feedback WHERE id = ? ORDER BY served DESC"
            earlier = db.execute(query, (verdict.id,)).fetchall()
            placed = earlier and earlier[0][0] is not None
            served, shown = earlier[0][:2] if placed else _meant(db, verdict) or (None, None)
            if served is None and any(accepted >= verdict.accepted for *_, accepted in earlier):
                return "duplicate"
            query = "SELECT 1 FROM feedback WHERE served = ? AND accepted >= ?"
            if db.execute(query, (served, verdict.accepted)).fetchone():
                return "duplicate"
            said = verdict.id, verdict.accepted, time.time(), verdict.prompt, verdict.completion
            row = (*said, served, shown)
            db.execute("INSERT INTO feedback VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
            db.execute("UPDATE served SET judged = 1 WHERE number = ?", (served,))
        return "unknown" if served is None else "submitted"

    def served(self) -> int:
        """Return how many completions it has ever been given."""
        with self._transaction() as db:
            return int(db.execute("SELECT max(number) FROM served").fetchone()[0] or 0)

    def waiting(self, after: int) -> int:
        """Return how many verdicts there are to learn from, beyond the one with this number."""
        with self._transaction() as db:
            return int(db.execute(f"SELECT count(*) {_TO_LEARN}", (after,)).fetchone()[0])

    def read(self, after: int, count: int) -> list[Judged]:
        query = f"SELECT f.number, accepted, sample, shown {_TO_LEARN} ORDER BY f.number LIMIT ?"
        with self._transaction() as db:
            rows = db.execute(query, (after, count)).fetchall()
        return [Judged(n, bool(yes), Sample(**json.loads(x)), shown) for n, yes, x, shown in rows]

    def counts(self) -> dict[str, int]:
        query = "SELECT count(*), total(accepted), total(served IS NULL) FROM feedback"
        with self._transaction() as db:
            found = db.execute(query).fetchone()
        return dict(zip(("feedback", "accepted", "unknown"), map(int, found), strict=True))

    def close(self) -> None:
        with self._lock:
            self._db.close()


def _meant(db: sqlite3.Connection, verdict: Verdict) -> tuple[int, int] | None:
    """Find the completion that a verdict is about, and how much of its text was shown.

    An editor trims what it shows. It also goes on showing the rest of a completion whose start
    the user has typed, and then reports a prompt that was never sent.
    """
    said, query = verdict.completion, "SELECT number, tail, text, judged FROM served"
    if row := db.execute(f"{query} WHERE id = ?", (verdict.id,)).fetchone():
        return row[0], _shown(row[2], said or "") or len(row[2])
    if said is None:
        return None
    newest = f"ORDER BY number DESC LIMIT {_CANDIDATES}"
    asked = db.execute(f"{query} WHERE digest = ? {newest}", (_digest(verdict.prompt or ""),))
    starts = [(row, 0) for row in asked]
    if not any(_shown(row[2], said) is not None for row, _ in starts) and said.strip():
        starts = [
            (row, typed)
            for row in db.execute(f"{query} {newest}")
            for typed in range(len(row[2]))
            if row[1] and (verdict.prefix or "").endswith(row[1] + row[2][:typed])
        ]
    # Of several, take one whose line ends there, then one without a verdict, then the newest.
    found = [
        (bool(text[typed + end :].partition("\n")[0].strip()), judged, -number, typed + end)
        for (number, _, text, judged), typed in starts
        if (end := _shown(text[typed:], said)) is not None
    ]
    return (-min(found)[2], min(found)[3]) if found else None


def _shown(text: str, said: str) -> int | None:
    """Return where `said` ends in a text that begins with it, but for what editors filter out."""
    lines = [re.escape(line.strip()) for line in said.splitlines() if line.strip()]
    if not lines:
        return None if text.partition("\n")[0].strip() else 0
    end = 0
    for line in lines:
        if not (match := re.compile(_FILTERED + line).match(text, end)):
            return None
        end = match.end()
    return end
