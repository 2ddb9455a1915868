"""Ctrl-C and SIGTERM, put off until the process can stop without losing work."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(BaseException):
    """Raised by Ctrl-C or SIGTERM. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_status = 130 if number == signal.SIGINT else 1


class Stop:
    """Raises `Interrupted` at once, or within `deferred()` only notes the request. A second Ctrl-C never waits."""

    def __init__(self) -> None:
        self._signals: set[int] = set()
        self._is_deferred = False

    def listen(self) -> "Stop":
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)
        return self

    @contextmanager
    def listening_for_ctrl_c(self) -> Iterator["Stop"]:
        """In someone else's process, whose own handlers stay. Only the main thread gets signals."""
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        theirs = signal.signal(signal.SIGINT, self._handle)
        try:
            yield self
        except Interrupted:
            raise KeyboardInterrupt from None
        finally:
            signal.signal(signal.SIGINT, theirs)

    def request(self) -> None:
        """As SIGTERM would, for a node on a thread that signals do not reach."""
        self._signals.add(signal.SIGTERM)

    @property
    def is_requested(self) -> bool:
        return bool(self._signals)

    def raise_if_requested(self) -> None:
        if self._signals:
            raise Interrupted(min(self._signals))

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False

    def defer_for_good(self) -> None:
        """For a process's last words. Ignoring a signal instead shows an error if one is just arriving."""
        self._is_deferred = True

    def _handle(self, number: int, _: object) -> None:
        is_urgent = number == signal.SIGINT in self._signals or not (self._is_deferred or self._signals)
        self._signals.add(number)
        if is_urgent:
            self.raise_if_requested()


@contextmanager
def ignoring_ctrl_c() -> Iterator[None]:
    """A program that is started meanwhile ignores it too until it listens, and shows no traceback from its imports."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
