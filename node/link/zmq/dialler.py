"""The connection to one publisher: made, watched, and made anew when it fails or falls silent."""

import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from queue import Queue

import zmq
from zmq.utils.monitor import recv_monitor_message

from difffl.node.config.topology import Node
from difffl.node.link.protocol.frames import MAX_FRAME_BYTES, Frame, new_topic
from difffl.node.link.zmq.sockets import Context, Ready, Socket, has_message, new_context, poll
from difffl.node.link.zmq.transport import Transport

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 1.0
_VERDICT_SECONDS = 0.5
OVERHEARING_SECONDS = 5.0
_MESSAGES_A_TURN = 64
_MESSAGES_QUEUED = 8
"""More would be a second copy of a large snapshot. The rest wait at the publisher, which drops none."""

_HANDSHAKE_FAILURES = {
    zmq.Event.HANDSHAKE_FAILED_AUTH: "key not accepted: our public_key is not in its file",
    zmq.Event.HANDSHAKE_FAILED_PROTOCOL: "what answers there is not a difffl node",
    zmq.Event.HANDSHAKE_FAILED_NO_DETAIL: "it broke off the handshake; its public_key in our file may be wrong",
}


@dataclass(frozen=True)
class Trouble:
    """Why a connection ended."""

    why: str
    is_violation: bool = False
    """ZeroMQ itself dropped a working connection, which it does for a frame over the limit."""


_VIOLATION = Trouble(f"a frame that is broken or over {MAX_FRAME_BYTES // 2**20} MiB", is_violation=True)


@dataclass(frozen=True)
class DialContext:
    """What the diallers of one process share."""

    context: Context
    poller: zmq.Poller
    transport: Transport
    caller: str
    patience: float
    """Seconds of silence after which a connection is made anew."""
    wake: Callable[[], None] = lambda: None


class Dialler:
    """ZeroMQ's own reconnection is not used: it gives up after some failures, and never looks a name up again."""

    def __init__(self, shared: DialContext, node: Node) -> None:
        self._shared, self.node = shared, node
        self.socket: Socket | None = None
        self._monitor: Socket | None = None
        self._lookup: Queue[list[str] | OSError] | None = None
        self._attempts = 0
        self._place = ""
        self._backoff = _FIRST_BACKOFF
        self._due = -math.inf
        self._last_event: zmq.Event | None = None
        self._failure: Trouble | None = None

    def messages(self, now: float) -> Iterator[list[Frame]]:
        for _ in range(_MESSAGES_A_TURN):
            if not self.socket or not has_message(self.socket):
                return
            frames = self.socket.recv_multipart(copy=False)
            if not self._failure:
                self._backoff, self._due = _FIRST_BACKOFF, now + self._shared.patience
            yield [frame.buffer for frame in frames]

    def hurry(self) -> None:
        """It has just called us, so it is up."""
        if not self.socket:
            self._due = -math.inf

    def redial(self, why: str) -> None:
        """The next turn hangs up, and the one after the backoff calls again."""
        self._failure, self._due = self._failure or Trouble(why), -math.inf

    def tend(self, ready: Ready, now: float) -> Trouble | None:
        """Call on every turn of the loop, after `messages`."""
        if self._monitor in ready:
            self._read_monitor(now)
        if self._lookup:
            return None if self._lookup.empty() else self._connect(self._lookup.get(), now)
        if now < self._due:
            return None
        if self.socket:
            # What came before the connection ended may be a goodbye.
            return None if has_message(self.socket) else self._hang_up(self._failure or self._silence(), now)
        self._lookup = Queue()
        threading.Thread(target=self._look_up, args=[self._lookup], daemon=True).start()
        return None

    def close(self) -> None:
        if self.socket and self._monitor:
            self.socket.disable_monitor()
            for each in (self.socket, self._monitor):
                self._shared.poller.unregister(each)
                each.close(linger=0)
        self.socket = self._monitor = self._last_event = self._failure = None

    def _look_up(self, answer: "Queue[list[str] | OSError]") -> None:
        try:
            answer.put(self._shared.transport.endpoints(self.node))
        except OSError as error:
            answer.put(error)
        self._shared.wake()

    def _connect(self, endpoints: list[str] | OSError, now: float) -> Trouble | None:
        self._lookup = None
        if isinstance(endpoints, OSError):
            why = f"no such host ({self.node.address})" if self.node.address else "it has no address yet"
            return self._hang_up(Trouble(why), now)
        shared = self._shared
        self.socket = shared.context.socket(zmq.SUB)
        self.socket.maxmsgsize, self.socket.rcvhwm = MAX_FRAME_BYTES, _MESSAGES_QUEUED
        self.socket.reconnect_ivl = 3_600_000
        self.socket.subscribe(new_topic(shared.caller))
        self._monitor = self.socket.get_monitor_socket(addr=f"inproc://monitor-{os.urandom(8).hex()}")
        for each in (self.socket, self._monitor):
            shared.poller.register(each, zmq.POLLIN)
        endpoint = endpoints[self._attempts % len(endpoints)]
        self._place = self.node.address or endpoint
        shared.transport.connect(self.socket, self.node, endpoint)
        self._due = now + shared.patience
        return None

    def _read_monitor(self, now: float) -> None:
        while self._monitor and has_message(self._monitor):
            event = zmq.Event(recv_monitor_message(self._monitor)["event"])
            if self._failure and not self._failure.is_violation:
                continue
            if event in _HANDSHAKE_FAILURES:
                self._failure, self._due = Trouble(_HANDSHAKE_FAILURES[event]), now
            elif event is zmq.Event.DISCONNECTED:
                # A retry follows at once, unless ZeroMQ dropped the connection for what came over it.
                self._failure, self._due = _VIOLATION, now + _VERDICT_SECONDS
            elif event is zmq.Event.CONNECT_RETRIED:
                why = "the connection was lost" if self._failure else self._shared.transport.why_refused(self._place)
                self._failure, self._due = Trouble(why), now
            self._last_event = event

    def _silence(self) -> Trouble:
        if self._last_event is zmq.Event.HANDSHAKE_SUCCEEDED:
            return Trouble("it has fallen silent")
        if self._last_event is zmq.Event.CONNECTED:
            return Trouble("it accepts the connection, but does not answer")
        return Trouble(f"no answer from {self._place}: it is off, or a firewall is in the way")

    def _hang_up(self, trouble: Trouble, now: float) -> Trouble:
        self.close()
        self._attempts += 1
        self._due, self._backoff = now + self._backoff, min(2 * self._backoff, _LONGEST_BACKOFF)
        return trouble


def overhear(
    nodes: Sequence[Node], transport: Transport, caller: str
) -> Generator[list[tuple[str, list[Frame] | Trouble]], None, None]:
    """Connects to nodes without taking part in their run. Yields what each turn brings, which may be nothing."""
    shared = DialContext(new_context(len(nodes)), zmq.Poller(), transport, caller, OVERHEARING_SECONDS)
    diallers = {node.id: Dialler(shared, node) for node in nodes}
    try:
        while True:
            ready, now = poll(shared.poller, 0.05), time.monotonic()
            yield [
                (id, news)
                for id, each in diallers.items()
                for news in (*each.messages(now), each.tend(ready, now))
                if news
            ]
    finally:
        shared.context.destroy(linger=0)
