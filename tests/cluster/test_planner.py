"""benchmarks/cluster.py holds the planner's picks to real runs."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.cluster import placed
from support.runs import QUICK, cli, metrics, train, words

from etude.cluster import planner
from etude.cluster.placement import Node, place
from etude.cluster.planner import Layout
from etude.cluster.profiler import Cost, Profile
from etude.core.recipe import read_recipe
from etude.run.job import Job

FREE = Cost(0, 0)


def job(**train):
    settings = {"algorithm.epochs": 1, "algorithm.minibatch_size": None, "train": train}
    return Job(read_recipe("ppo", QUICK | settings))


def profile(act=FREE, helper=FREE, update=FREE, units=8):
    return Profile(units, 10, 10 * units, act, helper, FREE, update, weight_bytes=0)


@pytest.mark.parametrize(
    ("layout", "staleness", "seconds"),
    [
        (Layout(range(1), range(1), range(0), 1), 0, 80 + 160 + 240),
        (Layout(range(2), range(2), range(0), 1), 0, 40 + 80 + 120),
        # The simulator is never idle but for the first half-batch of actions.
        (Layout(range(2), range(1, 2), range(1), 2), 0, 4 + 160 + 120),
        (Layout(range(1), range(1, 2), range(0), 1), 1, max(80 + 160, 240)),
        (Layout(range(1), range(1), range(0), 1), 1, 80 + 160 + 240),
    ],
)
def test_predictions_worked_by_hand(layout, staleness, seconds):
    """80 rows, each of which takes 1 s to choose, 2 s to simulate and 3 s to learn from."""
    costs = profile(Cost(0, 1), Cost(0, 2), Cost(0, 3))
    speed = planner.steps_per_second(job(max_staleness=staleness), costs, layout)
    assert speed == pytest.approx(80 / seconds, rel=1e-3)


def test_processes_that_gain_nothing_are_left_out():
    best = planner.ranked(job(), profile(Cost(1, 0), update=Cost(1, 0)), 8)[0][0]
    assert best == Layout(range(1), range(1), range(0), 1)
    best = planner.ranked(job(), profile(helper=Cost(0, 1), update=Cost(1, 0)), 8)[0][0]
    assert len(best.helpers or best.rollout) == 8 and len(best.actor) == 1


@given(st.integers(1, 10), st.integers(1, 9), st.integers(0, 1))
def test_every_candidate_can_be_placed(slots, units, staleness):
    planned = job(max_staleness=staleness)
    for layout in planner.layouts(planned, profile(units=units), slots):
        planned.settle(layout.settings("env"))
        places = place(planned.recipe.cluster, [Node(0, slots)])
        assert len(places["actor"]) <= units >= len(places["rollout"]) * layout.stages


def test_a_line_through_two_timings():
    assert Cost.through((8, 5.0), (4, 3.0), 1) == Cost(1.0, 0.5)
    assert Cost.through((8, 2.0), (4, 3.0), 1) == Cost(2.0, 0.0)
    assert Cost.through((8, 8.0), (4, 1.0), 1) == Cost(0.0, 1.0)


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_plan_prints_a_block_that_a_recipe_takes(kind, grpo, capsys):
    settings = QUICK if kind == "ppo" else grpo
    assert cli("plan", kind, *words(settings), "--nodes", 2, "--devices", 3) == 0
    Path("planned.yaml").write_text(f"extends: {kind}\n{capsys.readouterr().out}")
    config = Job(read_recipe("planned.yaml", settings)).recipe.cluster
    assert config.nodes == 2 and place(config, [Node(0, 3), Node(1, 3)])["actor"]
    assert not Path("run").exists()


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
def test_auto_trains_with_the_pick_and_records_it():
    train(placed(1) | {"cluster.component_placement": "auto"})
    chosen = yaml.safe_load(Path("run/config.yaml").read_text())["cluster"]["component_placement"]
    assert chosen == {"actor": "0", "rollout": "0"} and len(metrics()) == 6
