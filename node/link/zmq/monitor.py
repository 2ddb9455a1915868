"""The port on which watchers read a node's progress. No model ever passes through it."""

import logging
from typing import Annotated

from pydantic import BaseModel, Field

from difffl.node.config.topology import Node
from difffl.node.errors import Failure
from difffl.node.link.protocol.frames import TOPIC_BYTES
from difffl.node.link.zmq.publisher import open_xpub
from difffl.node.link.zmq.sockets import Context, has_message
from difffl.node.link.zmq.transport import Transport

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
