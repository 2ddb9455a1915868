"""The whole command of each way in, on a small input and a large one. There is no target.

Each runs once, except `--help`. The ratio is large / small.
"""

import sys
from collections.abc import Iterator

from jobs import BIN, EPOCHS, FIG1, LINE4, launch, regular_graph, wired_pair
from measuring import Bench, Row, Run, spread


def measure(bench: Bench) -> Iterator[Row]:
    large, epochs, nodes = (LINE4, 2, 100) if bench.is_quick else (FIG1, EPOCHS, 10_000)
    jobs, names = [(LINE4, 1), (large, epochs)], ("line4.json, 1 epoch", f"{large.name}, {epochs} epochs")

    for command in ("difffl", "difffl-launch", "difffl-node"):
        yield Row(f"`{command} --help`", spread([bench.run([BIN / command, "--help"]).seconds for _ in range(5)]))

    launched = [bench.run(launch(file, epochs=count)) for file, count in jobs]
    yield _row("`difffl-launch`", names, launched)

    script = "import difffl, sys; difffl.launch(sys.argv[1], settings={'training.epochs': int(sys.argv[2])}, out='run')"
    called = [bench.run([sys.executable, "-c", script, file, str(count)]) for file, count in jobs]
    yield _row("`difffl.launch`", names, called)

    by_hand = [_by_hand(bench, count) for count in (1, epochs)]
    yield _row("`difffl-node`, two on loopback", ("1 epoch", f"{epochs} epochs"), by_hand)

    checked = [bench.run([BIN / "difffl", "check", file]) for file in (FIG1, regular_graph(bench, nodes))]
    yield _row("`difffl check`", (FIG1.name, f"{nodes:,} nodes of degree 4"), checked)

    yield _row(
        "`difffl report`", names, [bench.run([BIN / "difffl", "report", run.folder / "run"]) for run in launched]
    )


def _by_hand(bench: Bench, epochs: int) -> Run:
    # Each would otherwise take all the cores, as on a device of its own.
    file = wired_pair(bench, f"pair-{epochs}", training={"epochs": epochs, "threads": 1})
    node = [BIN / "difffl-node", file, "--out", "run"]
    return bench.run(*([*node, "--id", id, "--key", file.parent / "keys" / f"{id}.key"] for id in "01"))


def _row(what: str, names: tuple[str, str], runs: list[Run]) -> Row:
    figures = "; ".join(f"{name}: {run.seconds:.2f} s" for name, run in zip(names, runs, strict=True))
    return Row(what, figures, f"{runs[1].seconds / runs[0].seconds:.2f}")
