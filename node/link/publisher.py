"""A node's own XPUB socket, on which each neighbour has a topic."""

from collections.abc import Iterator

import zmq

from difffl.node.link.exchange import Send
from difffl.node.link.frames import NAME_BYTES, TOPIC_BYTES, Header, Piece, encode, name_of, pieces
from difffl.node.link.messages import Snapshot
from difffl.node.link.sockets import Context, Socket, has_message
from difffl.node.link.wiring import Wiring
from difffl.node.topology.settings import Topology

_SUBSCRIBE = b"\x01"
_MORE = int(zmq.SNDMORE)
_MAX_INCOMING_BYTES = 4096


def open_xpub(context: Context, high_water_mark: int) -> Socket:
    socket = context.socket(zmq.XPUB)
    socket.xpub_verbose, socket.sndhwm, socket.maxmsgsize = True, high_water_mark, _MAX_INCOMING_BYTES
    return socket


class Publisher:
    def __init__(self, context: Context, wiring: Wiring, topology: Topology, id: str) -> None:
        # No high-water mark, past which messages would vanish: the exchange bounds what is in flight.
        self.socket = open_xpub(context, high_water_mark=0)
        wiring.listen(self.socket, topology.node(id))
        self.bytes_sent = dict.fromkeys(topology.neighbours(id), 0)
        self._wiring = wiring
        self._names = {name_of(node): node for node in self.bytes_sent}
        self._topics: dict[str, bytes] = {}
        self._held: dict[str, int] = {}
        """The round of the last snapshot on each neighbour's current subscription."""
        self._framed: Snapshot | None = None
        self._frames: dict[Piece, zmq.Frame] = {}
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
        for piece, data in pieces(attached, self._wiring.piece_bytes(attached.numbers.nbytes), self._held.get(node)):
            if piece not in self._frames:
                self._frames[piece] = zmq.Frame(data)
            self._send(node, encode(topic, Header(message.status, piece=piece)), _MORE)
            self._send(node, self._frames[piece])
        self._held[node] = attached.round

    def _send(self, node: str, frame: bytes | zmq.Frame, flags: int = 0) -> None:
        self.socket.send(frame, flags)
        self.bytes_sent[node] += len(frame)
