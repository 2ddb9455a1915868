"""The main job's whole command, from start to exit, beside the gloo script and Flower.

They run in turns, so that a machine's changing speed falls on all alike. The ratio is of the medians.
"""

from collections.abc import Iterator
from statistics import median

from jobs import EPOCHS, NO_FLOWER, accuracy, contenders
from measuring import Bench, Row, spread

_TIMES_AS_FAST = {"gloo script": 2, "Flower": 3}


def measure(bench: Bench) -> Iterator[Row]:
    commands = contenders(bench, EPOCHS)
    turns = [{name: bench.run(words) for name, words in commands.items()} for _ in range(bench.repeats)]
    seconds = {name: [turn[name].seconds for turn in turns] for name in commands}
    figures = {name: f"{name} {spread(seconds[name])}, accuracy {accuracy(turns[0][name]):.1%}" for name in commands}
    for rival, least in _TIMES_AS_FAST.items():
        what = f"the whole command, {rival} / difffl"
        if rival not in commands:
            yield Row(what, NO_FLOWER)
            continue
        ratio = median(seconds[rival]) / median(seconds["difffl"])
        yield Row(what, f"{figures['difffl']}; {figures[rival]}", f"{ratio:.2f}", f"≥ {least}", ratio >= least)
