"""From a node's contribution to the snapshot that its neighbours get, and back."""

from dataclasses import replace
from math import ceil

import numpy as np
import torch

from difffl.node.aggregation.shared_state import SharedState
from difffl.node.algorithm.weights import Contribution
from difffl.node.common.seeds import generator
from difffl.node.config.topology import Topology
from difffl.node.errors import Diverged
from difffl.node.link.protocol.codecs import CODECS
from difffl.node.link.protocol.layout import Layout
from difffl.node.link.protocol.messages import Snapshot, is_sound

_ONE_DELTA_IN = 32
_LEAST_DELTAS = 1024
"""Fewer coordinates would give poor angles, and save next to nothing."""


def layout_of(topology: Topology, state: SharedState, needs_delta: bool) -> Layout:
    codec, trainable = CODECS[topology.link.codec], state.trainable_count
    deltas = min(trainable, max(ceil(trainable / _ONE_DELTA_IN), _LEAST_DELTAS)) if codec else trainable
    dtype = torch.empty(0, dtype=state.dtype).numpy().dtype
    return Layout(dtype, trainable, state.count - trainable, deltas if needs_delta else 0, codec)


def as_sent(snapshot: Snapshot, previous: Snapshot | None, layout: Layout, seed: int) -> Snapshot:
    """What the neighbours will hold of a snapshot with all of δ. With a codec, ψ̂ and a sample of δ."""
    psi, delta = np.split(snapshot.numbers, [layout.trainable + layout.buffers])
    if 0 < layout.delta < len(delta):
        numbers = np.concatenate([psi, delta[_coordinates(layout, seed, snapshot.round)]])
    else:
        numbers = snapshot.numbers[: layout.count]
    if not (layout.codec and previous):
        return replace(snapshot, numbers=numbers)
    assert previous.round == snapshot.round - 1
    change = layout.change(previous.numbers, numbers)
    sent = replace(snapshot, numbers=layout.changed(previous.numbers, change), change=change)
    require_sound(sent)
    return sent


def contribution(node: str, snapshot: Snapshot, layout: Layout) -> Contribution:
    numbers, end = torch.from_numpy(snapshot.numbers), layout.trainable + layout.buffers
    return Contribution(node, snapshot.samples, snapshot.step_size, numbers[:end], numbers[end:])


def require_sound(snapshot: Snapshot) -> None:
    if not is_sound(snapshot.numbers):
        hint = f"try a smaller step size than {snapshot.step_size:g} (training.step_size)"
        raise Diverged(f"training diverged in round {snapshot.round}: the model is no longer finite; {hint}")


def _coordinates(layout: Layout, seed: int, round: int) -> np.ndarray:
    """The same at every node: one from each of so many equal stretches, which needs no shuffle of them all."""
    bounds = np.arange(layout.delta + 1, dtype=np.int64) * layout.trainable // layout.delta
    rng = generator("delta", seed, round).random_sample(layout.delta)
    coordinates: np.ndarray = bounds[:-1] + (rng * np.diff(bounds)).astype(np.int64)
    return coordinates
