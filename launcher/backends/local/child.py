"""A node's process under a launcher."""

import logging
import multiprocessing
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from difffl.launcher.backends.watchdog import end_with, stop_with
from difffl.node.data.sources import Source
from difffl.node.errors import Failure
from difffl.node.link.zmq.transport import IpcTransport
from difffl.node.runtime.lifecycle import Job, run_node
from difffl.node.runtime.signals import Interrupted, Stop
from difffl.node.storage.record import Ending


def run_child(
    job: Job, source: Source | None, watchdog_line: Connection, stop_line: Connection, report: Connection
) -> None:
    """Sends its error, if any, to `report`, which works even when the disk is full."""
    ending, error = Ending.INTERRUPTED, None
    with suppress(Interrupted):
        stop = Stop().listen()
        end_with(watchdog_line, job.transport.folder if isinstance(job.transport, IpcTransport) else None)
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


def run_to_end(job: Job, stop: Stop, source: Source | None = None) -> tuple[Ending, str | None]:
    """How the node ended, and its error. Its warnings go to its folder alone, where the launcher reads them."""
    logging.getLogger("difffl").propagate = False
    try:
        ending, record = run_node(job, stop, source)
    except Failure as failure:
        return Ending(failure.exit_status), str(failure)
    return ending, record.error
