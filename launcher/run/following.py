"""Reads what the nodes add to their folders while they run."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from difffl.launcher.run.results import Epoch, mean_of
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.metrics import Line, parse_lines


class Tail:
    """The whole lines that a file has gained. A file that was replaced is read again from its start."""

    def __init__(self, path: Path) -> None:
        self._path, self._inode, self._offset = path, 0, 0

    def read(self) -> bytes:
        try:
            stat = self._path.stat()
            if stat.st_ino != self._inode or stat.st_size < self._offset:
                self._inode, self._offset = stat.st_ino, 0
            if stat.st_size == self._offset:
                return b""
            with self._path.open("rb") as file:
                file.seek(self._offset)
                fresh = file.read()
        except OSError:
            return b""
        whole = fresh[: fresh.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole


class Follower:
    """Turns what the nodes write into log lines and epochs to show."""

    def __init__(self, run: Path, ids: Sequence[str], start_seconds: float = 0) -> None:
        """For `start_seconds`, or until the first epoch, it is no news that nodes wait for each other."""
        self._started_by = time.monotonic() + start_seconds
        self._metrics = {id: Tail(NodeFolder(run, id).metrics) for id in ids}
        self._logs = {id: Tail(NodeFolder(run, id).log) for id in ids}
        self._unshown: dict[int, dict[str, Line]] = {}
        self._shown = 0
        self.reached = dict.fromkeys(ids, 0)
        """The last epoch that each node has tested."""
        for log in self._logs.values():
            log.read()  # An earlier run's.

    def log_lines(self) -> Iterator[str]:
        for id, log in self._logs.items():
            for line in log.read().decode(errors="replace").splitlines():
                text = line.partition(" ")[2]
                if not (text.startswith("waiting for") and time.monotonic() < self._started_by):
                    yield f"node {id}: {text}"

    def epochs(self, active: Sequence[str]) -> Iterator[Epoch]:
        """Each epoch once, when all the `active` nodes are past it."""
        for id, tail in self._metrics.items():
            for line in parse_lines(tail.read()):
                self.reached[id] = line.epoch
                if line.epoch > self._shown:
                    self._unshown.setdefault(line.epoch, {})[id] = line
        passed = min((self.reached[id] for id in active), default=max(self.reached.values()))
        for epoch in sorted(each for each in self._unshown if each <= passed):
            self._shown, self._started_by = epoch, 0
            yield mean_of(list(self._unshown.pop(epoch).values()))
