"""Run folders that no node wrote, for sizes and faults that would be slow to come by."""

import json
import random
from pathlib import Path

from difffl.node.config.identity import shared_identity
from difffl.node.config.topology_file import parse_topology
from difffl.node.storage.folder import NodeFolder, write_topology
from difffl.node.storage.metrics import Line
from difffl.node.storage.record import Record


def write_run(folder, nodes, edges=None, *, reached=None, scores=None, has_copies=True, **sections):
    """A ring unless `edges` says otherwise. `scores(place, epoch)` gives a line's scores."""
    ids = [str(id) for id in (range(1, nodes + 1) if isinstance(nodes, int) else nodes)]
    edges = [[id, ids[at - 1]] for at, id in enumerate(ids)] if edges is None else edges
    topology = parse_topology({"nodes": ids, "edges": edges, "training": {"epochs": 4}} | sections, Path("net.json"))
    training, identity, chance = topology.training, shared_identity(topology), random.Random(0)
    reached = training.epochs if reached is None else reached
    scores = scores or (lambda place, epoch: {"accuracy": 0.9 - (0.3 + place % 4 / 20) / epoch, "loss": 1 / epoch})
    for place, id in enumerate(topology.running):
        own, others = NodeFolder(folder, id), topology.neighbours(id)
        own.path.mkdir(parents=True)
        weighed = others if topology.algorithm.strategy == "consensus" else [id, *others]
        liking = {each: chance.uniform(0.1, 1) for each in weighed}
        lines = []
        for epoch in range(1, reached + 1):
            if training.epoch_to_test(round := epoch * training.rounds_per_epoch):
                shares = {each: value ** (2 * epoch / training.epochs) for each, value in liking.items()}
                line = Line(
                    epoch=epoch,
                    round=round,
                    **scores(place, epoch),
                    bytes_sent=10**6 * epoch * len(others),
                    bytes_sent_to=dict.fromkeys(others, 10**6 * epoch),
                    weights={each: share / sum(shares.values()) for each, share in shares.items()},
                    missing={},
                    missed_rounds=0,
                    seconds={"training": epoch * (1 + place % 3), "exchanging": epoch * (3 - place % 3), "testing": 1},
                )
                lines.append(f"{line.model_dump_json()}\n")
        own.metrics.write_text("".join(lines), encoding="utf-8")
        record = Record(
            id=id,
            identity=identity,
            epochs=training.epochs,
            code_folder=".",
            status="finished" if reached == training.epochs else "interrupted",
            rounds=reached * training.rounds_per_epoch,
            samples=600,
            classes={place % 10: 400, (place + 3) % 10: 200} if topology.data.is_partitioned else None,
        )
        (own / "status.json").write_text(record.model_dump_json(), encoding="utf-8")
        if has_copies:
            write_topology(own.path, topology)
    write_topology(folder, topology)
    return folder


def amend(file, **changes):
    """Changes a status.json, or the last line of a metrics.jsonl."""
    *lines, last = file.read_text(encoding="utf-8").splitlines()
    file.write_text("\n".join([*lines, json.dumps(json.loads(last) | changes), ""]), encoding="utf-8")
