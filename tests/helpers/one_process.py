"""A whole network in one process: the real Aggregator, with a small model on MNIST at 7 by 7 pixels."""

from functools import cache

import numpy as np
import torch
from support import REPOSITORY

from difffl.node.aggregation.building import build_aggregator
from difffl.node.config.topology_file import parse_topology
from difffl.node.data.formats.idx import idx_files, idx_pool
from difffl.node.data.mnist import FOLDER
from difffl.node.data.partitions import partition

PIXELS, HIDDEN, CLASSES = 49, 32, 10
FIRST_WEIGHTS = 0.16


@cache
def mnist():
    pool = idx_pool(idx_files(FOLDER))
    images, labels = pool.take(np.arange(20_000)).tensors
    inputs = torch.nn.functional.avg_pool2d(images, 4).flatten(1).numpy()
    return (inputs[:16_000], labels[:16_000].numpy()), (inputs[16_000:], labels[16_000:].numpy())


class Model(torch.nn.Module):
    """One hidden layer. Its steps are written in numpy, which is ten times as fast as autograd at this size."""

    def __init__(self, seed):
        super().__init__()
        sizes = [PIXELS * HIDDEN, HIDDEN, HIDDEN * CLASSES, CLASSES]
        numbers = np.random.default_rng(seed).uniform(-FIRST_WEIGHTS, FIRST_WEIGHTS, sum(sizes)).astype(np.float32)
        self.numbers = torch.nn.Parameter(torch.from_numpy(numbers))
        first, first_bias, second, second_bias = np.split(numbers, np.cumsum(sizes)[:-1])
        self.layers = first.reshape(PIXELS, HIDDEN), first_bias, second.reshape(HIDDEN, CLASSES), second_bias

    def forward(self, inputs):
        first, first_bias, second, second_bias = self.layers
        hidden = np.maximum(inputs @ first + first_bias, 0)
        return hidden, hidden @ second + second_bias

    def step(self, inputs, labels, step_size):
        hidden, logits = self.forward(inputs)
        error = np.exp(logits - logits.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        error *= step_size / len(labels)
        inner = error @ self.layers[2].T * (hidden > 0)
        changes = inputs.T @ inner, inner.sum(0), hidden.T @ error, error.sum(0)
        for layer, change in zip(self.layers, changes, strict=True):
            layer -= change


def as_released(node):
    """What release 1 kept of a node: nothing of the guard's."""
    return {key: value for key, value in node.state_dict().items() if key != "guard"}


def accuracy(document, *, cut=(), healed_in=0, upgraded_in=None):
    """The honest nodes' mean at the end.

    Before the round `healed_in`, the nodes of `cut` hear only each other. In the round `upgraded_in`, all continue
    from checkpoints of release 1.
    """
    topology = parse_topology(document, REPOSITORY / "experiments/beyond/net.json")
    training, ((inputs, labels), (test_inputs, test_labels)) = topology.training, mnist()
    shards, rng = partition(topology, labels), np.random.default_rng(topology.seed)
    torch.manual_seed(topology.seed)
    models = {id: Model([topology.seed, at * (training.init == "independent")]) for at, id in enumerate(shards)}
    nodes = {id: build_aggregator(topology, id, models[id], len(shards[id])) for id in shards}
    published = {}
    for round in range(1, training.rounds + 1):
        adapted = {}
        if round == upgraded_in:
            for id, old in nodes.items():
                nodes[id] = build_aggregator(topology, id, models[id], len(shards[id]))
                nodes[id].load_state_dict(as_released(old))
        for id, node in nodes.items():
            node.begin()
            steps = training.local_steps or -(-len(shards[id]) // (training.batch_size * training.rounds_per_epoch))
            is_whole = len(shards[id]) <= training.batch_size
            for batch in [shards[id]] * steps if is_whole else rng.choice(shards[id], (steps, training.batch_size)):
                models[id].step(inputs[batch], labels[batch], topology.step_size(id))
                node.steps.after_step(1 / steps)
            adapted[id] = node.adapted(round, topology.step_size(id), published.get(id))
            published[id] = node.to_publish(adapted[id], published.get(id))
        for id, node in nodes.items():
            heard = [each for each in topology.neighbours(id) if round >= healed_in or (each in cut) == (id in cut)]
            node.combine(adapted[id], {each: published[each] for each in heard})
    honest = [model for id, model in models.items() if id not in (topology.algorithm.liars or ())]
    return np.mean([model(test_inputs)[1].argmax(1) == test_labels for model in honest])
