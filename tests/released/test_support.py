"""What can be checked of docs/support.md without running what it cites."""

import re
from typing import get_args

from released.snapshot import ROOT, built_in

from etude.backends.config import BackendConfig
from etude.engines.interface import SamplingConfig

PAGE = (ROOT / "docs/support.md").read_text().partition("| Kind |")[2]
ROWS = [list(map(str.strip, row.split("|"))) for row in re.findall(r"(?m)^\| (.+)\|$", PAGE)]


def test_every_built_in_part_has_one_row():
    kinds = built_in()
    kinds["engine"] = get_args(SamplingConfig.model_fields["engine"].annotation)
    kinds["backend"] = set(get_args(BackendConfig.model_fields["name"].annotation)) - {"auto"}
    for piece in ("advantage", "loss", "job"):
        del kinds[piece]
    listed = [name for *_, names in ROWS for name in re.findall("`(.+?)`", names)]
    assert sorted(listed) == sorted(name for names in kinds.values() for name in names)


def test_every_row_cites_what_can_earn_its_level():
    makefile, cited = (ROOT / "Makefile").read_text(), []
    for _, name, level, earned, _ in ROWS:
        own = re.findall(r"`((?:tests/|benchmarks/|make ).+?)`", earned)
        cited = cited if earned.startswith("The same") else own
        wanted = {"learns": "benchmarks/", "runs": ("tests/", "make "), "contract": "tests/"}
        assert any(x.startswith(wanted[level]) for x in cited) if level != "absent" else earned, (
            name
        )
        for first, *words in map(str.split, cited):
            if first == "make":
                family = ROOT / "tests/families" / f"{words[0].removeprefix('test-family-')}.txt"
                assert f"\n{words[0]}:" in makefile or family.exists(), name
            elif first.startswith("benchmarks/"):
                source = (ROOT / first).read_text()
                assert all(word in source for word in words if not word.isdigit()), name
            else:
                files = [path] if (path := ROOT / first).is_file() else path.glob("test_*.py")
                source = "".join(file.read_text() for file in files)
                assert "def test_" in source, name
                assert not re.search(r"mark\.(skip|xfail)\b", source), name
