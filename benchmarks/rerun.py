"""Runs what earns a "learns" row of docs/support.md, and fails if that misses its recorded mark."""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def rows() -> dict[str, list[list[str]]]:
    """Return each row's benchmarks, which hold their marks."""
    table = re.findall(
        r"(?m)^\| (.+?) \| (.+?) \| learns \| (.+) \|$", (ROOT / "docs/support.md").read_text()
    )
    return {
        f"{kind}: {name.replace('`', '')}": list(
            map(shlex.split, re.findall(r"`(benchmarks/.+?)`", earned))
        )
        for kind, name, earned in table
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", nargs="?", default="", help="A part of its name; none lists them.")
    wanted, known = parser.parse_args().row.casefold(), rows()
    found = [name for name in known if name.casefold().partition(": ")[2] == wanted]
    found = found or [name for name in known if wanted in name.casefold()]
    if len(found) != 1:
        print(*(found or known), sep="\n")
        sys.exit("Name one of these." if wanted else 0)
    missed = 0
    for command in known[found[0]]:
        print(f"{found[0]}\n$ python {shlex.join(command)}", flush=True)
        missed += subprocess.run([sys.executable, *command], cwd=ROOT, check=False).returncode != 0
    sys.exit("It does not hold." if missed else print("It holds."))


if __name__ == "__main__":
    main()
