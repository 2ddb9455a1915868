"""How Linux shares the cores among more nodes than there are cores."""

import ctypes
import os
import platform
import struct
from contextlib import suppress

from difffl.node.runtime.process import cores

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
"""The system call's number. Neither Python nor glibc before 2.41 has a function for it."""
_LONGEST_TURN_SECONDS = 0.1
_TURNS_IN_A_TIMEOUT = 20


def take_long_turns(nodes: int, timeout: float) -> None:
    """A node that keeps its core keeps its model in the cache. By default, any message would push it off."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if number := _SCHED_SETATTR.get(platform.machine()):
        # Short enough that no node looks silent while it waits for its turn. Linux before 6.12 ignores it.
        turn = min(_LONGEST_TURN_SECONDS, timeout / _TURNS_IN_A_TIMEOUT * cores() / nodes)
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_BATCH, 0, os.nice(0), 0, int(turn * 1e9), 0, 0)
        ctypes.CDLL(None).syscall(number, 0, attributes, 0)
