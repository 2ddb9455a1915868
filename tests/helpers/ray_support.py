"""A real Ray cluster, in a network namespace that has nothing but loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil
from support import PATIENCE, enter_namespace, wait_for

HEAD = "127.0.0.10"
"""Ray would replace 127.0.0.1 by the address of the machine's route to the internet."""
ADDRESS = f"{HEAD}:6379"


def why_no_cluster():
    if not find_spec("ray"):
        return "Ray is not installed"
    if os.name != "posix" or os.geteuid() != 0 or not shutil.which("ip"):
        return "keeping Ray to loopback needs a network namespace, and so root and iproute2"
    return None


class Cluster:
    """A head without CPUs, and workers that each have a loopback address of their own."""

    def __init__(self):
        # Ray's sockets need short paths.
        self._home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self._namespace = f"difffl-test-{self._home.name}"
        self.machines = {}
        # Without this file, a head asks the clouds' metadata services where it is, even with its statistics off.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = {
            "HOME": str(self._home),
            "RAY_TMPDIR": str(self._home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        }

    @property
    def inside(self):
        """Options for a command that is to reach the cluster."""
        return {"env": self._environment, "prepare": partial(enter_namespace, self._namespace), "fresh": True}

    def start(self, *workers):
        subprocess.run(["ip", "netns", "add", self._namespace], check=True)
        subprocess.run(["ip", "-n", self._namespace, "link", "set", "lo", "up"], check=True)
        self._start(HEAD, "--head", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats")
        for host in workers:
            self.add(host)

    def add(self, host):
        # Workers of one machine would otherwise pick from the same ports.
        first = 11000 + 1000 * len(self.machines)
        ports = [f"--min-worker-port={first}", f"--max-worker-port={first + 999}"]
        self._start(host, f"--address={ADDRESS}", "--num-cpus=2", *ports)

    def host_of(self, pid):
        ancestors = {each.pid for each in psutil.Process(pid).parents()}
        return next(host for host, machine in self.machines.items() if machine.pid in ancestors)

    def scratch_folders(self):
        return list(self._home.glob("*/difffl-*"))

    def lose(self, host):
        """As if its power failed: every process, and its disk."""
        machine = self.machines[host]
        if machine.poll() is None:
            processes = [psutil.Process(machine.pid), *psutil.Process(machine.pid).children(recursive=True)]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            machine.wait(PATIENCE)
        shutil.rmtree(self._home / host, ignore_errors=True)

    def remove(self):
        for host in reversed(self.machines):
            self.lose(host)
        subprocess.run(["ip", "netns", "delete", self._namespace], check=False)
        shutil.rmtree(self._home, ignore_errors=True)

    def _start(self, host, *words):
        (disk := self._home / host).mkdir()
        log = self._home / f"{host}.log"
        command = ["ip", "netns", "exec", self._namespace, Path(sys.executable).parent / "ray", "start", "--block"]
        command += [f"--node-ip-address={host}", "--object-store-memory=100000000", *words]
        environment = os.environ | self._environment | {"TMPDIR": str(disk), "PYTHONUNBUFFERED": "1"}
        with log.open("w") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "cwd": disk, "env": environment}
            machine = self.machines[host] = subprocess.Popen(command, start_new_session=True, **options)
        wait_for(lambda: machine.poll() is not None or "Ray runtime started" in log.read_text(), log.read_text)
        assert machine.poll() is None, log.read_text()
