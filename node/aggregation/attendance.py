"""Who was missing, and how often."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

log = logging.getLogger(__name__)


@dataclass
class Attendance:
    """The record of who took part in this node's rounds, and of whether it took part in theirs."""

    missing: dict[str, str] = field(default_factory=dict)
    """The neighbours left out of the latest round, and why."""
    missed_by: dict[str, int] = field(default_factory=dict)
    """How many rounds each neighbour has been missing from."""
    missed_rounds: int = 0
    """The rounds that this node skipped, or combined without all of its neighbours."""
    left_out: dict[str, int] = field(default_factory=dict)
    """How many rounds the guard has left each neighbour out of."""
    unlearned_rounds: int = 0
    """The rounds in which no neighbour combined this node's model, those that it skipped among them."""
    last_unlearned_round: int = 0
    last_round: int = 0

    def note(self, round: int, missing: dict[str, str], left_out: Iterable[str], skipped: int = 0) -> None:
        for node, why in missing.items():
            self.missed_by[node] = self.missed_by.get(node, 0) + 1
            if node not in self.missing:
                log.warning("round %d goes on without %s: %s", round, node, why)
        for node in self.missing:
            if node not in missing:
                log.warning("%s is back in round %d", node, round)
        self.missing, self.last_round = missing, round
        self.missed_rounds += skipped or bool(missing)
        for node in left_out:
            if node not in self.left_out:
                log.warning("round %d: the guard leaves out %s, whose model moves unlike the others'", round, node)
            self.left_out[node] = self.left_out.get(node, 0) + 1

    def note_unlearned(self, rounds: Sequence[int]) -> None:
        self.unlearned_rounds += len(rounds)
        self.last_unlearned_round = max([self.last_unlearned_round, *rounds])

    @property
    def is_unlearned(self) -> bool:
        """Whether the others did without this node in most rounds, and still did so in the last quarter."""
        known = max(self.last_round - 1, self.last_unlearned_round)  # What became of a round shows in the next.
        return self.unlearned_rounds > known / 2 and self.last_unlearned_round > known * 3 / 4
