"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import contextlib
import gc
import json
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import etude
from etude.cli import robot
from etude.core.console import say, show
from etude.core.errors import EtudeError, InputError

app = typer.Typer(
    help="Post-train robot policies and language models with reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(robot.app, name="robot")

RecipeName = Annotated[str, typer.Argument(help="A shipped name or a YAML file.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Keys to change.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set an earlier run aside.")]
Model = Annotated[str, typer.Argument(help="A run, checkpoint, model folder or hub name.")]
Trust = Annotated[bool, typer.Option("--trust", help="Import modules that it names.")]


def _overrides(settings: list[str] | None) -> dict[str, Any]:
    from etude.core.recipe import parse_arguments

    return parse_arguments(settings or [])


def _print_version(asked: bool) -> None:
    if asked:
        show(f"etude {etude.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show it.")
    ] = False,
) -> None:
    pass


@contextlib.contextmanager
def _resumable(fresh: bool) -> Iterator[None]:
    """Whatever stops a run says to give the same command, which with --fresh would start over."""
    try:
        yield
    except BaseException as error:
        is_done = isinstance(error, typer.Exit) and not error.exit_code
        if fresh and not (is_done or isinstance(error, InputError)):
            say("Leave out --fresh to go on from here.")
        raise


def _finish(job: Callable[..., Any], recipe: str, keys: dict[str, Any], fresh: bool) -> None:
    from etude.run.stopping import OUT_OF_TIME

    with _resumable(fresh):
        if not job(recipe, keys, fresh=fresh).finished:
            raise typer.Exit(OUT_OF_TIME)


@app.command()
def train(
    recipe: RecipeName,
    settings: Settings = None,
    fresh: Fresh = False,
    sweep: Annotated[bool, typer.Option("--sweep", help="Run the grid of key=a,b,c.")] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs of a sweep at once.")] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Spread a sweep over Ray's nodes.")] = False,
) -> None:
    """Train a recipe, or a grid of its settings. The same command resumes."""
    if sweep:
        from etude.cli.sweep import run

        with _resumable(fresh):
            raise typer.Exit(run.sweep(recipe, settings or [], fresh, jobs, ray))
    if jobs or ray:
        raise InputError("--jobs and --ray go with --sweep. For one run, give a cluster block.")
    _finish(etude.train, recipe, _overrides(settings), fresh)


@app.command()
def collect(recipe: RecipeName, settings: Settings = None, fresh: Fresh = False) -> None:
    """Record an expert, a policy or a teleoperator as a LeRobot data set."""
    _finish(etude.collect, recipe, _overrides(settings), fresh)


@app.command()
def serve(
    model: Model,
    settings: Settings = None,
    recipe: Annotated[
        str, typer.Option(help="A recipe that extends online-coder.")
    ] = "online-coder",
    fresh: Fresh = False,
    trust: Trust = False,
) -> None:
    """Serve a policy to robots, or a language model to an editor, from which it learns."""
    from etude.core.recipe import escape
    from etude.serve.policy import server

    if server.is_policy(model):
        if fresh or recipe != "online-coder":
            raise InputError("--recipe and --fresh are for a language model. Leave them out.")
        return server.serve(model, _overrides(settings), trust)
    keys = {"policy.model": escape(model), "serve": {}} | _overrides(settings)
    _finish(etude.train, recipe, keys, fresh)


@app.command("eval")
def evaluate(
    model: Model,
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OTHER] KEY=VALUE", help="A model to compare, and keys to change."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object.")] = False,
    trust: Trust = False,
    video: Annotated[Path | None, typer.Option(help="Draw the first episodes, as a GIF.")] = None,
    completions: Annotated[Path | None, typer.Option(help="Save them all, as JSON Lines.")] = None,
    recipe: Annotated[str | None, typer.Option(help="One whose env or robot to use.")] = None,
) -> None:
    """Score a model on held-out episodes with 95% intervals, or two on the same episodes."""
    import contextlib

    from etude.core.scores import describe, describe_tasks

    words = list(settings or ())
    other = words.pop(0) if words and ("=" not in words[0] or Path(words[0]).is_dir()) else None
    if other and (video or completions):
        raise InputError("--video and --completions are of one model. Evaluate each alone for it.")
    with contextlib.redirect_stdout(sys.stderr):  # whatever an environment prints is no result
        if other:
            found = etude.compare(model, other, _overrides(words), trust=trust, recipe=recipe)
        else:
            keys = ({"eval.video": True} if video else {}) | _overrides(words)
            found = etude.evaluate(
                model, keys, trust=trust, video=video, completions=completions, recipe=recipe
            )
    if as_json or not other:
        show(json.dumps(found) if as_json else describe_tasks(found))
    else:
        show(f"{model}: {describe_tasks(found['first'])}")
        show(f"{other}: {describe_tasks(found['second'])}")
        show(f"The second less the first: {describe(found['difference'])}")


@app.command()
def export(
    model: Model,
    form: Annotated[str, typer.Option("--format", help="hf, adapter, lerobot or onnx.")],
    to: Annotated[Path, typer.Option(help="A new folder.")],
    trust: Trust = False,
) -> None:
    """Write a model in its makers' layout, its adapters for peft, or a policy as ONNX."""
    show(f"Wrote {etude.export(model, form, to, trust=trust)}")


@app.command()
def check(recipe: RecipeName, settings: Settings = None) -> None:
    """Find out why a recipe would not learn, without training."""
    from etude.run.checks.run import findings

    problems = 0
    for finding in findings(recipe, _overrides(settings), {}):
        problems += finding.status == "problem"
        status = finding.status.upper() if finding.status == "problem" else finding.status
        show(f"{status:<8} {finding.name}: {finding.message}")
    show(f"Problems found: {problems}." if problems else "No problem found.")
    raise typer.Exit(1 if problems else 0)


@app.command()
def plan(
    recipe: RecipeName,
    settings: Settings = None,
    nodes: Annotated[int | None, typer.Option(help="How many; else cluster.num_nodes.")] = None,
    devices: Annotated[int | None, typer.Option(help="On each node; else as here.")] = None,
) -> None:
    """Profile a recipe briefly, and print the cluster block that should be fastest."""
    import contextlib

    from etude.cli.plan import plan

    with contextlib.redirect_stdout(sys.stderr):
        block = plan(recipe, _overrides(settings), nodes, devices)
    show(block)


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="A recipe to print.")] = None,
    from_rlinf: Annotated[Path | None, typer.Option(help="A YAML of RLinf to convert.")] = None,
) -> None:
    """List the shipped recipes, or print one with every key explained."""
    if from_rlinf:
        if name:
            raise InputError("--from-rlinf takes one file, and no recipe's name. Remove that.")
        from etude.cli.rlinf import convert

        return show(convert(from_rlinf))
    from etude.cli.recipes import explain, listing

    show(listing() if name is None else explain(name))


@app.command()
def plot(
    runs: Annotated[list[Path], typer.Argument(help="Folders of runs or sweeps.")],
    metric: Annotated[list[str] | None, typer.Option(help="What to draw; may be repeated.")] = None,
    x: Annotated[str, typer.Option("--x", help="Against what, such as elapsed_s.")] = "steps",
    group: Annotated[
        list[str] | None, typer.Option(help="Average by a key; else over seeds.")
    ] = None,
    smooth: Annotated[int, typer.Option(min=1, help="Average this many iterations.")] = 1,
    to: Annotated[Path | None, typer.Option(help="A PNG, PDF, SVG or CSV file.")] = None,
) -> None:
    """Draw learning curves: one folder's into it, several into ./curves.png."""
    from etude.run.plots import plot

    to = to or (runs[0] if len(runs) == 1 else Path()) / "curves.png"
    plot(runs, to, metric or (), x, group or (), smooth)
    show(f"Wrote {to}")


@app.command()
def doctor(
    install: Annotated[str | None, typer.Option(help="A simulator to install, apart.")] = None,
    python: Annotated[str | None, typer.Option(help="The Python to install it with.")] = None,
) -> None:
    """Show what is installed and what works here, and how to get the rest."""
    if install:
        from etude.cli.simulators import install_simulator

        return show(install_simulator(install, python))
    if python:
        raise InputError("--python goes with --install NAME.")
    from etude.cli.doctor import report

    show(report())


def main() -> None:
    # At the usual 700, the collector takes a fifth of the time that the imports do.
    gc.set_threshold(max(10_000, gc.get_threshold()[0]))
    try:
        app(prog_name="etude")
    except EtudeError as error:
        say(f"Error: {str(error).rstrip()}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        from etude.core.tracebacks import from_own_code

        error.__traceback__ = from_own_code(error)
        raise
