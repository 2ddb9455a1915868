"""A node's own XPUB socket, on which each neighbour has a topic."""

from collections.abc import Iterable, Iterator

import zmq

from difffl.node.config.topology import Node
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
