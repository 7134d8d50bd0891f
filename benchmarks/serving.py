"""What serving adds to inference for two 224×224 images. Exits with 1 if that is over 2 ms.

`etude serve` runs in a process of its own, on loopback. What a request adds is the time that the
client waits, less the time that `predict` took in the server.
"""

import argparse
import contextlib
import http.client
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces

import etude
from etude.core import wire
from etude.policies.served import ServedPolicy

LIMIT_MS = 2.0


class Cameras(gym.Env):
    tasks = ("put the block on the plate",)
    action_space = spaces.Box(-1, 1, (7,))
    observation_space = spaces.Dict(
        images=spaces.Dict(
            {name: spaces.Box(0, 255, (224, 224, 3), np.uint8) for name in ("front", "wrist")}
        ),
        state=spaces.Box(-1, 1, (8,)),
        instruction=spaces.Text(40),
    )

    def observe(self) -> dict[str, Any]:
        return self.observation_space.sample() | {"instruction": self.tasks[0]}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.observe(), 0.0, True, False, {"success": False}


@contextlib.contextmanager
def server(run: Path) -> Iterator[tuple[str, psutil.Process]]:
    sizes = {"env.num_envs": 2, "algorithm.rollout_steps": 8, "algorithm.minibatch_size": 2}
    keys = {"policy.chunk": 8, "train.iterations": 1, "eval.episodes": 0, "eval.video": False}
    etude.train("vla-ppo", sizes | keys | {"out": run}, env=Cameras)
    command = [sys.executable, "-m", "etude", "serve", str(run), "serve.port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = process.stderr.readline()
            if not (found := re.search(r"ws://(\S+)", said)):
                sys.exit(said + process.stderr.read())
            yield found[1], psutil.Process(process.pid)
        finally:
            process.terminate()


def added(ask: Callable[[], dict[str, Any]], requests: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the milliseconds that each request added, and those of its inference."""
    times = []
    for _ in range(20 + requests):
        start = time.perf_counter()
        inference = ask()["server_timing"]["infer_ms"]
        times.append((1000 * (time.perf_counter() - start) - inference, inference))
    return tuple(np.array(times[20:]).T)


def cpu_seconds(process: psutil.Process) -> dict[int, float]:
    return {thread.id: thread.user_time + thread.system_time for thread in process.threads()}


def throughput(url: str, obs: Any, clients: int, requests: int) -> float:
    def ask(_: int) -> None:
        with contextlib.closing(ServedPolicy(url)) as policy:
            for _ in range(requests // clients):
                policy.predict(obs)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(clients)))
    return requests // clients * clients / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    requests, obs = parser.parse_args().requests, Cameras().observe()
    with tempfile.TemporaryDirectory() as folder, server(Path(folder, "run")) as (address, process):
        policy, plain = ServedPolicy(f"ws://{address}"), http.client.HTTPConnection(address)

        def by_http() -> dict[str, Any]:
            plain.request("POST", "/infer", wire.pack(obs), {"Content-Type": "application/msgpack"})
            return wire.unpack(plain.getresponse().read())

        worst = 0.0
        for name, ask in (("WebSocket", lambda: policy.infer(obs)), ("HTTP, msgpack", by_http)):
            before, mine = cpu_seconds(process), time.process_time()
            extra, inference = added(ask, requests)
            threads = sorted(spent - before.get(i, 0) for i, spent in cpu_seconds(process).items())
            # The server's busiest thread runs the network.
            cpu = np.array([time.process_time() - mine, sum(threads[:-1])]) * 1000 / (20 + requests)
            median, slow = np.percentile(extra, [50, 99])
            worst = max(worst, median)
            print(
                f"{name}: adds {median:.2f} ms (median; {slow:.2f} at the 99th percentile) to "
                f"{np.median(inference):.2f} ms of inference. Its CPU time is {cpu[0]:.2f} ms in "
                f"the client and {cpu[1]:.2f} ms in the server."
            )
        policy.close()
        for clients in (1, 8):
            rate = throughput(policy.url, obs, clients, requests)
            print(f"{clients} client(s): {rate:.0f} requests a second")
    if worst > LIMIT_MS:
        sys.exit(f"Missed: serving may add {LIMIT_MS:g} ms.")


if __name__ == "__main__":
    main()
