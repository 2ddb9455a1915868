"""A local backend run by a fresh process, since a script or a notebook can neither be forked safely nor imported again.

The run goes to that process's standard input, and reports come back as lines of JSON. A file that appears asks it to
stop: Windows cannot poll a pipe before Python 3.12, and a thread that read one would rule out forking.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, Queue
from typing import IO

import cloudpickle
from pydantic import BaseModel

from difffl.launcher.backends.base import SECONDS_TO_SAVE, TURN_SECONDS, Backend, Run
from difffl.launcher.backends.local.backend import LocalBackend
from difffl.node.errors import Failure, Mistake, explanation
from difffl.node.runtime.process import prepare_process
from difffl.node.runtime.signals import Stop


class _Report(BaseModel):
    """What the worker says after each turn."""

    active: list[str] = []
    news: list[str] = []
    error: str | None = None
    is_mistake: bool = False


class WorkerBackend(Backend):
    """The caller's side of that process."""

    @property
    def active(self) -> Sequence[str]:
        return self._active

    @contextmanager
    def start(self, run: Run) -> Iterator[None]:
        self._active = run.topology.running
        self._reports: Queue[_Report] = Queue()
        self._stop_file = Path(tempfile.gettempdir(), f"difffl-stop-{secrets.token_hex(16)}")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(each or "." for each in sys.path)}
        command = [sys.executable, "-c", f"import {__name__} as worker; worker.serve()"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
            assert process.stdin
            threading.Thread(target=self._read, args=[process.stdout], daemon=True).start()
            try:
                cloudpickle.dump((run, self._stop_file), process.stdin)
                process.stdin.close()
                yield
            finally:
                process.kill()
                self._stop_file.unlink(missing_ok=True)

    def tend(self, seconds: float) -> Iterator[str]:
        with suppress(Empty):
            report = self._reports.get(timeout=seconds)
            self._active = report.active
            if report.error:
                self.failure = (Mistake if report.is_mistake else Failure)(report.error)
            yield from report.news

    def stop(self, seconds: float = SECONDS_TO_SAVE) -> None:
        self._stop_file.touch()

    def _read(self, lines: IO[bytes]) -> None:
        with suppress(ValueError):  # Closed by the other thread.
            for line in lines:
                self._reports.put(_Report.model_validate_json(line))
        self._reports.put(_Report(error="the process that ran the nodes has died"))


def serve() -> None:
    stop = Stop()
    signal.signal(signal.SIGINT, lambda *_: stop.request())  # The caller gets Ctrl-C too, and ends this process.
    reports = os.dup(1)
    os.dup2(2, 1)

    def send(report: _Report) -> None:
        try:
            with os.fdopen(reports, "wb", closefd=False) as pipe:
                pipe.write(f"{report.model_dump_json()}\n".encode())
        except OSError:
            os._exit(1)  # The caller has died. The nodes see that we have too, save their work and end.

    try:
        run, stop_file = cloudpickle.load(sys.stdin.buffer)
        for report in _run_backend(run, stop_file, stop):
            send(report)
    except Exception as error:
        send(_Report(error=explanation(error), is_mistake=isinstance(error, Mistake)))
    else:
        send(_Report())


def _run_backend(run: Run, stop_file: Path, stop: Stop) -> Iterator[_Report]:
    prepare_process(run.topology.training.threads or 1)
    backend = LocalBackend(stop)
    backend.prepare(run.topology)
    with backend.start(run):
        while backend.active:
            if stop_file.exists():
                backend.stop()
            news = list(backend.tend(TURN_SECONDS))
            # Never without an active node, since the caller would not wait for the last word.
            yield _Report(active=list(backend.active) or run.topology.running, news=news)
    if backend.failure:
        raise backend.failure
