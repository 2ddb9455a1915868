"""status.json: what run a node's folder belongs to, and how the node fared."""

from enum import IntEnum
from typing import Literal

from pydantic import BaseModel, field_validator

from difffl.node.errors import listing
from difffl.node.learning.summaries import Sizing

FORMAT = 2
"""Format 1 lacks the fields from `inputs` on, whose defaults stand for "not known"."""

Status = Literal["finished", "degraded", "interrupted", "failed"]
BEST_TO_WORST: tuple[Status, ...] = ("finished", "degraded", "interrupted", "failed")


class Ending(IntEnum):
    """How a node's process ended, as its exit status tells a launcher."""

    DONE = 0
    FAILED = 1
    MISTAKE = 2
    STRANDED = 3
    INTERRUPTED = 4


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
    """The contents of status.json."""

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
    """How many samples of each class its shard has. None for a node's own data."""
    sizing: Sizing | None = None
    inputs: Inputs | None = None
    new_data_rounds: list[int] = []
    """The rounds in which it went on with data that had changed."""
    seals: dict[str, str] = {}
    """The digests of its model and its metrics, as it finished them."""
    is_within_round: bool = False
    """Whether its checkpoint has steps of the round after `rounds`."""
    unlearned_rounds: int = 0
    """Where its data was not learned, the rounds in which no neighbour combined its model. Otherwise 0."""

    @field_validator("format")
    @classmethod
    def _migrate(cls, _: int) -> int:
        return FORMAT

    @property
    def shortfall(self) -> str | None:
        """Why it is `degraded`, if it has reached the last round."""
        reasons = [f"without {listing(self.missing, 4)}"] if self.missing else []
        if self.unlearned_rounds:
            rounds = f"{self.unlearned_rounds} of {self.rounds} rounds"
            reasons.append(f"its data was not learned: no neighbour combined its model in {rounds}")
        return "; ".join(reasons) or None

    def has_reached(self, epochs: int) -> bool:
        return self.status in ("finished", "degraded") and self.epochs >= epochs
