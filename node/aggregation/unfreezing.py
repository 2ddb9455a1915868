"""Parameters that are unfrozen during a run are averaged from then on. Each snapshot says which ones it holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from difffl.node.aggregation.shared_state import FROZEN, UNFROZEN, SharedState
from difffl.node.errors import Mistake, listing
from difffl.node.link.protocol.frames import Garbled
from difffl.node.link.protocol.messages import Snapshot


def label(state: SharedState) -> str:
    """What a snapshot says of its parameters: nothing, until one has been unfrozen."""
    return state.roles if UNFROZEN in state.roles else ""


def state_of(state: SharedState, label: str) -> SharedState:
    """The shared state that a neighbour's label stands for."""
    at_first = state.roles.replace(UNFROZEN, FROZEN)
    if label and (UNFROZEN not in label or label.replace(UNFROZEN, FROZEN) != at_first):
        raise Garbled("a snapshot of other parameters than the model has")
    try:
        return state.with_roles(label or at_first)
    except Mistake:
        raise Garbled("a snapshot over the limit of size") from None


def require_same_unfrozen(state: SharedState, heard: Mapping[str, Snapshot]) -> None:
    for node, snapshot in heard.items():
        if snapshot.roles != label(state):
            ours, theirs = state.unfrozen(state.roles), state.unfrozen(snapshot.roles)
            sides = {
                "here": [each for each in ours if each not in theirs],
                "there": [each for each in theirs if each not in ours],
            }
            differing = ", and ".join(f"{listing(names, 4)} only {side}" for side, names in sides.items() if names)
            raise Mistake(
                f"cannot train with {node}: by round {snapshot.round}, the sites have unfrozen {differing}; "
                "unfreeze the same layers in the same round everywhere"
            )


def widened(saved: dict[str, Any], old: SharedState, new: SharedState) -> dict[str, Any]:
    """What the aggregator remembers, with room for the new parameters, which count as not having moved yet."""
    model = new.read()
    zeros = torch.zeros_like(model)

    def widen(value: Any, filling: Tensor) -> Any:
        if isinstance(value, Tensor) and value.shape in ((old.count,), (old.trainable_count,)):
            return new.widened(value, old, filling)
        if isinstance(value, dict):
            return {key: widen(each, filling) for key, each in value.items()}
        return type(value)(widen(each, filling) for each in value) if type(value) in (list, tuple) else value

    return {key: widen(value, model if key == "w" else zeros) for key, value in saved.items()}
