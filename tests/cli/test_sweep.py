import csv
import json
import signal
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.runs import cli, metrics, spawn

from etude.cli.sweep.grid import alternatives, grid
from etude.core.scores import describe_seeds

TINY = ["ppo", "env.id=CartPole-v1", "env.num_envs=2", "algorithm.rollout_steps=8"]
TINY += ["algorithm.minibatch_size=16", "algorithm.epochs=1", "eval.episodes=2", "eval.video=false"]
TINY += ["train.iterations=2"]


def table(*words):
    assert cli("plot", *words, "--to", "t.csv") == 0
    return list(csv.reader(Path("t.csv").read_text().splitlines()))[1:]


def written(name, rewards, steps=(10, 20, 30), **keys):
    (folder := Path(name)).mkdir(parents=True)
    lines = (
        {"iteration": i, "steps": s, "reward": r}
        for i, (s, r) in enumerate(zip(steps, rewards, strict=False))
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "config.yaml").write_text(json.dumps(keys | {"out": name}))


def test_commas_split_outside_brackets():
    assert alternatives(r"[64,64],[8],{a: 1, b: 2},x\,y") == [
        "[64,64]",
        "[8]",
        "{a: 1, b: 2}",
        "x,y",
    ]


@given(
    st.lists(st.text("aA/.,%= $", min_size=1).map(str.strip).filter(bool), min_size=2, unique=True)
)
def test_every_value_gets_a_folder_of_its_own_inside_the_sweep(values):
    points = grid("ppo", ["out=s", "k=" + ",".join(v.replace(",", "\\,") for v in values)])
    assert [point.varied["k"] for point in points] == values
    assert {point.folder.parent for point in points} == {Path("s")}
    assert len({point.folder.name.lower() for point in points}) == len(values)


def test_a_sweep_runs_its_grid_as_single_runs_would_and_grows(capsys):
    assert cli("train", *TINY, "seed=1,2", "algorithm.lr=1e-4,3e-4", "--sweep") == 0
    assert capsys.readouterr().out.count("over 2 seeds") == 2
    (root,) = Path("runs").iterdir()
    first = metrics(run := root / "algorithm.lr=3e-4,seed=2")
    assert cli("train", *TINY, "seed=2", "algorithm.lr=3e-4", "out=alone") == 0
    assert [m["loss"] for m in metrics("alone")] == [m["loss"] for m in first]
    assert (
        cli("train", *TINY, "algorithm.lr=3e-4,0", "seed=2,3", "train.iterations=3", "--sweep") == 0
    )
    assert metrics(run)[:2] == first and len(metrics(run)) == 3
    assert len(list(root.glob("*/"))) == 7
    assert {row[0] for row in table(root)} == {
        f"algorithm.lr={lr}, train.iterations={n}"
        for lr, n in [(1e-4, 2), (3e-4, 2), (3e-4, 3), (0.0, 3)]
    }


def test_a_bad_point_is_refused_before_any_runs_and_a_failure_stops_no_other(capsys):
    for words, said in (
        (["algorithm.lr=1e-4,fast"], "With algorithm.lr=fast"),
        (["seed=1"], "several values"),
        (["seed=1,1"], "twice"),
        (
            [
                "seed=1,2",
                "cluster.num_nodes=1",
                "cluster.component_placement.actor,rollout=0",
                "--jobs",
                "2",
            ],
            "take turns",
        ),
    ):
        assert cli("train", *TINY, *words, "--sweep") == 2
        assert said in capsys.readouterr().err
    assert not Path("runs").exists()
    assert cli("train", *TINY, "env.id=Nowhere-v0,CartPole-v1", "out=s", "--sweep") == 1
    assert "1 of 2 runs failed: env.id=Nowhere-v0" in capsys.readouterr().err
    assert len(list(Path("s").glob("*/summary.json"))) == 1


def test_a_sweep_of_stages_reports_each_and_outlives_an_error_in_the_users_code(capsys):
    Path("broken.py").write_text("def make():\n    raise RuntimeError('no table')")
    Path("two.yaml").write_text("stages: [{name: first, extends: ppo}]")
    assert (
        cli("train", "two.yaml", *TINY[1:], "env.id=broken:make,CartPole-v1", "out=s", "--sweep")
        == 1
    )
    said = capsys.readouterr()
    assert "no table" in said.err and "env.id=CartPole-v1, first: reward" in said.out
    assert Path("s/curves.png").exists()


def interrupted_and_resumed(*flags):
    words = ["train", *TINY, "seed=1,2", "out=s", "train.compile=false", "--sweep", *flags]
    with spawn(*words, "train.iterations=100_000", "algorithm.lr_schedule=constant") as process:
        while sum(file.stat().st_size > 0 for file in Path("s").glob("*/metrics.jsonl")) < 2:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    done = [len(metrics(f"s/seed={seed}")) for seed in (1, 2)]
    assert [int(next(Path(f"s/seed={s}/checkpoints").iterdir()).name) for s in (1, 2)] == done
    more = [f"train.iterations={max(done) + 1}", "train.allow_changes=true"]
    assert cli(*words, *more, "algorithm.lr_schedule=constant") == 0
    assert "Resuming" in Path("s/seed=2.log").read_text()
    assert len(metrics("s/seed=1")) == len(metrics("s/seed=2")) == max(done) + 1


@pytest.mark.extras
@pytest.mark.long
def test_runs_side_by_side_all_save_on_a_signal():
    interrupted_and_resumed("--jobs", "2")


@pytest.mark.ray
@pytest.mark.long
def test_runs_on_ray_all_save_on_a_signal():
    interrupted_and_resumed("--ray")


def test_a_sweep_stays_out_of_its_recipes_own_run(capsys):
    Path("mine.yaml").write_text("extends: ppo\nout: mine")
    Path("mine").mkdir()
    Path("mine/run.json").write_text("{}")
    assert grid("mine.yaml", ["seed=1,2"])[0].folder.parent.name.startswith("mine-sweep-")
    assert cli("train", "mine.yaml", "seed=1,2", "out=mine", "--sweep") == 2
    assert "mine is a run" in capsys.readouterr().err


@pytest.mark.plots
def test_many_lines_differ_and_their_legend_leaves_room_for_them(monkeypatch):
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    for index in range(24):
        written(f"s/{index}", [1, index, 3], algorithm={"lr": index})
    assert cli("plot", "s", "--to", "c.png") == 0
    (axes,) = figures[0].axes
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 24
    assert axes.get_position().height * figures[0].get_figheight() > 2


def test_a_share_across_seeds_stays_between_none_and_all():
    runs = [{"success": share, "success_ci": None} for share in (0.2, 0.4)]
    assert describe_seeds(runs) == "success 30.0% [0.0%, 100.0%] over 2 seeds"


@pytest.mark.parametrize("more", [[], ["seed=1,2", "--sweep"]])
def test_a_fresh_run_that_stops_says_how_to_go_on(more, capsys):
    assert cli("train", *TINY, *more, "--fresh") == 0
    assert "--fresh" not in capsys.readouterr().err
    assert cli("train", *TINY, *more, "train.iterations=99999", "train.max_time=1s", "--fresh")
    assert capsys.readouterr().err.endswith("Leave out --fresh to go on from here.\n")


def test_seeds_are_averaged_with_students_interval_where_all_have_run():
    written("s/a", [1, 2, 3], seed=1, algorithm={"lr": 1})
    written("s/b", [2, 6], steps=(10, 25), seed=2, algorithm={"lr": 1}, train={"keep": 1})
    written("s/c", [5, 5, 5], seed=1, algorithm={"lr": 2})
    written("s/a.old-1", [9, 9], seed=3, algorithm={"lr": 1})
    written("s/0", [9, 9], seed=1, algorithm={"lr": 1})
    rows = table("s")
    assert [(row[0], row[2], row[6]) for row in rows[:4]] == [
        *[("algorithm.lr=1", steps, "2") for steps in ("10", "20", "25")],
        ("algorithm.lr=2", "10", "1"),
    ]
    assert list(map(float, rows[0][3:6])) == pytest.approx(
        [1.5, 1.5 - 6.353, 1.5 + 6.353], abs=0.01
    )
    assert float(rows[1][3]) == pytest.approx((2 + 2 + 4 * 10 / 15) / 2)
    assert {row[0] for row in table("s", "--group", "seed")} == {"seed=1", "seed=2"}
    assert [row[2:4] for row in table("s/a", "--smooth", "2", "--x", "iteration")] == [
        ["0", "1"], ["1", "1.5"], ["2", "2.5"]
    ]  # fmt: skip


@pytest.mark.plots
def test_every_format_is_written_and_a_name_stays_text(capsys):
    written("=1+1", [1, -2, 3], seed=1)
    written("other", [1, 2], seed=2, algorithm={"lr": 1})
    assert table("=1+1")[1] == ["'=1+1", "reward", "20", "-2", "", "", "1"]
    for suffix, start in (("pdf", b"%PDF"), ("svg", b"<?xml")):
        assert cli("plot", "=1+1", "other", "--to", f"c.{suffix}") == 0
        assert Path(f"c.{suffix}").read_bytes().startswith(start)
    for words, said in (
        (["--to", "c.doc"], ".csv"),
        (["--group", "sed"], "'seed'"),
        (["--group", "lr"], "Did you mean 'algorithm.lr'?"),
        (["--x", "step"], "'steps'"),
    ):
        assert cli("plot", "other", *words) == 2
        assert said in capsys.readouterr().err
