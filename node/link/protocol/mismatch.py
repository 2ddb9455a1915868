"""Stopping a run whose sites do not fit together, also where no launcher can stop it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from difffl.node.errors import Mistake, listing, printable
from difffl.node.link.protocol.neighbour import Neighbour

_LEAST_SECONDS, _MOST_SECONDS = 1.0, 10.0
"""How long a node stays to tell its neighbours. The least is for its last messages to arrive."""


@dataclass
class Mismatch:
    """A refused handshake at the start of a run, which each node passes on before it stops."""

    neighbours: Mapping[str, Neighbour]
    found: tuple[str, str] | None = None
    """The node that refused, empty for this one, and what it said."""
    _since: float = math.inf

    def look(self, now: float, is_joining: bool, is_early: bool) -> None:
        found = (self._refused(now) if is_joining else None) or (self._passed_on() if is_early else None)
        if bool(found) != bool(self.found):
            self._since = now
            for each in self.neighbours.values():
                each.is_owed_status = True
        self.found = found

    def own(self) -> str:
        if not (refused := [node for node, each in self.neighbours.items() if each.refusal]):
            return ""
        others = f"; nor with {listing(refused[1:])}" if refused[1:] else ""
        return f"cannot train with {refused[0]}: {self.neighbours[refused[0]].refusal}{others}"

    def raise_once_told(self, now: float) -> None:
        if not self.found:
            return
        is_told = all(
            each.is_subscribed and (each.refusal or each.status.mismatch) for each in self.neighbours.values()
        )
        if now - self._since >= (_LEAST_SECONDS if is_told else _MOST_SECONDS):
            node, text = self.found
            raise Mistake(printable(f"the run stops, since {node} {text}") if node else text)

    def _refused(self, now: float) -> tuple[str, str] | None:
        """A run that is under way only leaves a newcomer out."""
        is_under_way = any(each.is_present(now) and each.status.settled for each in self.neighbours.values())
        return ("", text) if not is_under_way and (text := self.own()) else None

    def _passed_on(self) -> tuple[str, str] | None:
        """Only from a neighbour that we have not already done without."""
        for node, each in self.neighbours.items():
            if each.status.mismatch and not any(each.without_it):
                return each.status.mismatch[0] or node, each.status.mismatch[1]
        return None
