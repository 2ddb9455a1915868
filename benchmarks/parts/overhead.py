"""The share of the time that is neither SGD nor testing, for larger models on a line of 4 nodes.

Nodes share cores, so one's wait is mostly another's work, and a node's own clock cannot tell. Instead, the CPU seconds
of SGD and testing are set against all that the cores could have done: wall time × cores. So the exchange, checkpoints,
the launcher and every idle core count against us, and so does any other load on the machine.

It is given from the first node's first step to the exit, and for the whole command, in which start-up weighs more than
it would in 30 epochs.
"""

from collections.abc import Iterator

from jobs import LINE4, launch, probe
from measuring import CORES, Bench, Row

from parts.activities import last_notes

_EPOCHS = {"cnn": 10, "torchvision:resnet18": 1}
_LIMIT = 0.1


def measure(bench: Bench) -> Iterator[Row]:
    for model, epochs in ({"cnn": 1} if bench.is_quick else _EPOCHS).items():
        # The probe counts one thread's work.
        run = bench.run(launch(LINE4, f"model={model}", "training.threads=1", probe("activities.py"), epochs=epochs))
        nodes = last_notes(run)
        cores = min(CORES, len(nodes))
        sgd, testing = (sum(node[name][0] for node in nodes) for name in ("sgd", "testing"))
        start_up = min(node["began"] for node in nodes) - run.started
        for span, seconds in (("after start-up", run.seconds - start_up), ("whole command", run.seconds)):
            share = 1 - (sgd + testing) / (cores * seconds)
            what = f"{model}, {epochs} epoch{'s' * (epochs > 1)}, {span}: neither SGD nor testing"
            figures = f"{seconds:.1f} s on {cores} cores; SGD {sgd:.1f} and testing {testing:.1f} CPU s"
            yield Row(what, figures, f"{share:.1%}", f"< {_LIMIT:.0%}", share < _LIMIT)
