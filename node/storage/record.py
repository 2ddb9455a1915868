"""status.json: what run a node's folder belongs to, and how the node fared."""

from enum import IntEnum
from typing import Literal

from pydantic import BaseModel

FORMAT = 1

Status = Literal["finished", "degraded", "interrupted", "failed"]
BEST_TO_WORST: tuple[Status, ...] = ("finished", "degraded", "interrupted", "failed")


class Ending(IntEnum):
    """How a node's process ended, as its exit status tells a launcher."""

    DONE = 0
    FAILED = 1
    MISTAKE = 2
    STRANDED = 3
    INTERRUPTED = 4


class Sizing(BaseModel, frozen=True):
    """What a built-in model is made for."""

    input: tuple[int, ...]
    outputs: int


class Contents(BaseModel, frozen=True):
    """What some data held."""

    digest: str
    stamp: str = ""
    """Of its files' names, sizes and times. While it holds, so does the digest."""


class Inputs(BaseModel):
    """What a node's result rests on besides the run's identity."""

    code: dict[str, str]
    data: dict[str, Contents]


class Record(BaseModel):
    format: int = FORMAT
    id: str
    identity: dict[str, str]
    epochs: int
    """How many the run is to have."""
    code_folder: str
    """What the paths in the folder's topology.json are relative to. It may itself be relative to the run folder."""
    status: Status = "interrupted"
    """A running node is `interrupted`, which is what it will be if the power fails."""
    error: str | None = None
    has_diverged: bool = False
    is_released: bool = False
    """Whether its neighbours no longer need its last snapshot."""
    rounds: int = 0
    bytes_sent: int = 0
    restarts: int = 0
    missed_rounds: int = 0
    missed_by: dict[str, int] = {}
    missing: dict[str, str] = {}
    samples: int | None = None
    classes: dict[int, int] | None = None
    """How many samples of each class it was dealt. None for a node's own data."""
    sizing: Sizing | None = None
    inputs: Inputs | None = None
    new_data_rounds: list[int] = []
    """The rounds in which it went on with data that had changed."""
    seals: dict[str, str] = {}
    """The digests of its model and its metrics, as it finished them."""

    def has_reached(self, epochs: int) -> bool:
        return self.status in ("finished", "degraded") and self.epochs >= epochs
