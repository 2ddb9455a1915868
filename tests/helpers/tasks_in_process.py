"""A node's task, built and tested in the test's own process."""

import sys
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from difffl.node.config.topology_file import parse_topology
from difffl.node.data.sources import Source
from difffl.node.learning.dry_run import build_task
from difffl.node.learning.evaluator import Evaluator
from difffl.node.learning.learner import Learner

given = sys.modules[__name__]


def _named(name, value):
    if isinstance(value, str):
        return value
    setattr(given, name, value)
    return f"{__name__}:{name}"


class Alone:
    """One node. `model`, `loss` and `metrics` are objects, or text as in a file."""

    def __init__(self, model, train, test=None, loss="cross_entropy", metrics=(), data=None, **training):
        train = TensorDataset(*train) if isinstance(train, tuple) else train
        test = train if test is None else TensorDataset(*test) if isinstance(test, tuple) else test
        training |= {
            "loss": _named("loss", loss),
            "metrics": [_named(f"metric_{at}", each) for at, each in enumerate(metrics)],
        }
        document = {
            "nodes": ["a"],
            "edges": [],
            "model": _named("model", model if isinstance(model, str) else lambda: model),
            "data": {"source": _named("data", lambda node: (train, test))} | (data or {}),
            "training": training,
        }
        self.topology = parse_topology(document, Path(__file__).with_name("net.json"))
        self.task = build_task(self.topology, "a", Source(self.topology))
        self.learner = Learner(self.task, self.topology.training, self.topology.step_size("a"), self.topology.seed, "a")

    def train(self, rounds=1):
        done = self.learner.progress[0]
        for round in range(done + 1, done + rounds + 1):
            list(self.learner.adapt(round))
        return self

    def scores(self):
        return Evaluator(self.task, self.topology.training, self.topology.seed).test(lambda: None)

    def outputs(self, inputs):
        with torch.no_grad():
            return self.task.model.eval()(inputs)
