"""A node's process under a launcher."""

import ctypes
import multiprocessing
import os
import platform
import struct
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from difffl.launcher.backends.watchdog import end_with, stop_with
from difffl.node.data.sources import Source
from difffl.node.runtime.lifecycle import Job, run_to_end
from difffl.node.runtime.process import cores
from difffl.node.runtime.signals import Interrupted, Stop
from difffl.node.storage.record import Ending

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
"""The system call's number. Neither Python nor glibc before 2.41 has a function for it."""
_LONGEST_TURN_SECONDS = 0.1
_TURNS_IN_A_TIMEOUT = 20


def take_long_turns(nodes: int, timeout: float) -> None:
    """A node that keeps its core keeps its model in the cache. By default, any message would push it off.

    Without the system call, the main job takes 6% longer.
    """
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if number := _SCHED_SETATTR.get(platform.machine()):
        # Short enough that no node looks silent while it waits for its turn. Linux before 6.12 ignores it.
        turn = min(_LONGEST_TURN_SECONDS, timeout / _TURNS_IN_A_TIMEOUT * cores() / nodes)
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_BATCH, 0, os.nice(0), 0, int(turn * 1e9), 0, 0)
        ctypes.CDLL(None).syscall(number, 0, attributes, 0)


def can_fork() -> bool:
    """Forking shares one import of torch and one copy of the data, but no thread or GPU driver survives it."""
    is_alone = threading.active_count() == 1 and torch.get_num_threads() == 1
    # Asking whether there is a GPU already starts its driver, and torch does not say whether anyone has asked.
    has_gpu = torch.accelerator.is_available() or torch.cuda.is_initialized()
    return sys.platform == "linux" and is_alone and not has_gpu and not os.environ.get("DIFFFL_SPAWN")


def run_forked(launchers_ends: Iterable[Connection], source: Source, job: Job, *lines: Connection) -> None:
    for each in launchers_ends:
        each.close()
    take_long_turns(len(job.topology.running), job.topology.link.timeout)
    run_child(source, job, *lines)


def run_child(source: Source | None, job: Job, line: Connection, stop_line: Connection, report: Connection) -> None:
    """Sends its error, if any, to `report`, which works even when the disk is full."""
    ending, error = Ending.INTERRUPTED, None
    with suppress(Interrupted):
        stop = Stop().listen()
        end_with(line, job.transport.clean_up if job.transport else lambda: None)
        stop_with(stop_line)
        if multiprocessing.get_start_method(allow_none=True) == "spawn":
            # Data workers would inherit it. They start as they do in a node that was started by hand.
            multiprocessing.set_start_method(None, force=True)
        # Standard output is for the launcher's result, not for what the user's code prints.
        os.dup2(2, 1)
        ending, error = run_to_end(job, stop, source)
        stop.defer_for_good()
    with suppress(OSError):
        report.send_bytes((error or "").encode(errors="backslashreplace"))
    sys.exit(ending)
