"""A node's two XPUB sockets: one for its neighbours, and one for watchers, through which no model passes."""

import logging
from collections.abc import Iterable, Iterator
from typing import Annotated

import zmq
from pydantic import BaseModel, Field

from difffl.node.config.topology import Node
from difffl.node.errors import Failure
from difffl.node.link.protocol.exchange import Send
from difffl.node.link.protocol.frames import NAME_BYTES, TOPIC_BYTES, Chunk, Header, chunks, encode, name_of
from difffl.node.link.protocol.messages import Snapshot
from difffl.node.link.zmq.sockets import Context, Socket, has_message
from difffl.node.link.zmq.transport import Transport

_SUBSCRIBE = b"\x01"
_MORE = int(zmq.SNDMORE)
_MAX_INCOMING_BYTES = 4096


def open_xpub(context: Context, high_water_mark: int) -> Socket:
    socket = context.socket(zmq.XPUB)
    socket.xpub_verbose, socket.sndhwm, socket.maxmsgsize = True, high_water_mark, _MAX_INCOMING_BYTES
    return socket


class Publisher:
    """Sends each neighbour its messages, on its latest subscription."""

    def __init__(self, context: Context, transport: Transport, own: Node, neighbours: Iterable[str]) -> None:
        # No high-water mark, past which messages would vanish: the exchange bounds what is in flight.
        self.socket = open_xpub(context, high_water_mark=0)
        transport.listen(self.socket, own)
        self.bytes_sent = dict.fromkeys(neighbours, 0)
        self._transport = transport
        self._names = {name_of(node): node for node in self.bytes_sent}
        self._topics: dict[str, bytes] = {}
        self._held: dict[str, int] = {}
        """The round of the last snapshot on each neighbour's current subscription."""
        self._framed: Snapshot | None = None
        self._frames: dict[Chunk, zmq.Frame] = {}
        """Shared by all neighbours, since pyzmq wakes a thread to free each one."""

    def subscribers(self) -> Iterator[str]:
        """The neighbours that have connected since the last call."""
        while has_message(self.socket):
            event = self.socket.recv()
            kind, topic = event[:1], event[1:]
            if kind == _SUBSCRIBE and len(topic) == TOPIC_BYTES and (node := self._names.get(topic[:NAME_BYTES])):
                self._topics[node] = topic
                self._held.pop(node, None)
                yield node

    def send(self, message: Send) -> None:
        node, attached, topic = message.to, message.attached, self._topics[message.to]
        if not isinstance(attached, Snapshot):
            self._send(node, encode(topic, Header(message.status, attached)))
            return
        if attached is not self._framed:
            self._framed, self._frames = attached, {}
        for chunk, data in chunks(attached, self._transport.chunk_bytes(attached.numbers.nbytes), self._held.get(node)):
            if chunk not in self._frames:
                self._frames[chunk] = zmq.Frame(data)
            self._send(node, encode(topic, Header(message.status, chunk=chunk)), _MORE)
            self._send(node, self._frames[chunk])
        self._held[node] = attached.round

    def _send(self, node: str, frame: bytes | zmq.Frame, flags: int = 0) -> None:
        self.socket.send(frame, flags)
        self.bytes_sent[node] += len(frame)


log = logging.getLogger(__name__)

_SECONDS_APART = 0.5
_MAX_WATCHING = 64


class NodeStatus(BaseModel):
    """All that a watcher learns."""

    round: int
    rounds: int
    accuracy: Annotated[float, Field(allow_inf_nan=False)] | None
    links: dict[str, str | None]
    """For each neighbour, why it is left out, or None while the link is up."""


class MonitorSocket:
    """Sends each watcher the node's status, twice a second."""

    def __init__(self, context: Context, transport: Transport, node: Node) -> None:
        # A watcher that cannot keep up loses statuses; it never holds the node up.
        self._socket = open_xpub(context, high_water_mark=16)
        self._topics: list[bytes] = []
        self._due = 0.0
        try:
            transport.listen_for_watchers(self._socket, node)
        except Failure as error:
            log.warning("training goes on unwatched: %s", error)

    def is_due(self, now: float) -> bool:
        return now >= self._due

    def show(self, status: NodeStatus, now: float) -> None:
        self._due = now + _SECONDS_APART
        for _ in range(_MAX_WATCHING):
            if not has_message(self._socket):
                break
            event = self._socket.recv()
            self._topics = [topic for topic in self._topics[-_MAX_WATCHING:] if topic != event[1:]]
            if event[:1] == b"\x01" and len(event) == 1 + TOPIC_BYTES:
                self._topics.append(event[1:])
        for topic in self._topics:
            self._socket.send(topic + status.model_dump_json().encode())
