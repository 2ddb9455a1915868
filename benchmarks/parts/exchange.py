"""A 100 MB model between two processes on loopback, over TCP with CURVE, beside bare pyzmq with the same bytes.

The time is from a barrier until both are done: the median of a few rounds, without the first. Ours is the whole of
`peer.exchange()`, with the snapshot, the weights and the sum. The bare transfer is tried with several sizes of chunk,
and its best counts.

Memory is the larger of the two peaks of RSS, above a baseline that holds torch and the model.
"""

import json
import sys
from collections.abc import Iterator
from statistics import median

from jobs import HERE, wired_pair
from measuring import Bench, Row, at_most, free_ports, spread

_MODELS_IN_A_SNAPSHOT = {"adaptive": 2, "constant": 1}
_SNAPSHOTS_NEEDED = 3
"""Our own, the neighbour's, and our previous one, which the neighbour may still lack."""
_ALLOWANCE = 0.25
"""In models, for sockets' buffers and for code that is paged in."""
_CHUNKS = (2**17, 2**19, 2**21)
_LIMIT = 1.3


def measure(bench: Bench) -> Iterator[Row]:
    megabytes, rounds = 5 if bench.is_quick else 100, 1 + bench.short_repeats

    def pair(script: str, *arguments: object) -> dict:
        return json.loads(bench.run([sys.executable, HERE / "pairs" / script, *map(str, arguments)]).output)

    for weights, models in _MODELS_IN_A_SNAPSHOT.items():
        training = {"epochs": 1, "rounds_per_epoch": rounds}
        topology = wired_pair(bench, weights, algorithm={"weights": weights}, training=training)
        ours = pair("peer_pair.py", topology, megabytes)
        bare = {chunk: pair("zmq_pair.py", models * megabytes, chunk, rounds, *free_ports(2)) for chunk in _CHUNKS}
        chunk = min(bare, key=lambda chunk: median(bare[chunk]["seconds"]))
        best = bare[chunk]["seconds"]
        what = f"{megabytes} MB model, {weights} weights"
        figures = f"difffl {spread(ours['seconds'])}; pyzmq {spread(best)}, in chunks of {chunk // 1024} KiB"
        yield at_most(f"{what}: an exchange / pyzmq", figures, median(ours["seconds"]) / median(best), _LIMIT)
        # δ is measured from a copy of the model as the round began.
        needed = _SNAPSHOTS_NEEDED * models + (weights == "adaptive")
        figures = f"{ours['peak'] / 1e6:,.0f} MB beside the model; the job needs {needed * megabytes:,} MB"
        yield at_most(f"{what}: peak memory / model", figures, ours["peak"] / 1e6 / megabytes, needed + _ALLOWANCE)
