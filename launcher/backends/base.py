"""What all backends have in common: their interface, and what happens when a node's process ends."""

import math
import signal
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from difffl.node.config.identity import Identity
from difffl.node.config.topology import Topology
from difffl.node.errors import Failure, Mistake
from difffl.node.runtime.signals import Stop
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.record import Ending

DEFAULT_RESTARTS = 3
SECONDS_TO_SAVE = 120
_SECONDS_AFTER_FAILURE = 3
TURN_SECONDS = 0.2
SLOW_START_SECONDS = 90
"""How long nodes that each import torch for themselves may take to be all up."""


@dataclass(frozen=True)
class Run:
    """What a backend is to run, and where."""

    topology: Topology
    identity: Identity
    folder: Path


class Backend(ABC):
    """Starts the nodes of one run, keeps them going, and sees to it that their folders fill. It is cheap to make."""

    is_remote = False
    """Whether the nodes may have data that only they can see, and start slowly."""

    def __init__(self, signals: Stop, most_restarts: int = DEFAULT_RESTARTS) -> None:
        self.signals, self.most_restarts = signals, most_restarts
        self.failure: Failure | None = None
        """The error that ended the run, if one did."""
        self.kill_at = math.inf
        """When the nodes that have been asked to stop get no more time."""
        self._restarts: Counter[str] = Counter()

    def prepare(self, topology: Topology) -> None:  # noqa: B027
        """Slow work, and checks that can be made before anything is written. A run that is over needs none."""

    @abstractmethod
    def start(self, run: Run) -> AbstractContextManager[object]:
        """No node outlives the context."""

    @property
    @abstractmethod
    def active(self) -> Sequence[str]:
        """The nodes that have not ended for good."""

    @abstractmethod
    def tend(self, seconds: float) -> Iterator[str]:
        """Waits that long at most for something to happen, and yields what the user should know.

        It passes each node that has ended to `judge`, and once `is_stopping` asks the others to save and end.
        """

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
