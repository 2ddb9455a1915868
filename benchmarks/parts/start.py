"""From the main job's command until the last of its nodes begins round 1, beside `import torch`.

The import is timed from its command to its end, without the exit. They run in turns, and the medians are compared.
"""

import sys
from collections.abc import Iterator
from statistics import median

from jobs import FIG1, LINE4, launch, probe
from measuring import Bench, Row, spread


def measure(bench: Bench) -> Iterator[Row]:
    imports, firsts, lasts = [], [], []
    for _ in range(bench.short_repeats):
        run = bench.run([sys.executable, "-c", "import time, torch; print(time.monotonic())"])
        imports.append(float(run.output) - run.started)
        run = bench.run(launch(LINE4 if bench.is_quick else FIG1, probe("rounds.py"), epochs=1))
        begun = [note["at"] - run.started for note in run.notes("rounds.jsonl") if note["round"] == 1]
        firsts.append(min(begun))
        lasts.append(max(begun))
    later = median(lasts) - median(imports)
    figures = f"last node {spread(lasts)}, first {median(firsts):.2f} s; `import torch` {spread(imports)}"
    yield Row("from the command to round 1, less `import torch`", figures, f"{later:+.2f} s", "≤ 1 s", later <= 1)
