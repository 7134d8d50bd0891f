"""`etude recipes`."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from etude.core.config import Config, help_of
from etude.core.recipe import escape, read_recipe, shipped, to_yaml


def listing() -> str:
    """Name each shipped recipe, with the comment that it opens with."""
    lines = (
        f"{name:<23} {path.read_text().splitlines()[0].lstrip('# ')}"
        for name, path in shipped().items()
    )
    return "\n".join([*lines, "", "`etude recipes NAME` prints one with every key explained."])


def explain(name: str) -> str:
    """Return a recipe as YAML that trains as it is, with each key's help above it."""
    draft = read_recipe(name)
    from etude.run.job import Job
    from etude.run.stages.plan import has_stages

    if has_stages(draft):
        from etude.run.stages.run import Stages

        note = "# `etude recipes NAME` explains the keys of sft, vla-ppo, collect and the others."
        stages = Stages(draft, {}, 0, blank=True).listed()
        return f"{note}\n{to_yaml({'stages': stages}, escaped=True)}".rstrip()
    job = Job(draft, blank=True)
    return "\n".join(_section(job.recipe, escape(job.settings()), indent=""))


def _section(config: Config, values: dict[str, Any], indent: str) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(inner := getattr(config, key), Config):
            yield from [f"{indent}{key}:"] if indent else ["", f"{key}:"]
            yield from _section(inner, value, f"{indent}  ")
        else:
            yield from _entry(type(config), key, value, indent)


def _entry(cls: type[Config], key: str, value: object, indent: str) -> list[str]:
    text = help_of(cls, key)
    comment = textwrap.wrap(
        text, 100, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# "
    )
    return [*comment, f"{indent}{key}: {json.dumps(value, ensure_ascii=False)}"]
