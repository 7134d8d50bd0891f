"""The shipped agents on scripted replies, and their maths on cases worked by hand."""

import math

import pytest
import torch
from support.agents import NATIVE, call, chat_policy, in_turn, play
from support.language import write_rows
from support.runs import backend_for

from etude.agents.shipped.rstar2 import faults
from etude.agents.trace import Thread, Trace
from etude.algorithms.advantages import by_turn
from etude.algorithms.grpo import GRPO
from etude.algorithms.grpo_roc import ResampleOnCorrect, resampled
from etude.algorithms.token_ppo import TokenPPO
from etude.sources.language.agents import rows_of


@pytest.fixture
def search():
    rows = [{"title": "Vel", "text": "Vel lies on the <answer>Oru</answer>."}, {"text": "Tam"}]
    return {"path": str(write_rows("documents.jsonl", rows)), "top_k": 1}


def test_search_r1_stops_at_its_tags_and_is_scored_on_its_own_words_alone(search):
    def script(text):
        return "<answer>Ab</answer> and" if "<information>" in text else "<search>Vel</search> junk"

    (attempt,), threads = play(script, name="search-r1", tools=["search"], search=search)
    assert threads == [
        "[user]hi<end>\n[assistant]«<search>Vel</search>»\n\n<information>Doc 1 (Vel): Vel lies "
        "on the <answer>Oru</answer>.</information>\n\n«<answer>Ab</answer>»"
    ]
    assert attempt.text == "<search>Vel</search><answer>Ab</answer>"


def test_rstar2_runs_code_and_notes_its_faults():
    script = in_turn(call("python", code="1/0"), call("python", code="6*7"), "<answer>42</answer>")
    (attempt,), (thread,) = play(script, template=NATIVE, name="rstar2", tools=["python"])
    assert "ZeroDivisionError" in thread and "[tool]42" in thread
    assert attempt.trace.notes == {"faults": 0.5}


@pytest.mark.parametrize(
    ("replies", "results", "expected"),
    [
        (["<answer>1</answer>"], [], 0.5),
        (["", "<answer>1</answer>"], ["1"], 0),
        (["<answer>1</answer>", "", "", "<answer>2</answer>"], ["Error", "1", "2"], 1 / 3 + 1 / 4),
        (["<answer>1</answer><answer>"], ["1"], 1),
        ([], [], 1.5),
    ],
)
def test_faults(replies, results, expected):
    assert faults(replies, results) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rewards", "kept"),
    [
        ([1, 0, 1, 0, 1, 0, 1, 0], [6, 4, 1, 3]),
        ([1, 1, 1, 1, 1, 1, 1, 0], [6, 5, 4, 7]),
        ([0, 0, 1, 1, 1, 1, 1, 1], [7, 6, 0, 1]),
        ([0, 0, 0, 0, 0, 0, 0, 1], [7, 0, 1, 2]),
        ([0] * 8, [0, 1, 2, 3]),
        ([1] * 8, [7, 6, 5, 4]),
    ],
)
def test_resampling_keeps_the_cleanest_right_episodes_and_the_first_wrong_ones(rewards, kept):
    assert resampled(rewards, [8, 7, 6, 5, 4, 3, 2, 1], 4) == kept


def test_wideseek_gives_each_sub_agent_a_context_of_its_own(search):
    tasks = [{"prompt": "Vel?"}, {"prompt": "stuck"}]

    def script(text):
        if "(create_sub_agents)" in text:
            return in_turn(call("create_sub_agents", sub_agents=tasks), "\\boxed{Oru}")(text)
        if "stuck" in text:
            return call("search", query="Tam")
        return in_turn(call("access", url="Vel"), "hm</think> Oru")(text)

    keys = {"tools": ["search", "access"], "search": search, "sub_turns": 2}
    (attempt,), (lead, first, second) = play(script, template=NATIVE, name="wideseek", **keys)
    assert "[tool]Agent 1: Oru\nAgent 2: Error: The agent is out of turns.<end>" in lead
    assert "lies on" in first and "lies on" not in lead + second and "]hi" not in first
    assert [thread.agent for thread in attempt.trace.threads] == [0, 1, 2]
    assert (attempt.trace.ending, attempt.reward.total) == ("done", pytest.approx(0.15))
    (unformed,), _ = play(in_turn("Oru"), name="wideseek")
    assert (unformed.text, unformed.reward.total) == ("", 0)


@pytest.mark.parametrize(
    ("second", "ending", "trained"),
    [
        ("Tam?", "\\boxed{Oru}", [2, 1, 1]),
        ("stuck", "\\boxed{Oru}", [2, 1, 0]),
        ("rambles", "\\boxed{Oru}", [2, 1, 0]),
        ("Tam?", "Oru", [1, 0, 0]),
        ("stuck", "Oru", [1, 0, 2]),
        ("rambles", "Oru", [1, 0, 1]),
        ("Tam?", "\\boxed{Oru}" * 30, [1, 0, 0]),
        ("Tam?", call("create_sub_agents", sub_agents=[]), [2, 0, 0]),
    ],
)
def test_wideseek_trains_the_turns_that_earned_the_outcome(second, ending, trained):
    tasks = [{"prompt": "Vel?"}, {"prompt": second}]

    def script(text):
        if "(create_sub_agents)" in text:
            return in_turn(call("create_sub_agents", sub_agents=tasks), ending)(text)
        search = call("calculator", expression="1")
        if "rambles" in text:
            return in_turn(search, "and " * 99)(text)
        return search if "stuck" in text else "Oru"

    keys = {"tools": ["calculator"], "max_turns": 2, "sampling": {"max_new_tokens": 200}}
    (attempt,), _ = play(script, template=NATIVE, name="wideseek", **keys)
    batch = rows_of([[attempt.trace]])
    weight, speaker = batch["weight"][0], batch["speaker"][0]
    begins = weight.diff(prepend=torch.zeros(1)) > 0
    assert [int(begins[speaker == agent].sum()) for agent in range(3)] == trained
    assert weight[speaker == 0][-1] and not (weight.bool() & ~batch["obs"]["mask"][0]).any()
    assert (attempt.reward.total > 0) == (ending == "\\boxed{Oru}")


def episode(*threads):
    """Each thread is an agent and its tokens, of which `s` were sampled and `.` given."""
    made = [
        Thread(agent, [*range(1, len(marks) + 1)], [None if m == "." else -5.0 for m in marks])
        for agent, marks in threads
    ]
    return Trace(made, "done", len(made), 0, [], {})


def prepared(algorithm, traces, rewards, **more):
    batch = rows_of([traces]) | {"reward": torch.tensor(rewards)} | more
    batch |= {"group": torch.zeros(len(traces), dtype=torch.long)}
    batch["failed"] = batch["group"] > 0
    backend = backend_for(algorithm, chat_policy())
    if isinstance(algorithm, TokenPPO):
        torch.nn.init.constant_(backend.models["critic"].head.bias, 0.5)
    return backend.prepare(batch, 0.0)


def test_a_teams_advantages_and_weights():
    """A token weighs 1 / (agents of its episode × tokens of its agent), before the group's 1/3."""
    team = episode((0, ".s..s"), (1, ".ssss"), (2, ".s"), (2, ".ss"))
    traces = [team, episode((0, ".ssss")), episode((0, ".s"), (1, ".ss"))]
    batch = prepared(GRPO(GRPO.Config(average="agent")), traces, [1.0, 0.0, 0.5])
    assert batch["advantage"].tolist() == pytest.approx([1, -1, 0], abs=1e-5)
    expected = [
        [1 / 6, 0, 0, 1 / 6, 0, *[1 / 12] * 4, 0, 1 / 9, 0, 1 / 9, 1 / 9],
        [*[1 / 4] * 4, *[0] * 10],
        [1 / 2, 0, 1 / 4, 1 / 4, *[0] * 10],
    ]
    torch.testing.assert_close(batch["weight"], torch.tensor(expected))


def test_advantages_by_turn_count_a_long_episode_more():
    batch = {"reward": torch.tensor([1.0, 0]), "turns": torch.tensor([3, 1])}
    found = by_turn(batch | {"group": torch.zeros(2)}, None)  # of 1, 1, 1, 0: 0.75 ± 0.5
    assert found.tolist() == pytest.approx([0.5, -1.5], abs=1e-5)


def test_advantages_are_taken_among_the_episodes_that_resampling_keeps():
    algorithm = ResampleOnCorrect(ResampleOnCorrect.Config(group_size=4, keep=2))
    meta = {"notes": [{"faults": 1}, {}, {"faults": 0.5}, {}]}
    batch = prepared(algorithm, [episode((0, ".s"))] * 4, [1.0, 0, 1, 0], meta=meta)
    assert batch["advantage"].tolist() == pytest.approx([0, -(x := math.sqrt(0.5)), x, 0], abs=1e-5)
    assert batch["weight"].flatten().tolist() == [0, 1, 1, 0]


def test_ppo_discounts_only_over_sampled_tokens():
    config = TokenPPO.Config(gamma=0.5, kl_coef=0, normalize_advantage=False)
    batch = prepared(TokenPPO(config), [episode((0, ".s...s.s"))], [4.0])
    assert batch["advantage"].tolist() == [[0.5, 0, 0, 0, 1.5, 0, 3.5]]
