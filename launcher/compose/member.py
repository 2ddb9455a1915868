"""A node's container."""

import shutil
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path

from difffl.launcher.backends.bundle import CodeBundle, run_bundle
from difffl.launcher.backends.compose import WELCOME
from difffl.launcher.backends.watchdog import end_with
from difffl.launcher.compose import places
from difffl.node.errors import Failure
from difffl.node.link.zmq.keys import Key
from difffl.node.link.zmq.transport import OneMachineTransport
from difffl.node.runtime.signals import Interrupted, Stop
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.record import Ending

_UNPACKED = Path(places.HOME, "site")
_SECONDS_TO_FIND_REPORT = 120


def run_member(id: str) -> bool:
    """Whether Docker should start it again. An error is for the report to show: a restart would only repeat it."""
    stop = Stop().listen()
    if not (line := _call_in(id)):
        return False
    bundle = CodeBundle.from_bytes(Path(places.BUNDLE).read_bytes())
    transport = OneMachineTransport(Key.read(Path(places.key_path(id))))
    shutil.rmtree(_UNPACKED, ignore_errors=True)  # From before a restart.
    try:
        end_with(line)
        ending, error = run_bundle(bundle, _UNPACKED, NodeFolder(Path(places.OUT), id), transport, stop)
        stop.defer_for_good()
    except Interrupted:
        ending, error = Ending.INTERRUPTED, None
    is_told_to_stop = line.poll()
    with suppress(OSError):
        line.send_bytes(bytes([ending]) + (error or "").encode(errors="backslashreplace"))
    return ending is Ending.INTERRUPTED and not is_told_to_stop


def _call_in(id: str) -> Connection | None:
    """None if the run is over."""
    give_up_at = time.monotonic() + _SECONDS_TO_FIND_REPORT
    while not Path(places.OVER).exists():
        if time.monotonic() > give_up_at:
            raise Failure(f"node {id}: the service `report` is not running; start the run with `docker compose up`")
        with suppress(EOFError, OSError):
            line = Client(str(places.SOCKET))
            line.send_bytes(id.encode())
            if line.poll(_SECONDS_TO_FIND_REPORT) and line.recv_bytes() == WELCOME:
                return line
        time.sleep(0.2)
    return None
