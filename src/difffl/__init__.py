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
    "launcher.api.launch": ["launch"],
    "launcher.api.trained": ["load_model"],
    "launcher.run.results": ["Result"],
    "node.algorithm.strategies.base": ["Split", "Strategy", "Update", "Weigh"],
    "node.algorithm.weights": ["Contribution"],
    "node.data.pixels": ["load_image"],
    "node.errors": ["Failure", "Mistake"],
    "node.learning.freezing": ["freeze"],
    "node.peer": ["Peer"],
}


def __getattr__(name: str) -> object:
    if home := next((home for home, names in _HOMES.items() if name in names), None):
        return getattr(import_module(f"difffl.{home}"), name)
    raise AttributeError(f"module 'difffl' has no attribute {name!r}")
