"""The main job's peak PSS over all its processes, beside the gloo script's and Flower's.

Each runs for the same few epochs, which hold every kind of work that it does, and is not timed.
"""

from collections.abc import Iterator

from jobs import NO_FLOWER, PATIENT, contenders
from measuring import Bench, Row, at_most

_EPOCHS = 3
_SHARES = {"gloo script": 2 / 3, "Flower": 1 / 4}


def measure(bench: Bench) -> Iterator[Row]:
    commands = contenders(bench, _EPOCHS, PATIENT)
    peaks = {name: bench.run(words, is_weighed=True).peak / 1e6 for name, words in commands.items()}
    for rival, most in _SHARES.items():
        what = f"peak PSS to the end of epoch {1 if bench.is_quick else _EPOCHS}, difffl / {rival}"
        if rival not in peaks:
            yield Row(what, NO_FLOWER)
            continue
        figures = f"difffl {peaks['difffl']:,.0f} MB; {rival} {peaks[rival]:,.0f} MB"
        yield at_most(what, figures, peaks["difffl"] / peaks[rival], most)
