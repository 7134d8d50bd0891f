"""`etude robot`: what is done at a robot besides training."""

import contextlib
import os
import select
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from etude.core.console import say, show
from etude.core.errors import InputError, suggest

app = typer.Typer(
    help="Operate, calibrate or serve a robot.", no_args_is_help=True, rich_markup_mode=None
)
Recipe = Annotated[str, typer.Argument(help="A recipe with env.robot.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Keys to change.")]


def _robot(recipe: str, settings: list[str] | None) -> Any:
    from etude.core.config import validate
    from etude.core.recipe import Draft, parse_arguments, section_of
    from etude.robots.config import RobotConfig

    draft = Draft(recipe)
    draft.update({"env": section_of(recipe, "env")})
    draft.update(asked := parse_arguments(settings or []))
    for key in (key for key in asked if not key.startswith("env.robot.")):
        raise InputError(f"{key} does nothing here. Give only keys under env.robot.")
    try:
        config = validate(RobotConfig, draft.resolve()["env"].get("robot"))
    except InputError as error:
        raise InputError(f"In env.robot: {error}") from None
    if config.fleet or config.url:
        raise InputError("This is for one robot that is here. Remove env.robot.fleet and .url.")
    return config


@app.command()
def attach(
    number: Annotated[int | None, typer.Argument(help="As its run prints it.")] = None,
) -> None:
    """Be the operator of a robot on this machine whose run has no terminal."""
    from etude.robots.console import attach

    attach(number)


@app.command()
def serve(
    recipe: Recipe,
    settings: Settings = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8070",
) -> None:
    """Offer the robot on this computer to runs elsewhere, which set env.robot.url."""
    from etude.core.serving import listen as bind
    from etude.robots import host
    from etude.robots.client import Address

    config, address = _robot(recipe, settings), Address.parse(listen, "--listen")
    bound = bind(address.host, address.port, address.token, f"Put a token in {host.TOKEN_VARIABLE}")
    host.hurry()
    with host.opened(config.model_dump(mode="json"), "Robot", bound.socket, bound.token) as station:
        say(f"Serving the robot at {bound.url.removeprefix('http://')}")
        station.run()


class _Terminal:
    def wait(self, instruction: str) -> None:
        for _ in self.during(instruction):
            pass

    def during(self, instruction: str) -> Iterator[None]:
        say(f"{instruction} Then press Enter.")
        while True:
            yield
            if select.select([sys.stdin], [], [], 0.02)[0]:
                if not (typed := os.read(sys.stdin.fileno(), 1)):
                    raise InputError("Calibrating needs a person. Run it in a terminal.")
                if typed == b"\n":
                    return


@app.command()
def calibrate(
    recipe: Recipe,
    part: Annotated[str, typer.Argument(help="An arm's name, or NAME.teleop.")],
    settings: Settings = None,
) -> None:
    """Measure an arm or a teleoperator by hand, and save the result."""
    from etude.robots import catalog
    from etude.robots.parts import Arm, Teleoperator

    parts: dict[str, Any] = {}
    for name, keys in _robot(recipe, settings).arms.items():
        with contextlib.suppress(TypeError, KeyError):
            parts[name] = Arm, {**keys}
            parts[f"{name}.teleop"] = Teleoperator, {**keys["teleop"]}
    if part not in parts:
        raise InputError(f"{recipe} has no part '{part}'. {suggest(part, parts)}")
    kind, keys = parts[part]
    driver, config = catalog.read(kind, keys, f"env.robot.arms.{part}")
    show(f"Wrote {driver.calibrate(config, _Terminal())}")
