"""Nodes as containers. Docker starts and restarts them, so this backend only keeps count.

Each node calls in on a socket in the control volume, says who it is, and later says how it ended. A line that
closes without that is a death. A node ends when its line closes or has anything to read.
"""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from difffl.launcher.backends.base import Backend, Run
from difffl.launcher.backends.bundle import note_code_folder
from difffl.launcher.compose.places import SOCKET
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.record import Ending

WELCOME = b"welcome"
_SECONDS_TO_RETURN = 60
_SECONDS_TO_SAY_ID = 5


class ComposeBackend(Backend):
    """Keeps count of the nodes that Docker starts."""

    is_remote = True

    @property
    def active(self) -> Sequence[str]:
        return [*self._lines, *self._expected_by]

    @contextmanager
    def start(self, run: Run) -> Iterator[None]:
        self._folders = {id: NodeFolder(run.folder, id) for id in run.topology.running}
        self._lines: dict[str, Connection] = {}
        self._told: set[str] = set()
        self._expected_by = dict.fromkeys(self._folders, time.monotonic() + run.topology.link.join_timeout)
        Path(SOCKET).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as self._listener:
            self._listener.bind(str(SOCKET))
            Path(SOCKET).chmod(0o666)
            self._listener.listen(len(self._folders))
            try:
                yield
            finally:
                for line in self._lines.values():
                    line.close()
                for folder in self._folders.values():
                    # Only the way from the run folder to the code is the same here as on the host.
                    note_code_folder(folder, os.path.relpath(run.topology.folder, run.folder))

    def tend(self, seconds: float) -> Iterator[str]:
        ready = wait([self._listener, *self._lines.values()], seconds)
        for id in [id for id, line in self._lines.items() if line in ready]:
            if news := self._node_ended(id):
                yield news
        if self._listener in ready:
            self._accept()
        for id in [id for id, deadline in self._expected_by.items() if time.monotonic() > deadline]:
            del self._expected_by[id]
            yield f"node {id}: its container is not running; the run goes on without it"
        if self.is_stopping:
            self._stop_all()

    def _accept(self) -> None:
        line = Connection(self._listener.accept()[0].detach())
        with suppress(EOFError, OSError):
            id = line.recv_bytes().decode() if line.poll(_SECONDS_TO_SAY_ID) else None
            if id in self._folders and id not in self._lines and not self.is_stopping:
                line.send_bytes(WELCOME)
                self._lines[id] = line
                self._expected_by.pop(id, None)
                return
        line.close()

    def _node_ended(self, id: str) -> str | None:
        with self._lines.pop(id) as line:
            try:
                last_words = line.recv_bytes()
                status, error = last_words[0], last_words[1:].decode()
            except (EOFError, OSError):
                status, error = -1, "its process died"
        news: str | None
        if status == Ending.INTERRUPTED and not self.is_stopping:
            # `docker compose stop` tells the nodes before it tells us, so this is no fault.
            again, news = True, f"node {id}: stopped"
        else:
            again, news = self.judge(self._folders[id], status, error)
        if again:
            self._expected_by[id] = time.monotonic() + _SECONDS_TO_RETURN
        return news

    def _stop_all(self) -> None:
        self._expected_by.clear()
        for id, line in list(self._lines.items()):
            if time.monotonic() > self.kill_at:
                self._lines.pop(id).close()
            elif id not in self._told:
                self._told.add(id)
                with suppress(OSError):
                    line.send_bytes(b"stop")
