"""Two hosts on this machine: network namespaces that a virtual cable joins, and nothing else."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from support.cluster import until

ADDRESSES = ("192.0.2.1", "192.0.2.2")
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


class Host:
    """The second one does not see the working folder of the first."""

    def __init__(self, address, folder):
        self.address, self.folder = address, folder
        folder.mkdir()
        script = 'ip link set lo up; [ -z "$0" ] || mount -t tmpfs none "$0"; exec sleep infinity'
        hidden = str(folder.parent / "first") if folder.name == "second" else ""
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", script, hidden]
        )
        self.pid = self._holder.pid
        until(lambda: psutil.Process(self.pid).name() == "sleep")
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", f"--wd={folder}"]

    def start(self, *command, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        variables = os.environ | {"PATH": PATH} | variables
        return subprocess.Popen([*self.enter, *map(str, command)], env=variables, **options)

    def run(self, *command, **variables):
        process = self.start(*command, **variables)
        output = process.communicate(timeout=280)[0]
        return process.returncode, output

    def processes(self):
        """Return those in this host's network, all of which were started through this object."""
        mine, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        assert mine != os.readlink("/proc/self/ns/net")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == mine and process.pid != self.pid:
                    found.append(process)
        return found

    def power_off(self):
        while found := self.processes():
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def close(self):
        self.power_off()
        self._holder.kill()
        self._holder.wait()


@contextlib.contextmanager
def two_hosts(folder):
    with contextlib.ExitStack() as stack:
        pairs = zip(ADDRESSES, ("first", "second"), strict=True)
        hosts = [stack.enter_context(contextlib.closing(Host(a, folder / n))) for a, n in pairs]
        cable = f"ip link add wire type veth peer name wire netns {hosts[1].pid}"
        assert hosts[0].run(*cable.split()) == (0, "")
        for host in hosts:
            script = f"ip address add {host.address}/24 dev wire; ip link set wire up"
            assert host.run("sh", "-ec", script) == (0, "")
        yield hosts
