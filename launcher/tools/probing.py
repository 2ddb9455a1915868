"""Trying a node's links without taking part in the run."""

import time
from collections.abc import Callable

import zmq

from difffl.node.config.identity import Identity
from difffl.node.config.topology import Topology
from difffl.node.link.protocol.frames import Frame, Garbled, decode
from difffl.node.link.protocol.messages import Hello
from difffl.node.link.protocol.profile import DataProfile
from difffl.node.link.zmq.dialler import DialContext, Dialler
from difffl.node.link.zmq.publisher import open_xpub
from difffl.node.link.zmq.sockets import Authenticator, new_context, poll
from difffl.node.link.zmq.transport import TcpTransport

Refusal = Callable[[Hello], str]

_PATIENCE_SECONDS = 5.0
_TRIES = 3
"""A name may have several addresses, of which only one answers."""


def probe_links(
    topology: Topology, id: str, transport: TcpTransport, handshake: Identity, profile: DataProfile
) -> dict[str, str | None]:
    """What is wrong with the link to each neighbour, if anything. Fails if the node cannot listen."""
    neighbours = topology.neighbours(id)
    context, poller = new_context(len(neighbours)), zmq.Poller()
    try:
        authenticator, listener = Authenticator(context, {}), open_xpub(context, high_water_mark=1)
        transport.listen(listener, topology.node(id))
        listener.close(linger=0)
        authenticator.socket.close(linger=0)
        shared = DialContext(context, poller, transport, id, _PATIENCE_SECONDS)
        diallers = {node: Dialler(shared, topology.node(node)) for node in neighbours}
        return _first_answers(diallers, poller, lambda hello: hello.refusal(handshake, profile))
    finally:
        context.destroy(linger=0)


def _first_answers(diallers: dict[str, Dialler], poller: zmq.Poller, refusal: Refusal) -> dict[str, str | None]:
    found: dict[str, str | None] = dict.fromkeys(diallers, "no answer")
    tries_left = dict.fromkeys(diallers, _TRIES)
    give_up_at = time.monotonic() + 2.5 * _PATIENCE_SECONDS
    while any(tries_left.values()) and (now := time.monotonic()) < give_up_at:
        ready = poll(poller, 0.05)
        for node, dialler in diallers.items():
            if not tries_left[node]:
                continue
            if frames := next(dialler.messages(now), None):
                found[node], tries_left[node] = _judge(frames, refusal), 0
            elif trouble := dialler.tend(ready, now):
                found[node], tries_left[node] = trouble.why, tries_left[node] - 1
            if not tries_left[node]:
                dialler.close()
    return found


def _judge(frames: list[Frame], refusal: Refusal) -> str | None:
    try:
        hello = decode(frames).hello
    except Garbled as error:
        return f"it sent {error}"
    return refusal(hello) or None if hello else "it sent no hello"
