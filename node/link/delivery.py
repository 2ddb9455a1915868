"""Whether our snapshots get through to one neighbour, and when to stop sending them."""

import math
from dataclasses import dataclass

_TRIES = 3


@dataclass
class Delivery:
    """Finds out a link that passes statuses but no whole snapshot. Each new connection makes such a link look alive."""

    timeout: float
    has_given_up: bool = False
    _unconfirmed: int | None = None
    """The round of the first snapshot that was sent and has not been confirmed."""
    _first_sent_at: float = math.inf
    _is_trying: bool = False
    _failures: int = 0
    _retry_at: float = math.inf

    def sent(self, round: int, now: float) -> None:
        if self._unconfirmed is None:
            self._unconfirmed, self._first_sent_at = round, now
        self._is_trying, self._retry_at = True, math.inf

    def confirmed(self, round: int) -> None:
        if self._unconfirmed is not None and round >= self._unconfirmed:
            self._unconfirmed, self._failures, self._retry_at = None, 0, math.inf
            self._is_trying = self.has_given_up = False

    def reconnected(self, now: float) -> None:
        if not self._is_trying:
            return
        self._is_trying, self._failures = False, self._failures + 1
        failing_for = now - self._first_sent_at
        if self._failures >= _TRIES and failing_for >= self.timeout:
            # Each pause is as long as the fault has lasted, so retries thin out, and a link that heals is still found.
            self.has_given_up, self._retry_at = True, now + failing_for

    def is_retry_due(self, now: float) -> bool:
        return now >= self._retry_at
