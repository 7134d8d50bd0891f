"""What users rely on stays as it is, and the docs lead them to nothing else."""

import re

import pytest
from released import snapshot
from released.snapshot import API, ROOT


def test_the_public_interface_is_that_of_the_snapshot():
    old, new = snapshot.FILE.read_text(encoding="utf-8"), snapshot.text()
    if old != new:
        pytest.fail(snapshot.difference(old, new), pytrace=False)


KEY, CALL = "a.b: 'x' | int = 1 ↻  for ppo, sac", "etude.f(a, b=1, *, c=None)"


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("ppo", "ppo\nsac", False),
        ("ppo\nsac", "ppo", True),
        (KEY, "a.b: 'x' | 'y' | int = 1 ↻  for dqn, ppo, sac", False),
        (KEY, KEY.replace("'x' | ", ""), True),
        (KEY, KEY.replace("= 1", "= 2"), True),
        (KEY, KEY.replace(" ↻", ""), True),
        (KEY, KEY.replace(", sac", ""), True),
        (CALL, "etude.f(a, b=1, d=2, *, e=3, c=None)", False),
        (CALL, "etude.f(a, d=2, b=1, *, c=None)", True),
        (CALL, "etude.f(a, b=2, *, c=None)", True),
        (CALL, "etude.f(a, b=1, *, c=None, d)", True),
        (CALL, "etude.f(a, b=1)", True),
    ],
)
def test_a_break_is_told_from_an_addition(old, new, breaks):
    assert snapshot.difference(old, new).startswith("A BREAK" if breaks else "Only added")


def test_the_docs_list_every_public_name_and_variable():
    pages = API + (ROOT / "docs/zero.md").read_text()
    names = [re.sub(r"etude\.(zero|robots)\.", "`", name) for name in snapshot.public()]
    assert [n for n in [*names, *snapshot.variables()] if not re.search(rf"{n}\b", pages)] == []


def test_every_listed_member_exists():
    table = API.partition("## Members")[2].partition("\n## ")[0]
    assert len(list(snapshot.members())) == len(re.findall(r"`\w+`", table))


def test_the_docs_and_examples_use_only_public_names():
    allowed = {*snapshot.public(), *snapshot.MODULES, "etude.json", "etude.plugins", "etude.git"}
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.*")]
    for file in files:
        text = file.read_text()
        used = re.findall(r"\betude(?:\.\w+)+", text)
        for module, names in re.findall(r"from (etude\S*) import (\([^)]+\)|[\w, ]*)", text):
            used += [f"{module}.{name}" for name in re.findall(r"\w+", names)]
        assert [name for name in used if name not in allowed] == [], file.name
