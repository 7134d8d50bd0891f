"""A Ray of one node on loopback, which lasts as long as a pipe from its owner stays open.

A keeper process in a session of its own runs it. So a signal to the owner's process group leaves
Ray up while the run saves, and after `kill -9` the keeper still removes all of it.
"""

import contextlib
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from etude.core.errors import EtudeError

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
# Ray's processes wake a thousand times a second, to schedule and to report, and go before the
# workers when they do. That takes about a tenth of a core.
CALM = {
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "false",
    "RAY_enable_timeline": "false",
    "RAY_event_stats": "false",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "2000",
}
_LONGEST_PARENT = 25  # Ray's sockets lie some 80 characters deeper, and a path may have 107


@contextlib.contextmanager
def private_ray() -> Iterator[str]:
    """Yield the address."""
    local = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": "local"}
    homes = {"ETUDE_REAL_HOME": os.path.expanduser("~"), "PYTHONUSERBASE": site.getuserbase()}
    keeper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | QUIET | local | homes,
        start_new_session=True,
    )
    with keeper:  # closes the pipe, and waits
        assert keeper.stdout is not None
        if not (address := keeper.stdout.readline().strip()):
            raise EtudeError("Ray did not start, for the reason above. Try `ray start --head`.")
        yield address


def _keep() -> None:
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp("", "etude", parent if len(parent) <= _LONGEST_PARENT else "/tmp")
    try:
        # Without this file in its home, Ray asks the metadata services which cloud it is in.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = folder
        answer = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        import ray

        options = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
        context = ray.init("local", _temp_dir=folder, **options)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(context.address_info["gcs_address"], file=answer, flush=True)
        sys.stdin.read()
    finally:
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray would look for its processes


def _end_descendants() -> None:
    """Kill them, as none holds anything worth a graceful end, and wait until they are gone."""
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)


if __name__ == "__main__":
    _keep()
