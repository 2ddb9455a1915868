"""Two processes that do the same thing at the same time, round after round."""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_FORK = multiprocessing.get_context("fork")
_PATIENCE_SECONDS = 120


class Meter:
    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []
        self._barrier, self._baseline = _FORK.Barrier(2, timeout=_PATIENCE_SECONDS), 0

    def take_baseline(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        self._baseline = _peak_rss()

    @property
    def peak(self) -> int:
        return _peak_rss() - self._baseline

    @contextmanager
    def round(self) -> Iterator[None]:
        self._barrier.wait()
        started = time.monotonic()
        yield
        self.spans.append((started, time.monotonic()))
        self._barrier.wait()  # What comes next must not take a core from the slower one.


def run_pair(work: Callable[[int, Meter], None]) -> None:
    """Runs `work` as sides 0 and 1. Prints the seconds of each round but the first, and the larger peak."""
    meter, results = Meter(), _FORK.SimpleQueue()

    def side(index: int) -> None:
        work(index, meter)
        results.put((meter.spans, meter.peak))

    processes = [_FORK.Process(target=side, args=(index,)) for index in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            for each in processes:
                each.kill()
            sys.exit("one of the pair failed")
    spans, peaks = zip(results.get(), results.get(), strict=True)
    seconds = [max(one[1], other[1]) - min(one[0], other[0]) for one, other in zip(*spans, strict=True)]
    print(json.dumps({"seconds": seconds[1:], "peak": max(peaks)}))


def _peak_rss() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
