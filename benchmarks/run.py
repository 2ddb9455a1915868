"""Measures difffl against its targets, and prints a Markdown table. Linux only; use a quiet machine.

Each file in parts/ says how it measures.
"""

import argparse
import platform
import sys
import tempfile
import time
from importlib.metadata import distributions, version
from pathlib import Path

import psutil
from jobs import FLOWER, LINE4, launch
from measuring import CORES, Bench, Failed, Row
from parts import activities, exchange, memory, overhead, scale, speed, start, tricks, ways

TARGETS = {
    "speed": speed.measure,
    "memory": memory.measure,
    "start": start.measure,
    "scale": scale.measure,
    "overhead": overhead.measure,
    "exchange": exchange.measure,
}
PARTS = TARGETS | {"ways": ways.measure, "profile": activities.measure, "tricks": tricks.measure}


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    versions = [f"{name} {version(name)}" for name in ("difffl", "torch", "pyzmq")]
    versions += [f"flwr {each.version}" for each in distributions(name="flwr", path=[str(FLOWER)])]
    return (
        f"{CORES} cores of {cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB, load {psutil.getloadavg()[0]:.1f}. "
        f"Linux {platform.release()}, Python {platform.python_version()}, {', '.join(versions)}."
    )


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="default: all but ways, profile and tricks")
    parser.add_argument("--repeats", type=int, default=2, metavar="N", help="of the long runs; short ones get 2N - 1")
    parser.add_argument("--quick", action="store_true", help="tiny sizes and no Flower, to try the harness")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    started, has_failed = time.monotonic(), False
    print(machine(), end="\n\n")
    show("part", "measure", "figures", "ratio", "target", "verdict")
    show(*["---"] * 6)
    for at, name in enumerate(options.only or TARGETS):
        with tempfile.TemporaryDirectory(prefix="difffl-benchmark-") as scratch:
            bench = Bench(Path(scratch), 1 if options.quick else options.repeats, options.quick)
            try:
                if at == 0 and not options.quick:
                    bench.run(launch(LINE4, epochs=1))  # Fills the disk cache, for every contender.
                for row in PARTS[name](bench):
                    show(name, *row.cells(is_judged=not options.quick))
            except Failed as failure:
                show(name, *Row("", "failed").cells(is_judged=False))
                print(failure, file=sys.stderr)
                has_failed = True
    print(f"\nThis took {time.monotonic() - started:.0f} s.")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
