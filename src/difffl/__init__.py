"""Federated learning for PyTorch with no server."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from difffl.launcher.api.launch import launch
    from difffl.launcher.api.trained import load_model
    from difffl.launcher.run.results import Result
    from difffl.node.algorithm.strategies.base import Split, Strategy, Update, Weigh
    from difffl.node.algorithm.weights import Contribution
    from difffl.node.data.pixels import load_image
    from difffl.node.errors import Failure, Mistake
    from difffl.node.learning.freezing import freeze
    from difffl.node.peer import Peer

__all__ = ["Contribution", "Failure", "Mistake", "Peer", "Result", "Split", "Strategy", "Update", "Weigh"]
__all__ += ["freeze", "launch", "load_image", "load_model"]

# Imported on first use, so that the commands can answer before torch has loaded.
_HOMES = {
    "Contribution": "node.algorithm.weights",
    "Failure": "node.errors",
    "Mistake": "node.errors",
    "Peer": "node.peer",
    "Result": "launcher.run.results",
    **dict.fromkeys(("Split", "Strategy", "Update", "Weigh"), "node.algorithm.strategies.base"),
    "freeze": "node.learning.freezing",
    "launch": "launcher.api.launch",
    "load_image": "node.data.pixels",
    "load_model": "launcher.api.trained",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'difffl' has no attribute {name!r}")
    return getattr(import_module(f"difffl.{_HOMES[name]}"), name)
