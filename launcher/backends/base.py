"""What to do when a node's process ends. The same for every kind of backend."""

import math
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from difffl.node.errors import Failure, Mistake
from difffl.node.runtime.signals import Stop
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.record import Ending

DEFAULT_RESTARTS = 3
SECONDS_TO_SAVE = 120
_SECONDS_AFTER_FAILURE = 3


@dataclass
class Supervisor:
    signals: Stop
    most_restarts: int = DEFAULT_RESTARTS
    failure: Failure | None = None
    kill_at: float = math.inf
    """When the nodes that have been asked to stop get no more time."""
    _restarts: Counter[str] = field(default_factory=Counter)

    @property
    def is_stopping(self) -> bool:
        return self.kill_at < math.inf

    def stop(self, seconds: float = SECONDS_TO_SAVE) -> None:
        self.kill_at = min(self.kill_at, time.monotonic() + seconds)

    def judge(self, folder: NodeFolder, status: int, error: str | None) -> tuple[bool, str | None]:
        """Whether to start the node again, and what to tell the user. A negative status is a signal's."""
        name = f"node {folder.id}"
        if status == Ending.DONE:
            return False, None
        if status == Ending.STRANDED:
            return False, f"{name}: {error}"
        if status >= 0 and status != Ending.INTERRUPTED:
            if not error:
                error = f"its process exited with status {status}"
                _mark_failed(folder, error)
            self.failure = self.failure or (Mistake if status == Ending.MISTAKE else Failure)(f"{name}: {error}")
            self.stop(_SECONDS_AFTER_FAILURE)
            return False, None
        if self.is_stopping or self.signals.is_requested:  # Ctrl-C reaches the nodes as soon as it reaches us.
            return False, None
        cause = error or (f"killed by {_signal_name(-status)}" if status < 0 else "stopped by a signal")
        self._restarts[folder.id] += 1
        if (count := self._restarts[folder.id]) <= self.most_restarts:
            return True, f"{name}: {cause}; restart {count} of {self.most_restarts}"
        _mark_failed(folder, f"{cause}, after {self.most_restarts} restarts")
        return False, f"{name}: {cause}; the run goes on without it"


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _mark_failed(folder: NodeFolder, error: str) -> None:
    with suppress(Failure):
        if (record := folder.read_record()) and record.status == "interrupted":
            folder.write_record(record.model_copy(update={"status": "failed", "error": error}))
