"""What neighbours tell each other."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from difffl.node.common.arrays import inner
from difffl.node.config.identity import differences
from difffl.node.errors import printable
from difffl.node.link.protocol.profile import DataProfile, ProfileSummary

Round = Annotated[int, Field(ge=1, lt=2**62)]
RoundOrZero = Annotated[int, Field(ge=0, lt=2**62)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Numbers = NDArray[np.floating[Any]]
Bytes = NDArray[np.uint8]


class Status(NamedTuple):
    """Where the sender stands. Every message starts with one."""

    round: Round
    wants: Round
    """The round whose snapshots it needs: its own, or a later one while it catches up."""
    has_previous: bool
    """Whether it holds a snapshot of the round before its own."""
    working: Amount | None
    """Seconds of its own work in this round so far, or None while it waits for others."""
    settled: bool
    """Whether it has combined with someone since it started or was last alone."""
    leaving: bool
    hears_you: bool
    received: RoundOrZero = 0
    """The round of the receiver's snapshot that last reached it whole."""
    has_given_up: bool = False
    """Whether it has stopped sending snapshots to the receiver, because none got through."""
    without_you: tuple[RoundOrZero, RoundOrZero] = (0, 0)
    """The first and last of the latest rounds in a row that it did without the receiver's model."""
    is_alone: bool = False
    """Whether it waits with nobody left to do its round with."""
    mismatch: tuple[str, str] | None = None
    """While it stops for a refused handshake: who refused, empty for itself, and why."""


class Hello(NamedTuple):
    """Sent once on each connection."""

    handshake: dict[str, str]
    """The settings and the model's layout, which must be the same at both ends."""
    rounds: Round
    heartbeat: Annotated[Amount, Field(ge=0.01)]
    """How many seconds apart it wants to hear a status."""
    profile: ProfileSummary = ProfileSummary()

    def refusal(self, handshake: dict[str, str], profile: DataProfile) -> str:
        """Why a node with this handshake and this data cannot train with the sender. Empty where it can."""
        # The data comes first, since a missing class also changes the model's size.
        differing = differences(handshake, self.handshake)
        reasons = profile.difference(self.profile), differing and f"settings differ: {differing}"
        return printable("; ".join(filter(None, reasons)))


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What a node publishes in a round. Nothing writes to `numbers`, since sockets read it later."""

    round: int
    samples: int
    step_size: float
    numbers: Numbers
    """ψ, then the strategy's vectors, then δ if it is needed."""
    change: Bytes | None = None
    """With a codec: what turns the numbers of the round before into these."""
    roles: str = ""
    """Once a parameter has been unfrozen: a letter for each of the model's, which says whether ψ holds it."""


def is_sound(numbers: Numbers) -> bool:
    """Finite, and small enough that norms and weighted sums stay finite."""
    with np.errstate(all="ignore"):
        return math.isfinite(inner(numbers, numbers))
