"""The commands that are measured, and the files that they need."""

import json
import sys
from pathlib import Path

from measuring import Bench, Run, Words, free_ports

HERE = Path(__file__).absolute().parent
BIN = Path(sys.executable).parent
FIG1, LINE4 = (HERE.parent / "topologies" / name for name in ("fig1.json", "line4.json"))
MNIST = HERE.parent / "node" / "data" / "mnist"
FLOWER = HERE.parent / ".venv" / "flower"
"""Where `make benchmark` installs it, apart from our own dependencies."""

EPOCHS, ROUNDS_PER_EPOCH = 30, 6
PATIENT = "link.timeout=600"
"""For a run that is stopped to be weighed."""
NO_FLOWER = "not run; `make benchmark` installs it"


def launch(topology: Path, *settings: str, epochs: int) -> Words:
    assignments = [f"--set={each}" for each in (f"training.epochs={epochs}", *settings)]
    return [BIN / "difffl-launch", topology, "--out", "run", *assignments]


def probe(name: str) -> str:
    """The setting that brings a file of probes/ into every node."""
    return f"training.schedule={HERE / 'probes' / name}:schedule"


def contenders(bench: Bench, epochs: int, *settings: str) -> dict[str, Words]:
    """The main job, three ways."""
    topology, epochs = (LINE4, 1) if bench.is_quick else (FIG1, epochs)
    arguments = [topology, MNIST, str(epochs)]
    commands = {
        "difffl": launch(topology, *settings, epochs=epochs),
        "gloo script": [sys.executable, HERE / "gloo_script.py", *arguments],
    }
    if (FLOWER / "flwr").is_dir() and not bench.is_quick:
        commands["Flower"] = ["env", f"PYTHONPATH={FLOWER}", sys.executable, HERE / "flower_script.py", *arguments]
    return commands


def accuracy(run: Run) -> float:
    result = run.folder / "run" / "result.json"
    return json.loads(result.read_text())["accuracy"] if result.exists() else float(run.output.split()[-1])


def regular_graph(bench: Bench, nodes: int) -> Path:
    file = bench.scratch / f"regular-{nodes}.json"
    if not file.exists():
        bench.run([BIN / "difffl", "topology", "random-regular", str(nodes), "--degree=4", "--out", file])
    return file


def wired_pair(bench: Bench, name: str, **sections: object) -> Path:
    """A topology of the nodes 0 and 1 on loopback. Their keys are in keys/ beside it."""
    file = bench.scratch / name / "pair.json"
    file.parent.mkdir()
    nodes = [{"id": id, "address": f"127.0.0.1:{port}"} for id, port in enumerate(free_ports(2))]
    file.write_text(json.dumps({"nodes": nodes, "edges": [[0, 1]]} | sections))
    bench.run([BIN / "difffl", "keys", file, "--out", file.parent / "keys"])
    return file
