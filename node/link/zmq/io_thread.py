"""The thread that owns a node's sockets. It serves the exchange, also while the node trains."""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, Queue
from typing import NamedTuple

import zmq

from difffl.node.config.topology import Member, Node
from difffl.node.errors import Failure, listing, printable
from difffl.node.link.protocol.exchange import Exchange, Outcome
from difffl.node.link.protocol.frames import Assembler, Frame, Garbled, LostBase, decode
from difffl.node.link.protocol.neighbour import TOO_SLOW
from difffl.node.link.protocol.states import LEAVING
from difffl.node.link.zmq.dialler import DialContext, Dialler
from difffl.node.link.zmq.publisher import MonitorSocket, NodeStatus, Publisher
from difffl.node.link.zmq.sockets import Authenticator, Ready, new_context, poll
from difffl.node.link.zmq.transport import NEIGHBOURS, WATCHERS, Transport

log = logging.getLogger(__name__)

Command = Callable[[float], None]

_WATCHED_TURN_SECONDS = 0.25
_QUIET_WAIT_SECONDS = 2.0
_REPEAT_SECONDS = 60.0
_MOST_LINES = 60
_GOODBYE_MILLISECONDS = 2000


class Ends(NamedTuple):
    """Who is at the ends of a node's links."""

    own: Node
    neighbours: Sequence[Node]
    watchers: Sequence[Member]


class IOThread:
    """A node's sockets, and the thread that serves them."""

    def __init__(
        self, ends: Ends, transport: Transport, exchange: Exchange, new_assembler: Callable[[], Assembler]
    ) -> None:
        self.accuracy: float | None = None
        """What watchers are told."""
        self._exchange, self._new_assembler, self._transport = exchange, new_assembler, transport
        self._pause_seconds = max(0.1, exchange.plan.hello.heartbeat / 10)
        self._commands: Queue[Command | None] = Queue()
        self._outcomes: Queue[Outcome | None] = Queue()
        """None once the thread has ended."""
        self._ending: BaseException = Failure("the node's links are closed")
        self._assemblers = {node: new_assembler() for node in exchange.neighbours}
        self._logged_at: dict[str, float] = {}
        self._lingers = False
        self._context, self._poller = new_context(len(exchange.neighbours)), zmq.Poller()
        self._bell, self._bell_pull = socket.socketpair()
        try:
            self._open(ends)
        except BaseException:
            self._release()
            raise
        self._thread = threading.Thread(target=self._run, name="difffl link", daemon=True)
        self._thread.start()

    # The training thread's side.

    @property
    def bytes_sent(self) -> dict[str, int]:
        return dict(self._publisher.bytes_sent)

    def tell(self, command: Command | None) -> None:
        self._commands.put(command)
        self._ring()

    def wait(self, pause: Callable[[], None]) -> Outcome:
        """The exchange bounds every wait. `pause` runs meanwhile, and may raise to end it."""
        while True:
            try:
                outcome = self._outcomes.get(timeout=self._pause_seconds)
            except Empty:
                pause()
                continue
            if outcome is None:
                self._outcomes.put(None)  # For the next wait.
                raise self._ending
            return outcome

    def close(self, lingers: bool = False) -> None:
        """With `lingers`, what has been sent gets a moment to arrive."""
        self._lingers = lingers
        self.tell(None)
        self._thread.join(timeout=_GOODBYE_MILLISECONDS / 1000 + 5)

    def _ring(self) -> None:
        with suppress(OSError):  # The thread has ended, and has said why.
            self._bell_pull.send(b"!")

    def _open(self, ends: Ends) -> None:
        context, transport, timeout = self._context, self._transport, self._exchange.plan.limits.timeout
        self._authenticator = Authenticator(context, {NEIGHBOURS: ends.neighbours, WATCHERS: ends.watchers})
        self._publisher = Publisher(context, transport, ends.own, self._exchange.neighbours)
        self._monitor = MonitorSocket(context, transport, ends.own) if ends.watchers else None
        for each in (self._bell.fileno(), self._authenticator.socket, self._publisher.socket):
            self._poller.register(each, zmq.POLLIN)
        shared = DialContext(context, self._poller, transport, ends.own.id, timeout / 2, self._ring)
        self._diallers = {node.id: Dialler(shared, node) for node in ends.neighbours}

    # The link thread's side.

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            self._ending = error
        finally:
            self._outcomes.put(None)
            for dialler in self._diallers.values():
                dialler.close()
            lingers = self._lingers or self._exchange.state in LEAVING
            self._publisher.socket.close(_GOODBYE_MILLISECONDS if lingers else 0)
            self._release()

    def _release(self) -> None:
        self._context.destroy(linger=0)
        self._bell.close()
        self._bell_pull.close()

    def _serve(self) -> None:
        exchange, now, last_turn = self._exchange, 0.0, time.monotonic()
        ready: Ready = {}
        while True:
            # While this process is frozen it hears nothing, which is no silence of the neighbours'.
            elapsed, last_turn = time.monotonic() - last_turn, time.monotonic()
            now += min(elapsed, exchange.plan.limits.timeout / 4)
            self._listen(ready, now)
            while not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                command(now)
            self._act(now)
            ready = poll(self._poller, min(exchange.turn_seconds, _WATCHED_TURN_SECONDS if self._monitor else math.inf))

    def _listen(self, ready: Ready, now: float) -> None:
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        if self._authenticator.socket in ready:
            self._authenticator.answer()
        if self._publisher.socket in ready:
            for node in self._publisher.subscribers():
                self._exchange.subscribed(node, now)
                self._diallers[node].hurry()
                if self._exchange.neighbours[node].delivery.has_given_up:
                    self._log_sparingly(f"our snapshots do not reach {node}: {TOO_SLOW}", now)
        for node, dialler in self._diallers.items():
            if dialler.socket in ready:
                for frames in dialler.messages(now):
                    self._receive(node, frames, now)
            if trouble := dialler.tend(ready, now):
                self._assemblers[node] = self._new_assembler()
                if trouble.is_violation:
                    self._reject(node, None, trouble.why, now)
                else:
                    self._exchange.unreachable(node, trouble.why)

    def _receive(self, node: str, frames: list[Frame], now: float) -> None:
        chunk = snapshot = None
        try:
            status, hello, chunk = decode(frames)
            if hello:
                self._exchange.greeted(node, hello)
            if chunk:
                snapshot = self._assemblers[node].add(chunk, frames[1])
            else:
                self._assemblers[node].require_whole()
        except Garbled as error:
            self._reject(node, chunk.round if chunk else None, str(error), now)
            if isinstance(error, LostBase):
                self._diallers[node].redial(f"it sent {error}")
            if not chunk:
                return
        self._exchange.heard(node, status, snapshot, now)

    def _reject(self, node: str, round: int | None, what: str, now: float) -> None:
        self._exchange.garbled(node, round, what)
        self._log_sparingly(f"rejected a message from {node}: it sent {what}", now)

    def _act(self, now: float) -> None:
        exchange = self._exchange
        sends, outcome = exchange.advance(now)
        for message in sends:
            self._publisher.send(message)
        if outcome:
            self._outcomes.put(outcome)
        if exchange.waited(now) >= _QUIET_WAIT_SECONDS and (awaited := exchange.awaited(now)):
            is_routine = all(exchange.neighbours[node].is_present(now) for node in awaited)
            is_routine |= self._transport.is_start_supervised
            if not is_routine or exchange.waited(now) >= exchange.plan.limits.timeout:
                text = "waiting for " + listing(f"{node} ({why})" for node, why in awaited.items())
                self._log_sparingly(text, now)
        if self._monitor and self._monitor.is_due(now):
            links = {node: each.why_out(now) for node, each in exchange.neighbours.items()}
            rounds = exchange.plan.rounds
            status = NodeStatus(round=min(exchange.round, rounds), rounds=rounds, accuracy=self.accuracy, links=links)
            self._monitor.show(status, now)

    def _log_sparingly(self, text: str, now: float) -> None:
        self._logged_at = {each: at for each, at in self._logged_at.items() if now - at < _REPEAT_SECONDS}
        if text not in self._logged_at and len(self._logged_at) < _MOST_LINES:
            self._logged_at[text] = now
            log.warning("%s", printable(text))
