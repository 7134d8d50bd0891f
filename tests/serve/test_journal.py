import contextlib
import sqlite3
from pathlib import Path

import pytest

from etude import InputError
from etude.data.feedback import Journal, Sample, Verdict
from etude.sources.language.feedback import FeedbackSource

PIECES = [" f", "(x", ")", "\n", "g()", ""]


@pytest.fixture
def journal():
    with contextlib.closing(Journal(Path(), "words", remember=3)) as opened:
        yield opened


def serve(journal, name="a", prompt="<p>y =<s>", pieces=PIECES, version=0):
    ends = [len("".join(pieces[: n + 1])) for n in range(len(pieces))]
    tokens = list(range(1, len(pieces) + 1))
    sample = Sample([9, 8], tokens, [-t / 4 for t in tokens], ends, version, True)
    journal.add_served(name, prompt, "y =", "".join(pieces), sample)


def collect(journal, size=9, version=0):
    (source := FeedbackSource(size, 6)).read_from(journal)
    return source.collect(version), source


@pytest.mark.parametrize(
    ("said", "tokens"),
    [
        ({"id": "a"}, 6),
        ({"id": "a", "completion": "f(x"}, 3),
        ({"prompt": "<p>y =<s>", "completion": " f(x)\ng()"}, 6),
        ({"prompt": "<p>y =<s>", "completion": "f(x)"}, 4),  # with the end of the line
        ({"prompt": "<p>y =<s>", "completion": "f("}, 2),
        ({"prompt": "<p>y = f(<s>", "prefix": "y = f(", "completion": "x)"}, 4),  # typed along
    ],
)
def test_the_tokens_that_were_shown_are_trained_as_they_were_sampled(journal, said, tokens):
    serve(journal)
    assert journal.add_verdict(Verdict(True, **said)) == "submitted"
    batch, _ = collect(journal)
    assert batch["action"].tolist() == [list(range(1, tokens + 1))]
    assert batch["logprob"].tolist() == (-batch["action"] / 4).tolist() and batch["weight"].all()
    assert batch["obs"]["prompts"]["tokens"].tolist() == [[9, 8]]


@pytest.mark.parametrize(
    "said",
    [
        {"id": "other"},
        {"prompt": "<p>y =<s>", "completion": "h()"},
        {"prompt": "<p>y =<s>", "completion": ""},
        {"prompt": "<p>z =<s>", "prefix": "z =", "completion": " f(x)"},
    ],
)
def test_unknown_feedback_is_kept_and_not_learned(journal, said):
    serve(journal)
    assert journal.add_verdict(Verdict(True, **said)) == "unknown"
    assert journal.counts() == {"feedback": 1, "accepted": 1, "unknown": 1}
    assert collect(journal)[0] == {}


def test_a_completion_is_judged_once_but_may_be_accepted_late(journal):
    serve(journal)
    shown = {"prompt": "<p>y =<s>", "completion": "f(x)"}
    told = [(False, "1"), (False, "1"), (False, "2"), (False, None), (True, "1"), (False, "1")]
    outcomes = [journal.add_verdict(Verdict(*each, **shown)) for each in told]
    assert outcomes == ["submitted", *["duplicate"] * 3, "submitted", "duplicate"]
    assert collect(journal)[0]["reward"].tolist() == [1]


def test_a_verdict_is_not_given_to_a_completion_that_merely_holds_its_text(journal):
    shown = {"prompt": "<p>y =<s>", "completion": "None"}
    serve(journal, "a", pieces=["None"]), journal.add_verdict(Verdict(False, "1", **shown))
    serve(journal, "b", pieces=["f() or ", "None"]), serve(journal, "c", pieces=["None", " or 1"])
    assert journal.add_verdict(Verdict(True, "2", **shown)) == "submitted"
    batch, _ = collect(journal)
    assert (batch["reward"].tolist(), batch["action"].tolist()) == ([1], [[1]])


def test_lines_that_an_editor_filters_out_and_a_verdict_that_came_too_early(journal):
    verdict = Verdict(True, "1", "<p>y =<s>", None, "x = 1\ny = 2")
    assert [journal.add_verdict(verdict) for _ in range(2)] == ["unknown", "duplicate"]
    serve(journal, pieces=["```py\n", "x = 1", "\n  #\n", "y = 2", "\n", "z"])
    assert [journal.add_verdict(verdict) for _ in range(2)] == ["submitted", "duplicate"]
    assert collect(journal)[0]["obs"]["length"].tolist() == [5]


def test_equal_completions_each_get_their_feedback(journal):
    serve(journal, "a", version=1), serve(journal, "b", version=4)
    for name in "12":
        journal.add_verdict(Verdict(name == "1", name, "<p>y =<s>", None, "f(x)"))
    batch, source = collect(journal, version=4)
    assert (batch["reward"].tolist(), batch["version"].tolist()) == ([1, 0], [4, 1])
    assert source.metrics() == {
        "reward": 0.5,
        "completion_length": 4,
        "staleness": 1.5,
        "waiting": 0,
    }


def test_only_completions_without_feedback_are_forgotten(journal):
    serve(journal, "kept"), journal.add_verdict(Verdict(False, "kept"))
    for name in "abcd":
        serve(journal, name)
    assert [journal.add_verdict(Verdict(True, name)) for name in "ab"] == ["unknown", "submitted"]
    assert journal.waiting(0) == 2


def test_a_source_resumes_in_its_own_journal_and_begins_another(journal):
    for name in "abc":
        serve(journal, name), journal.add_verdict(Verdict(name == "c", name))
    state = collect(journal, size=2)[1].state_dict()
    (source := FeedbackSource(2, 6)).load_state_dict(state)
    source.read_from(journal)
    assert not source.is_ready() and source.collect(1)["reward"].tolist() == [1]
    Path("branch").mkdir()
    with contextlib.closing(Journal(Path("branch"), "words", 3)) as other:
        source.read_from(other)
        assert (source.after, source.steps) == (0, 3)


def test_a_journal_that_does_not_fit_is_refused_and_left_alone(journal):
    with pytest.raises(InputError, match="tokens of another model"):
        Journal(Path(), "other words", 3)
    with contextlib.closing(sqlite3.connect(journal.path)) as db:
        db.execute("PRAGMA user_version=2")
    with pytest.raises(InputError, match="has format 2"):
        Journal(Path(), "words", 3)
    journal.close()
    journal.path.write_text("damaged " * 99)
    with pytest.raises(InputError, match="Restore it from a copy"):
        Journal(Path(), "words", 3)
    assert journal.path.read_text() == "damaged " * 99
