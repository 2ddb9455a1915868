"""No node outlives its launcher, and each can be asked to stop on any system."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from difffl.node.storage.record import Ending

_ORPHAN_SECONDS = 3


def stop_with(line: Connection) -> None:
    """Once the line closes or speaks, this process saves its work and ends, in its own time."""
    threading.Thread(target=_ask_to_stop, args=[line], daemon=True).start()


def end_with(line: Connection, clean_up: Callable[[], None] = lambda: None) -> None:
    """Once the line closes or speaks, this process gets a moment to save its work, and ends whatever it is doing."""

    def watch() -> None:
        _ask_to_stop(line, clean_up)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(Ending.INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()


def _ask_to_stop(line: Connection, clean_up: Callable[[], None] = lambda: None) -> None:
    with suppress(OSError):
        line.poll(None)
    clean_up()
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)  # There, os.kill ends the process without calling its handler.
    else:
        os.kill(os.getpid(), signal.SIGTERM)  # It also wakes a main thread that is blocked.
