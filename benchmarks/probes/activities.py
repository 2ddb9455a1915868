"""A constant `training.schedule` whose import makes a node count its CPU seconds, and note them after each test.

Each count is a pair: seconds in all, and those of them in the kernel, which Linux only samples.
"""

import json
import os
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from difffl.node.learning.evaluator import Evaluator
from difffl.node.learning.learner import Learner
from difffl.node.peer import Peer

_OVER = object()

_counts = {name: [0.0, 0.0] for name in ("sgd", "testing", "exchange")}
_start: dict[str, object] = {}


def schedule(round: int, rounds: int) -> float:
    return 1.0


def _thread() -> tuple[float, float]:
    return time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_stime


def _clocks() -> dict[str, tuple[float, float]]:
    fields = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()
    user, kernel = (int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in fields[11:13])
    process = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_stime
    return {"thread": _thread(), "process": process, "launcher": (user + kernel, kernel)}


def _counted(activity: str, sign: int, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    before = _thread()
    result = function(*arguments, **named)
    after = _thread()
    _counts[activity][0] += sign * (after[0] - before[0])
    _counts[activity][1] += sign * (after[1] - before[1])
    return result


def _adapt(adapt: Callable[..., Iterator[None]], *arguments: Any, **named: Any) -> Iterator[None]:
    if not _start:
        _start.update({f"{name}_before": clock for name, clock in _clocks().items()}, began=time.monotonic())
    steps = _counted("sgd", 1, adapt, *arguments, **named)
    while (step := _counted("sgd", 1, next, steps, _OVER)) is not _OVER:
        yield step


def _test(
    test: Callable[..., Any], evaluator: Evaluator, pause: Callable[[], None], *arguments: Any, **named: Any
) -> Any:
    # A checkpoint may be written in a pause, and is no testing.
    scores = _counted("testing", 1, test, evaluator, partial(_counted, "testing", -1, pause), *arguments, **named)
    with Path("activities.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid()} | _start | _counts | _clocks()) + "\n")
    return scores


def _surround(owner: type, name: str, around: Callable[..., Any]) -> None:
    # The launcher imports this file, and then each node does again.
    method = getattr(owner, name)
    method = getattr(method, "unprobed", method)

    def probed(*arguments: Any, **named: Any) -> Any:
        return around(method, *arguments, **named)

    probed.unprobed = method
    setattr(owner, name, probed)


_surround(Learner, "adapt", _adapt)
_surround(Evaluator, "test", _test)
_surround(Peer, "exchange", partial(_counted, "exchange", 1))
