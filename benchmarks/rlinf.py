"""Convert every example of RLinf, and count those that lose no key that shapes learning.

python benchmarks/rlinf.py RLINF_CHECKOUT [--each]

An example is a YAML file under examples/ that no `defaults` list takes as a part. Each recipe is
validated as `etude train` would, but for the model and the data, which are not here.
"""

import argparse
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from etude.cli.rlinf import as_yaml
from etude.cli.rlinf.translation import translate
from etude.core.errors import InputError
from etude.core.recipe import read_recipe
from etude.run.job import Job

GROUPS = {
    "LIBERO": r"config/libero_.*_(ppo|grpo)_",
    "ManiSkill": r"config/maniskill_(async_)?(ppo|grpo)_",
    "MetaWorld": r"config/metaworld_.*_(ppo|grpo)_",
    "Math": r"config/math/",
    "Others": r"",
}
PARTS = r"/config/(env|model|hybrid_engines|weight_syncer|profile)/|/base_|tp_comm_overlap"


def lost_keys(file: Path, scratch: Path) -> list[str] | None:
    """Return None for a config that is refused. A recipe that is not valid stops the count."""
    try:
        result = translate(file)
    except InputError:
        return None
    if "model" in result.recipe.get("policy", ()):
        result.recipe["policy"]["model"] = None
    scratch.write_text(as_yaml(result, file))
    try:
        Job(read_recipe(scratch), blank=True)
    except InputError as error:
        raise SystemExit(f"{file} gives a recipe that is not valid: {error}") from None
    return result.having("lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--each", action="store_true", help="print what each example loses")
    arguments = parser.parse_args()
    files = sorted((arguments.checkout / "examples").rglob("*.yaml"))
    if not files:
        parser.error(f"{arguments.checkout} has no examples/ with YAML files")
    outcomes = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            name = file.relative_to(arguments.checkout).as_posix()
            if re.search(PARTS, name):
                continue
            lost = lost_keys(file, Path(folder, "recipe.yaml"))
            group = next(group for group, pattern in GROUPS.items() if re.search(pattern, name))
            outcomes[group].append(lost)
            if arguments.each:
                print(name, "refused" if lost is None else " ".join(lost) or "whole")
    rows = {group: outcomes[group] for group in GROUPS}
    rows["All"] = [lost for found in outcomes.values() for lost in found]
    print("| Examples | Count | Nothing lost | Some keys lost | Refused |\n|---|---|---|---|---|")
    for group, found in rows.items():
        whole, refused = found.count([]), found.count(None)
        share = f"{whole} ({whole / max(1, len(found)):.0%})"
        print(f"| {group} | {len(found)} | {share} | {len(found) - whole - refused} | {refused} |")
    for group in list(GROUPS)[:-1]:
        counts = Counter(key for lost in rows[group] for key in lost or ())
        print(f"\n{group} loses most:", ", ".join(f"{k} ({n})" for k, n in counts.most_common(8)))


if __name__ == "__main__":
    main()
