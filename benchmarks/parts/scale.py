"""Time and memory for a node, among 200 and among 20, on random graphs of degree 4.

The launcher and torch are a fixed cost, which flatters the larger graph, so each is also given without it:

- The steady time is from the last round of a node's first epoch to its last round of all, averaged over the nodes.
- The marginal memory is what a further node adds, from 20 to 200 nodes, against that from 5 to 20.
"""

from collections.abc import Iterator
from statistics import fmean, median

from jobs import PATIENT, ROUNDS_PER_EPOCH, launch, probe, regular_graph
from measuring import Bench, Row, Run, at_most

_LIMIT = 1.25


def measure(bench: Bench) -> Iterator[Row]:
    (least, small, large), epochs = ((5, 6, 8), 2) if bench.is_quick else ((5, 20, 200), 3)

    def timed(nodes: int, repeats: int) -> tuple[float, float]:
        words = launch(regular_graph(bench, nodes), probe("rounds.py"), epochs=epochs)
        runs = [bench.run(words) for _ in range(repeats)]
        return median(run.seconds for run in runs), median(_steady_epoch(run, epochs) for run in runs)

    def weighed(nodes: int) -> float:
        return bench.run(launch(regular_graph(bench, nodes), PATIENT, epochs=epochs), is_weighed=True).peak / 1e6

    def compared(what: str, unit: str, few: float, many: float, note: str = "") -> Row:
        figures = f"{many:.1f} {unit} among {large}; {few:.1f} {unit} among {small}{note}"
        return at_most(what, figures, many / few, _LIMIT)

    (few, few_epoch), (many, many_epoch) = timed(small, bench.short_repeats), timed(large, max(1, bench.repeats // 2))
    note = f" ({many:.1f} s and {few:.1f} s in all)"
    yield compared(f"time a node, whole command of {epochs} epochs", "ms", 1e3 * few / small, 1e3 * many / large, note)
    yield compared("steady time a node and epoch", "ms", 1e3 * few_epoch / small, 1e3 * many_epoch / large)

    base, few, many = map(weighed, (least, small, large))
    yield compared("peak PSS a node", "MB", few / small, many / large, f" ({many:,.0f} MB and {few:,.0f} MB in all)")
    yield compared("marginal PSS of a node", "MB", (few - base) / (small - least), (many - few) / (large - small))


def _steady_epoch(run: Run, epochs: int) -> float:
    notes = run.notes("rounds.jsonl")
    first, last = (
        fmean(note["at"] for note in notes if note["round"] == epoch * ROUNDS_PER_EPOCH) for epoch in (1, epochs)
    )
    return (last - first) / (epochs - 1)
