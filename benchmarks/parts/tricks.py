"""What each speed trick is worth: the time or the memory of a job without it, against that with it.

A trick is taken out of a copy of the source by replacing one piece of text. The copies run in turns, and the figure is
the median of the turns' ratios. A trick stays only if it is worth 3%.
"""

import compileall
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from jobs import FIG1, HERE, LINE4, PATIENT, launch, wired_pair
from measuring import Bench, Row, Words

_LEAST_GAIN = 1.03
_MAIN, _SHORT, _CNN, _EXCHANGE = "fig1, 10 epochs", "line4, 1 epoch", "cnn on line4, peak memory", "a 100 MB exchange"

TRICKS = {
    "long turns": (_MAIN, "launcher/backends/local/child.py", "_SCHED_SETATTR.get(platform.machine())", "0"),
    "oneDNN": (_MAIN, "node/learning/kernels.py", "if is_faster and", "if False and"),
    "BLAS sniffing": (_MAIN, "node/algorithm/vectors.py", "if not _HAS_OPENBLAS and", "if"),
    "PlainSGD": (_SHORT, "node/learning/optimizers.py", 'if name == "sgd" and', "if False and"),
    "the report's early start": (
        _SHORT,
        "launcher/report/background.py",
        "            started.append(_start())\n        yield",
        "            pass\n        yield",
    ),
    "sized test batches": (_CNN, "node/learning/evaluator.py", "room // max(task.sample_numbers, 1)", "_LARGEST_BATCH"),
    "reused memory": (_EXCHANGE, "node/common/arrays.py", "if size < LARGE_BYTES:", "if True:"),
}
"""For each, the job that it is for, its file, and the text to replace."""


def measure(bench: Bench) -> Iterator[Row]:
    whole = _copy(bench, "all")
    for job, cost in _jobs(bench).items():
        sources = {name: _copy(bench, name, *patch) for name, (its, *patch) in TRICKS.items() if its == job}
        turns = [
            {name: cost(["env", f"PYTHONPATH={source}"]) for name, source in ({"": whole} | sources).items()}
            for _ in range(bench.short_repeats)
        ]
        for name in sources:
            ratio = median(turn[name] / turn[""] for turn in turns)
            without, with_it = (median(turn[each] for turn in turns) for each in (name, ""))
            figures = f"{without:.4g} without, {with_it:.4g} with ({'MB' if job == _CNN else 's'})"
            yield Row(f"{name}: {job}", figures, f"{ratio:.3f}", f"≥ {_LEAST_GAIN}", ratio >= _LEAST_GAIN)


def _jobs(bench: Bench) -> dict[str, Callable[[Words], float]]:
    pair = wired_pair(bench, "pair", training={"epochs": 1, "rounds_per_epoch": 8})
    exchange = [sys.executable, HERE / "pairs/peer_pair.py", pair, "100"]
    cnn = launch(LINE4, "model=cnn", PATIENT, epochs=2)
    return {
        _MAIN: lambda start: bench.run([*start, *launch(FIG1, epochs=10)]).seconds,
        _SHORT: lambda start: bench.run([*start, *launch(LINE4, epochs=1)]).seconds,
        _CNN: lambda start: bench.run([*start, *cnn], is_weighed=True).peak / 1e6,
        _EXCHANGE: lambda start: median(json.loads(bench.run([*start, *exchange]).output)["seconds"]),
    }


def _copy(bench: Bench, name: str, file: str = "", old: str = "", new: str = "") -> Path:
    package = shutil.copytree(HERE.parent / "src/difffl", bench.scratch / name / "difffl")
    if file:
        text = (package / file).read_text()
        assert text.count(old) == 1, f"{file} has changed"
        (package / file).write_text(text.replace(old, new))
    compileall.compile_dir(package, quiet=1)
    return package.parent
