"""From a node's contribution to the snapshot that its neighbours get, and back."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np
import torch

from difffl.node.aggregation.shared_state import SharedState
from difffl.node.algorithm.weights import Contribution
from difffl.node.common.seeds import generator
from difffl.node.errors import Diverged
from difffl.node.link.protocol.codecs import Codec
from difffl.node.link.protocol.layout import Layout
from difffl.node.link.protocol.messages import Snapshot, is_sound

_ONE_DELTA_IN = 32
_LEAST_DELTAS = 1024
"""Fewer coordinates would give poor angles, and save next to nothing."""


def layout_of(state: SharedState, codec: Codec | None, needs_delta: bool, vectors: Sequence[str]) -> Layout:
    trainable = state.trainable_count
    deltas = min(trainable, max(ceil(trainable / _ONE_DELTA_IN), _LEAST_DELTAS)) if codec else trainable
    dtype = torch.empty(0, dtype=state.dtype).numpy().dtype
    return Layout(dtype, trainable, state.count - trainable, deltas if needs_delta else 0, codec, tuple(vectors))


def as_sent(snapshot: Snapshot, previous: Snapshot | None, layout: Layout, seed: int) -> Snapshot:
    """What the neighbours will hold of a snapshot with all of δ. With a codec, ψ̂ and a sample of δ."""
    psi, delta = np.split(snapshot.numbers, [layout.delta_start])
    if 0 < layout.delta < len(delta):
        numbers = np.concatenate([psi, delta[_coordinates(layout, seed, snapshot.round)]])
    else:
        numbers = snapshot.numbers[: layout.count]
    if not (layout.codec and previous and previous.roles == snapshot.roles):
        return replace(snapshot, numbers=numbers)
    assert previous.round == snapshot.round - 1
    change = layout.change(previous.numbers, numbers)
    sent = replace(snapshot, numbers=layout.changed(previous.numbers, change), change=change)
    require_sound(sent)
    return sent


def contribution(node: str, snapshot: Snapshot, layout: Layout) -> Contribution:
    numbers, end = torch.from_numpy(snapshot.numbers), layout.trainable + layout.buffers
    vectors = dict(zip(layout.vectors, numbers[end:].split(layout.trainable), strict=False)) if layout.vectors else {}
    psi, delta = numbers[:end], numbers[layout.delta_start :]
    return Contribution(node, snapshot.samples, snapshot.step_size, psi, delta, vectors)


def require_sound(snapshot: Snapshot) -> None:
    if not is_sound(snapshot.numbers):
        hint = f"try a smaller step size than {snapshot.step_size:g} (training.step_size)"
        raise Diverged(f"training diverged in round {snapshot.round}: the model is no longer finite; {hint}")


def _coordinates(layout: Layout, seed: int, round: int) -> np.ndarray:
    """The same at every node: one from each of so many equal stretches, which needs no shuffle of them all."""
    bounds = np.arange(layout.delta + 1, dtype=np.int64) * layout.trainable // layout.delta
    draws = generator("delta", seed, round).random_sample(layout.delta)
    coordinates: np.ndarray = bounds[:-1] + (draws * np.diff(bounds)).astype(np.int64)
    return coordinates
