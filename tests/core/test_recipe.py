from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core.config import seconds
from etude.core.errors import InputError
from etude.core.recipe import Draft, escape, parse_arguments, read_recipe
from etude.run.job import Job


def recipe(name, *words):
    return Job(read_recipe(name, parse_arguments(words))).recipe


@pytest.mark.parametrize("steps", ["1e6", "1_000_000", "1000000", "1.0e+6"])
def test_numbers_are_numbers_on_the_command_line_in_yaml_and_in_python(steps):
    Path("a.yaml").write_text(f"extends: ppo\nalgorithm:\n  lr: 3e-5\ntrain:\n  steps: {steps}\n")
    typed = recipe("ppo", "algorithm.lr=3e-5", f"train.steps={steps}")
    python = Job(
        read_recipe("ppo", {"algorithm.lr": np.float64(3e-5), "train.steps": steps})
    ).recipe
    for found in (typed, recipe("a.yaml"), python):
        assert (found.algorithm.lr, found.train.steps) == (3e-5, 1_000_000)
        assert type(found.train.steps) is int


@pytest.mark.parametrize("text", ["Answer: briefly", "{prompt}", "no", "007", "a # b", "[x", "a=b"])
def test_text_on_the_command_line_stays_text(text):
    assert recipe("grpo", f"data.system_prompt={text}").data.system_prompt == text


def test_the_budget_given_last_holds():
    first = recipe("ppo", "train.iterations=3").train
    second = recipe("ppo", "train.steps=1", "train.iterations=3", "train.steps=5").train
    assert (first.steps, first.iterations, second.steps, second.iterations) == (None, 3, 5, None)


def test_a_file_extends_its_neighbour_and_references_see_overrides():
    Path("sub").mkdir()
    Path("sub/base.yaml").write_text("extends: ppo\nenv: {id: x, kwargs: {a: 1}}\nout: r/${seed}\n")
    Path("sub/top.yaml").write_text("extends: base.yaml\nenv.kwargs.b: [1, 2]\neval:\ntrain: {}\n")
    found = recipe("sub/top.yaml", "seed=7", "policy.hidden=8,4")
    assert (found.out, found.env.kwargs) == ("r/7", {"a": 1, "b": [1, 2]})
    assert (found.policy.hidden, found.train.steps) == ([8, 4], 1_000_000)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_from_windows_reads_like_a_clean_one(encoding):
    Path("a.yaml").write_bytes(
        "extends: grpo\r\ndata:\r\n  system_prompt: Grüß\r\n".encode(encoding)
    )
    assert recipe("a.yaml").data.system_prompt == "Grüß"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nenv:\n\tid: x\n", "line 3: broken YAML"),
        ("seed: 1\nseed: 2\n", "duplicate key"),
        ("- a\n", "not a recipe"),
        ("", "not a recipe"),
        ("extends: a.yaml\n", "extending itself"),
        ("extends: pppo\n", "Did you mean 'ppo'"),
        ("out: ${nowhere}\n", "nowhere"),
        ("algorithm: ppo\n", "is a section"),
        ("seed: !!python/object/apply:os.getpid []\n", "broken YAML"),
        ("train: {stpes: 1}\n", "a.yaml: Unknown key 'train.stpes'. Did you mean 'train.steps'"),
    ],
)
def test_a_wrong_file_is_explained(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        recipe("a.yaml")


@given(st.text("\\${}a:? ", max_size=8))
def test_escaped_text_survives_another_reading(text):
    draft = Draft("")
    draft.update({"data.template": escape(text)})
    assert draft.resolve() == {"data": {"template": text}}


def test_durations():
    assert [seconds(text) for text in ("3h50m", "90s", "1.5h", "1d 2s")] == [13800, 90, 5400, 86402]


def test_dotted_and_nested_keys_mix():
    settings = {"policy.hidden": [3], "policy": {"activation": "relu"}, "env.kwargs.a": np.inf}
    job = Job(read_recipe("ppo", settings | {"env": {"kwargs": {"b": 2}}}))
    assert (job.recipe.policy.hidden, job.recipe.policy.activation) == ([3], "relu")
    assert job.settings()["env"]["kwargs"] == {"a": np.inf, "b": 2}
