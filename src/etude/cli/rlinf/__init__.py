"""`etude recipes --from-rlinf`: a config of RLinf's as a recipe, after its source at a3816b596."""

import json
import textwrap
from pathlib import Path

import yaml

from etude.cli.rlinf.translation import Translation, translate
from etude.core.console import printable, say
from etude.core.recipe import escape


def convert(file: Path) -> str:
    """Return the recipe, and say what became of the keys."""
    result = translate(file)
    carried, unneeded = (len(result.written(fate)) for fate in ("carried", "not needed"))
    lost = result.having("lost")
    say(
        f"{file.name}: {carried} keys carried, {unneeded} not needed, {len(lost)} lost"
        + (f" ({', '.join(lost)})." if lost else ".")
        + " The recipe's comments say what to fill in."
    )
    return as_yaml(result, file)


def as_yaml(result: Translation, file: Path) -> str:
    """Return the recipe, below comments on all that is not as it was."""
    lost = result.having("lost")
    noted = [key for key, verdict in result.verdicts.items() if verdict.note and key not in lost]
    sections = {
        "Lost, although they may shape learning:": _reasons(result, lost),
        "To fill in, or close but not the same:": _reasons(result, noted),
        "Not needed:": _by_section(result.written("not needed")),
    }
    lines = [f"Converted from RLinf's {file.name}."]
    for title, entries in sections.items():
        lines += ["", title] if entries else []
        for entry in entries:
            lines += textwrap.wrap(entry, 98, initial_indent="  ", subsequent_indent="      ")
    comments = (f"# {line}".rstrip() for line in printable("\n".join(lines)).splitlines())
    text = "\n".join([*comments, yaml.safe_dump(escape(result.recipe), sort_keys=False).rstrip()])
    return text.encode("ascii", "backslashreplace").decode()  # a shell may save it in any encoding


def _reasons(result: Translation, keys: list[str]) -> list[str]:
    by_note: dict[str, list[str]] = {}
    for key in keys:
        value = json.dumps(result.keys[key], default=repr)
        default = " (RLinf's default)" if key in result.assumed else ""
        by_note.setdefault(result.verdicts[key].note, []).append(f"{key}={value}{default}")
    return [f"{', '.join(named)}: {note}." for note, named in by_note.items()]


def _by_section(keys: list[str]) -> list[str]:
    names: dict[str, list[str]] = {}
    for key in keys:
        section, _, name = key.partition(".")
        names.setdefault(section, []).append(name)
    return [f"{section}: {', '.join(inside)}" for section, inside in names.items()]
