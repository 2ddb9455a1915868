"""Settings for a process of our own. A user's process, with its own loop around a Peer, is left as it is."""

import atexit
import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from difffl.node.topology.settings import Topology

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def with_threads(topology: Topology, nodes_here: int) -> Topology:
    """`training.threads` filled in: the cores, shared out among the nodes that one command starts."""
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
    if platform.libc_ver()[0] == "glibc":
        # By default each snapshot and gradient is mapped and unmapped, and every page of it faults anew.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        if threads == 1:
            # Then a test batch can use the memory that the sockets' thread has finished with.
            libc.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """For a process that has done its allocating, and only waits from now on."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
