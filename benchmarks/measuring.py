"""Running commands, timing them and weighing them. It imports no torch, which would share pages with them."""

import json
import os
import resource
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

CORES = len(os.sched_getaffinity(0))
_PATIENCE_SECONDS = 900
_SAMPLE_SECONDS = 0.1

Words = Sequence[str | Path]


class Failed(Exception):
    """A command did not do its whole job, so its figures would mean nothing."""


@dataclass(frozen=True)
class Row:
    measure: str
    figures: str
    ratio: str = ""
    target: str = ""
    is_met: bool | None = None

    def cells(self, is_judged: bool) -> list[str]:
        verdict = {True: "met", False: "**missed**", None: ""}[self.is_met if is_judged else None]
        return [self.measure, self.figures, self.ratio, self.target, verdict]


def at_most(measure: str, figures: str, ratio: float, limit: float) -> Row:
    return Row(measure, figures, f"{ratio:.2f}", f"≤ {limit:.3g}", ratio <= limit)


def spread(seconds: Sequence[float]) -> str:
    middle, least, most = (f"{pick(seconds):.{3 if min(seconds) < 1 else 2}f}" for pick in (median, min, max))
    return f"{middle} s ({least} to {most})" if len(seconds) > 1 else f"{middle} s"


@dataclass(frozen=True)
class Run:
    folder: Path
    started: float
    """By time.monotonic, which is one clock for all processes."""
    seconds: float
    cpu: float
    kernel: float
    """The part of `cpu` that was spent there."""
    peak: int
    output: str

    def notes(self, name: str) -> list[dict]:
        """What a probe wrote."""
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]


@dataclass(frozen=True)
class Bench:
    scratch: Path
    repeats: int
    is_quick: bool

    @property
    def short_repeats(self) -> int:
        return 2 * self.repeats - 1

    def run(self, *commands: Words, is_weighed: bool = False) -> Run:
        """Runs the commands side by side in a new folder. Weighing is of the first, and spoils the time."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
        with ExitStack() as stack:
            processes = [stack.enter_context(_started(words, folder)) for words in commands]
            peak = _peak_pss(processes[0]) if is_weighed else 0
            for words, process in zip(commands, processes, strict=True):
                if status := process.wait():
                    errors = (folder / "stderr").read_text()[-4000:]
                    raise Failed(f"{shlex.join(map(str, words))} ended with {status}:\n{errors}")
            seconds, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        _require_every_round(folder)
        user, kernel = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
        return Run(folder, started, seconds, user + kernel, kernel, peak, (folder / "stdout").read_text())


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _started(words: Words, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    with (folder / "stdout").open("a") as out, (folder / "stderr").open("a") as err:
        process = subprocess.Popen(
            words, cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
        )
    # Not wait's own timeout, with which it polls, and is up to 50 ms late.
    watchdog = threading.Timer(_PATIENCE_SECONDS, _signal_group, (process, signal.SIGKILL))
    watchdog.start()
    try:
        yield process
    finally:
        watchdog.cancel()
        if process.returncode != 0:
            _signal_group(process, signal.SIGKILL)
            process.wait()


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _peak_pss(process: subprocess.Popen[bytes]) -> int:
    """All processes are stopped for each sample, so that it is of one moment. They run for as long as it took."""
    peak, leader = 0, psutil.Process(process.pid)
    while process.poll() is None:
        stopped = time.monotonic()
        _signal_group(process, signal.SIGSTOP)
        peak = max(peak, sum(map(_pss, (leader, *leader.children(recursive=True)))))
        _signal_group(process, signal.SIGCONT)
        time.sleep(max(_SAMPLE_SECONDS, time.monotonic() - stopped))
    return peak


def _pss(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:
        return 0


def _require_every_round(folder: Path) -> None:
    """A node that went on without a neighbour did less work, and still ends with status 0."""
    for metrics in folder.glob("run/nodes/*/metrics.jsonl"):
        if missed := json.loads(metrics.read_text().splitlines()[-1])["missed_rounds"]:
            raise Failed(f"node {metrics.parent.name} missed a neighbour in {missed} rounds")
