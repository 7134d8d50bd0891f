"""Runs the examples in the docs, and holds the docs to the code."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import metrics

import etude
from etude.cluster.placement import Node, place
from etude.core.recipe import read_recipe
from etude.run.job import Job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(
    r"^```(python|console|yaml|json|csv)(?: title=\"(.+?)\")?\n(.*?)^```", re.MULTILINE | re.DOTALL
)


def run_page(name, model=MODEL):
    """Save the blocks that have a title, and run the others in order. Return what they printed."""
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = ""
    for language, title, text in BLOCK.findall((ROOT / name).read_text()):
        text = text.replace(MODEL, model)
        if title:
            Path(title).write_text(text)
            continue
        assert language in ("python", "console")
        command = (
            [sys.executable, "-c", text]
            if language == "python"
            else ["bash", "-ec", re.sub(r"(?m)^\$ ", "", text)]
        )
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
        output += done.stdout + done.stderr
    return output


@pytest.mark.extras
def test_the_readme():
    assert "Trained" in run_page("README.md")


@pytest.mark.extras
def test_own_environment():
    assert "No problem found" in run_page("docs/own-environment.md")
    assert etude.evaluate("runs/slider", env=_slider)["success"] > 0.9


def _slider(speed):
    scope = {}
    exec(Path("slider.py").read_text(), scope)
    return scope["Slider"](speed)


def test_own_reward(tiny_model):
    run_page("docs/own-reward.md", tiny_model)
    assert {"reward/right", "reward/brief"} <= metrics("runs/capitals")[0].keys()


@pytest.mark.extras
def test_language_models(tiny_model):
    assert "pass@4" in run_page("docs/language.md", tiny_model)
    assert Path("sums-adapter/adapter_model.safetensors").exists()


@pytest.mark.extras
def test_agents(tiny_model):
    assert "traces.html" in run_page("docs/agents.md", tiny_model)
    assert [metrics(f"runs/{name}")[0]["turns"] for name in ("careful", "openai")] == [2, 1]


@pytest.mark.extras
def test_serving(tiny_model):
    assert run_page("docs/serve.md", tiny_model).count("submitted") == 2
    assert metrics("runs/coder")[0]["reward"] == 0.5


@pytest.mark.extras
def test_deployment():
    actions = re.findall(r"(?m)^(?:served \w+|exported) \[(.+)\]", run_page("docs/deploy.md"))
    assert len(actions) == 2 and float(actions[0]) == pytest.approx(float(actions[1]), abs=1e-4)


@pytest.mark.extras
def test_robot_policies():
    output = run_page("docs/embodied.md")
    assert "The second less the first" in output and "put the red block on the cyan" in output
    assert metrics("runs/staged")[0]["labels"] > 0


@pytest.mark.extras
def test_simulators():
    assert "some official states, up to 5 steps" in run_page("docs/simulators.md")


@pytest.mark.extras
@pytest.mark.long
def test_real_robots():
    assert run_page("docs/robots.md").count("Would send") == 10


@pytest.mark.extras
@pytest.mark.long
def test_world_models():
    assert "still error" in run_page("docs/world-models.md")


@pytest.mark.extras
@pytest.mark.long
def test_comparing_runs():
    assert run_page("docs/comparing.md").count("over 2 seeds") == 2
    assert "algorithm.lr=0.001" in Path("curves.csv").read_text()


def test_every_row_that_learns_can_be_run_again():
    rows = runpy.run_path(str(ROOT / "benchmarks/rerun.py"))["rows"]()
    assert len(rows) == (ROOT / "docs/support.md").read_text().count("| learns |") - 1
    assert all(commands for commands in rows.values())


@pytest.mark.extras
def test_the_manual_builds_without_a_warning():
    command = [
        sys.executable,
        "-m",
        "mkdocs",
        "build",
        "-f",
        ROOT / "mkdocs.yml",
        "-d",
        Path("site").resolve(),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "```" not in "".join(page.read_text() for page in Path("site").glob("own-*/index.html"))


def test_the_page_of_keys_is_current_and_troubleshooting_names_real_ones():
    page = (ROOT / "docs/keys.md").read_text()
    assert page == runpy.run_path(str(ROOT / "docs/keys.py"))["page"](), "Run docs/keys.py"
    named = re.findall(r"`(\w+\.\w+)[=`]", (ROOT / "docs/troubleshooting.md").read_text())
    assert {key for key in named if f"`{key}`" not in page} == {"samples.md", "episode.gif"}


@pytest.mark.extras
def test_off_policy():
    run_page("docs/off-policy.md")
    assert metrics("runs/sac")[-1]["buffer"] == 101
    run_page("docs/offline-data.md")
    sizes = {"train.iterations": 1, "algorithm.rollout_steps": 2}
    assert etude.train("iql", sizes | {"data.path": "walk.hdf5"}).summary["steps"] == 2


@pytest.mark.extras
def test_mixed_data():
    assert "frames are positive" in run_page("docs/advantages.md")


def test_data_sets():
    run_page("docs/data-sets.md")
    assert list(etude.load("runs/gentle").embodiment.cameras) == ["overhead"]


@pytest.mark.extras
@pytest.mark.long
def test_own_algorithm_is_short_has_a_setting_and_learns_compiled():
    output = run_page("docs/own-algorithm.md")
    assert len(Path("awr.py").read_text().splitlines()) <= 40
    assert ", compiled." in output and "uncompiled" not in output
    assert "temperature: 0.5" in Path("runs/awr/config.yaml").read_text()
    assert etude.evaluate("runs/awr")["reward"] > 300


@pytest.mark.ray
def test_the_cluster_page():
    output = run_page("docs/cluster.md")
    assert "actor: 2 processes" in output and "component_placement:" in output
    assert max(line["max_staleness"] for line in metrics("runs/stale")) <= 2
    config = Job(read_recipe("three-nodes.yaml")).recipe.cluster
    places = place(config, [Node(rank, 8, "cuda", 4) for rank in range(3)])
    assert {name: len(held) for name, held in places.items()} == dict.fromkeys(places, 8)


@pytest.mark.extras
def test_the_api_page_runs_and_lists_every_public_name():
    run_page("docs/api.md")
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in etude.__all__ if f"etude.{name}" not in text] == []
    assert all(getattr(etude, name) for name in etude.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)]
    paths += [
        ROOT / path for path in re.findall(r"`((?:tests|benchmarks|examples|src)/[\w/.]+)", text)
    ]
    assert [path for path in paths if not path.exists()] == []
