"""Times `etude train grpo` on a million rows, from its start to its first finished iteration."""

import argparse
import csv
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SECONDS, BYTES = 10, 1e9
FORMATS = ("jsonl", "json", "parquet", "csv", "tsv")


def problems(count: int, layout: str) -> Iterator[dict[str, Any]]:
    for i in range(count):
        text = (
            f"a shop sells {i} pears on monday, and {i % 97} on tuesday. how many is that in all?"
        )
        answer, asked = i + i % 97, {"role": "user", "content": text}
        if layout == "plain":
            yield {"question": text, "answer": answer}
        elif layout == "verl":
            yield {"prompt": [asked], "reward_model": {"style": "rule", "ground_truth": answer}}
        else:
            yield {"messages": [asked, {"role": "assistant", "content": str(answer)}]}


def write(path: Path, count: int, layout: str) -> None:
    rows = list(problems(count, layout))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)


def write_model(folder: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.language import save_tiny_model

    save_tiny_model(folder)


def apart(function: Any, *arguments: Any) -> None:
    """Keep this process small: a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def measure(data: Path, model: Path, out: Path) -> tuple[float, float, float]:
    """Return the seconds to the first iteration's end, and the run's CPU seconds and peak bytes."""
    command = [sys.executable, "-m", "etude", "train", "grpo", f"data.path={data}", f"out={out}"]
    command += [f"policy.model={model}", "rollout.max_new_tokens=8", "train.iterations=1"]
    metrics, log = out / "metrics.jsonl", out.with_suffix(".log")
    began, seconds = time.monotonic(), None
    with log.open("w") as file:
        process = subprocess.Popen([*command, "eval.episodes=0"], stdout=file, stderr=file)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if seconds is None and metrics.exists() and metrics.stat().st_size:
            seconds = time.monotonic() - began
        time.sleep(0.02)
    _, status, usage = ended
    if status or seconds is None:
        sys.exit(log.read_text())
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--layout", choices=("plain", "verl", "messages"), default="plain")
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        apart(write_model, folder / "model")
        for form in options.formats:
            apart(write, data := folder / f"rows.{form}", options.rows, options.layout)
            seconds, cpu, peak = measure(data, folder / "model", folder / f"run-{form}")
            missed |= seconds > SECONDS or peak > BYTES
            print(
                f"{form}, {data.stat().st_size / 1e6:,.0f} MB: first iteration after "
                f"{seconds:.1f} s; the whole run took {cpu:.1f} CPU s and {peak / 1e6:,.0f} MB",
                flush=True,
            )
            data.unlink()
    sys.exit(f"The limits are {SECONDS} s and {BYTES / 1e9:g} GB." if missed else 0)


if __name__ == "__main__":
    main()
