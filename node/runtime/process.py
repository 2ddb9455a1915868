"""Settings for a process of our own. A user's process, with its own loop around a Peer, is left as it is."""

import atexit
import ctypes
import gc
import ipaddress
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from difffl.node.config.topology import Topology
from difffl.node.config.values import Address


def cores() -> int:
    """How many threads of this process can run all the time."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *cpu_quotas()]))


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The whole cores that each of Linux's control groups around this process grants, as in `docker run --cpus`."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            # A container may see its own group as the root, under the name that the host gives it.
            for each in (inner := Path(group.lstrip("/")), *inner.parents):
                folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / each
                with suppress(OSError, ValueError):  # No such group, or "max".
                    quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                    if quota > 0:
                        yield quota // period


def nodes_beside(topology: Topology, id: str) -> int:
    """How many nodes run on this node's machine, itself included, going by the hosts in their addresses."""
    machines = {each: _machine(topology.node(each).address) for each in topology.running}
    return list(machines.values()).count(machines[id])


def with_threads(topology: Topology, nodes_here: int) -> Topology:
    """`training.threads` filled in: the cores, shared out among the nodes on this machine."""
    threads = topology.training.threads or max(1, cores() // nodes_here)
    return topology.changed({"training": {"threads": threads}})


@contextmanager
def long_lived() -> Iterator[None]:
    """For imports, whose objects stay for good. Collecting them costs time, and after a fork copies their pages."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Some extension modules report what was never collected as leaked.


def prepare_process(threads: int) -> None:
    """Call before numpy loads."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))


def release_free_memory() -> None:
    """For a process that has done its allocating, and only waits from now on."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _machine(address: str | None) -> str:
    host = Address.parse(address).host.lower() if address else "localhost"
    with suppress(ValueError):
        return "localhost" if (number := ipaddress.ip_address(host)).is_loopback else str(number)
    return host
