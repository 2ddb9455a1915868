"""The CPU seconds of the main job's launch, over all its processes, by activity. There is no target."""

from collections.abc import Iterator

from jobs import EPOCHS, FIG1, LINE4, launch, probe
from measuring import CORES, Bench, Row, Run

Cpu = tuple[float, float]
"""Seconds in all, and those of them in the kernel."""


def last_notes(run: Run) -> list[dict]:
    """Each node's totals at the end of its last test."""
    return list({note["pid"]: note for note in run.notes("activities.jsonl")}.values())


def measure(bench: Bench) -> Iterator[Row]:
    topology, epochs = (LINE4, 1) if bench.is_quick else (FIG1, EPOCHS)
    run = bench.run(launch(topology, "training.threads=1", probe("activities.py"), epochs=epochs))
    nodes, everything = last_notes(run), (run.cpu, run.kernel)

    def summed(name: str) -> Cpu:
        return sum(node[name][0] for node in nodes), sum(node[name][1] for node in nodes)

    launcher_before, launcher = (max(node[name] for node in nodes) for name in ("launcher_before", "launcher"))
    sgd, testing, exchange = map(summed, ("sgd", "testing", "exchange"))
    loop = _less(summed("thread"), summed("thread_before"))
    activities = {
        "start-up: the launcher": launcher_before,
        "start-up: the nodes": summed("process_before"),
        "SGD": sgd,
        "testing": testing,
        "exchange: `Peer.exchange`": exchange,
        "exchange: the link's and ZeroMQ's threads": _less(summed("process"), summed("process_before"), loop),
        "the rest of the loop: checkpoints and metrics": _less(loop, sgd, testing, exchange),
        "the launcher, while nodes train": _less(launcher, launcher_before),
        "after the last test: saving, the report and the exit": _less(everything, summed("process"), launcher),
        "all": everything,
    }
    for name, (cpu, kernel) in activities.items():
        yield Row(name, f"{cpu:.2f} CPU s: {cpu - kernel:.2f} user, {kernel:.2f} kernel", f"{cpu / run.cpu:.1%}")
    yield Row("idle cores", f"{CORES * run.seconds - run.cpu:.2f} s, in {run.seconds:.2f} s on {CORES} cores")


def _less(whole: Cpu, *parts: Cpu) -> Cpu:
    return whole[0] - sum(part[0] for part in parts), whole[1] - sum(part[1] for part in parts)
