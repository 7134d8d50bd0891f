"""Checks that peak memory stays flat: after N iterations of a workload, and after ten times N."""

import argparse
import sys

from speed import Side

SHORT = {"ppo-cartpole": 100, "ppo-hopper": 20, "grpo-short": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SHORT))
    for name in parser.parse_args().workloads:
        short, threads = SHORT[name], 2 if name.startswith("grpo") else 1
        peaks = Side(sys.executable, "etude", name, threads, 10 * short).result()["peak_bytes"]
        early, late = peaks[short - 1] / 1e6, peaks[-1] / 1e6
        print(
            f"{name}: {early:,.0f} MB after {short} iterations, {late:,.0f} MB after {10 * short} "
            f"({late / early - 1:+.1%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
