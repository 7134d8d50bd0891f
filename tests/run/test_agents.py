import json
import re
import runpy
from pathlib import Path

import pytest
from support.agents import call, chat_policy, in_turn, play, twice
from support.runs import assert_same_run, metrics, stop_after

import etude
from etude.agents.tools.base import tool_of
from etude.agents.tools.calculator import calculator
from etude.data.prompts import DataConfig, Problem
from etude.sources.language.posing import Poser


@pytest.fixture
def agent(grpo):
    return grpo | {"agent.name": "support.agents:twice", "agent.patience": 30, "eval.episodes": 3}


def shown(run):
    page = Path(run, "traces.html").read_text()
    return json.loads(re.search(r'\{"format".*\}', page)[0])["batches"]


def test_an_agent_learns_and_its_episodes_are_shown(agent):
    etude.train("grpo", agent | {"train.iterations": 10, "algorithm.lr": 1e-2})
    lines = metrics("run")
    assert lines[-1]["reward"] > lines[0]["reward"] + 5
    assert (lines[0]["turns"], lines[0]["sequences"]) == (3, 2) and "traces" not in lines[0]
    batches = shown("run")
    assert [b["label"] for b in batches] == [*(f"Iteration {n}" for n in (10, 4, 1)), "Held out"]
    first = batches[2]["episodes"]
    assert sum(episode["advantage"] for episode in first[:4]) == pytest.approx(0, abs=1e-4)
    spans = [[span["sampled"] for span in s["spans"]] for s in first[0]["sequences"]]
    assert spans == [[False, True] * 2, [False, True]] and first[0]["trained"]
    assert first[0]["sequences"][1]["spans"][0]["text"] == "u:and?\na:"


def test_a_stopped_run_resumes_to_the_same_weights(agent):
    etude.train("grpo", agent | {"out": "whole"})
    etude.train("grpo", agent, callbacks=stop_after(2))
    etude.train("grpo", agent)
    assert_same_run("run", "whole")
    assert shown("run") == shown("whole")
    with pytest.raises(etude.InputError, match=r"agent.max_turns was 8"):
        etude.train("grpo", agent | {"agent.max_turns": 2})


@pytest.mark.parametrize("name", ["ppo", "dapo", "dr-grpo", "gspo", "rloo", "reinforce++", "opd"])
def test_every_algorithm_trains_an_agent(agent, name, tiny_model):
    keys = {"algorithm.name": name, "train.iterations": 1, "eval.episodes": 0}
    if name == "opd":
        keys["algorithm.teacher"] = tiny_model
    etude.train("grpo", agent | keys | {"algorithm.minibatch_size": 4})
    assert metrics("run")[0]["grad_norm"] > 0 or name == "opd"
    assert any(episode["trained"] for episode in shown("run")[0]["episodes"])


def test_no_episode_is_staler_than_allowed(agent):
    etude.train("grpo", agent | {"train.max_staleness": 2, "train.iterations": 6})
    assert 0 < max(line["max_staleness"] for line in metrics("run")) <= 2
    assert metrics("run")[-1]["steps"] == 72


def test_a_stored_agent_and_its_tools_run_only_when_trusted(agent):
    keys = {"reward.name": "exact", "train.iterations": 1, "agent.tools": "math:sqrt"}
    expected = etude.train("grpo", agent | keys).summary["eval"]
    with pytest.raises(etude.InputError, match=r"agent.name=support.agents:twice.*--trust"):
        etude.evaluate("run")
    with pytest.raises(etude.InputError, match=r"agent.tools=math:sqrt.*--trust"):
        etude.evaluate("run", agent=twice)
    assert etude.evaluate("run", trust=True) == expected
    assert etude.evaluate("run", {"agent.tools": []}, agent=twice)["episodes"] == 3
    assert isinstance(etude.load("run").predict("1+1?"), str)


def test_a_comparison_gives_both_models_the_same_agent(agent, tiny_model):
    etude.train("grpo", agent | {"algorithm.lr": 0, "train.iterations": 1})
    for other, turns in [("run", 1), (tiny_model, 1), (tiny_model, 2)]:
        keys = {"agent.max_turns": turns}
        found = etude.compare("run", other, keys | {"eval.temperature": 1}, trust=True)
        assert [found[which]["reward"] > 0 for which in ("first", "second")] == [turns == 2] * 2


def test_check_names_an_agent_that_never_asks(agent):
    found = etude.check("grpo", agent, agent=lambda episode: "7")
    assert (found[-1].name, found[-1].status) == ("tokens", "problem")


def test_check_finds_the_ratio_right_and_a_reward_sees_the_conversation(agent):
    roles = set()

    def reward(completion, row, messages):
        roles.add(" ".join(message["role"] for message in messages))
        return len(completion)

    found = {finding.name: finding.status for finding in etude.check("grpo", agent, reward=reward)}
    assert found["ratio"] == "ok" and "problem" not in found.values()
    assert roles == {"user assistant user assistant"}


def test_an_agent_that_keeps_failing_stops_the_run_with_its_traceback(grpo):
    async def broken(episode):
        return episode.row["missing"]

    with pytest.raises(etude.EtudeError, match=r"(?s)agent raised KeyError.*in broken"):
        etude.train("grpo", grpo, agent=broken)


@pytest.mark.extras
@pytest.mark.parametrize("recipe", ["calc-x-small", "search-r1-small", "rstar2-small"])
def test_a_small_recipe_runs_on_the_examples_data(recipe, monkeypatch):
    chat_policy().save(Path("model"))
    monkeypatch.setattr("sys.argv", ["", "model"])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/agent_data.py"))
    keys = {"stages.warm-up.policy.model": "model", "train.iterations": 1, "out": "run"}
    etude.train(recipe, keys | {"stages.rl.eval.episodes": 2, "stages.rl.algorithm.prompts": 1})
    assert metrics("run/stages/rl")[0]["turns"] == 1


def test_fine_tuning_on_rows_with_tools_teaches_what_an_agent_is_asked_for():
    (attempt,), _ = play(in_turn(call("calculator", expression="6*7"), "42"), tools=["calculator"])
    made = {"function": {"name": "calculator", "arguments": {"expression": "6*7"}}}
    prompt = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "content": "42"},
    ]
    row, policy = {"tools": [tool_of(calculator).schema]}, chat_policy()
    problem = Problem("", prompt, row, reply={"role": "assistant", "content": "42"})
    posed, (thread,) = Poser(policy, DataConfig()).conversation(problem), attempt.trace.threads
    taught = [token for token, own in zip(posed.tokens, posed.taught, strict=True) if own]
    decode = policy.tokenizer.decode
    assert decode(posed.tokens) == decode(thread.tokens)
    assert decode(taught) == decode(attempt.trace.sampled)


def test_an_eval_stage_takes_a_language_model(grpo):
    train = {"name": "rl", "extends": "agent", **grpo, "train.iterations": 1}
    del train["out"]
    test = {"name": "test", "job": "eval", "policy.model": "${stages.rl}", "agent.max_turns": 1}
    Path("staged.yaml").write_text(json.dumps({"stages": [train, test]}))
    stages = etude.train("staged.yaml", {"out": "run"}).summary["stages"]
    assert stages["test"]["eval"] == stages["rl"]["eval"]
    assert (
        etude.train("run/config.yaml", {"out": "again"}).summary["stages"]["test"] == stages["test"]
    )
