"""Contexts, polling, and the check of who may connect."""

import time
from collections.abc import Iterable, Mapping

import zmq
from zmq.utils import z85

from difffl.node.config.topology import Member

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

Ready = dict[Socket | int, int]

_POLLIN = int(zmq.POLLIN)


def new_context(connections: int) -> Context:
    """No call on its sockets blocks for long. It must be made in the process that uses it."""
    context = Context()
    context.max_sockets = 64 + 8 * connections
    context.rcvtimeo = context.sndtimeo = 10_000
    return context


def poll(poller: zmq.Poller, seconds: float) -> Ready:
    if not poller.sockets:
        time.sleep(seconds)  # pyzmq would return at once.
    return dict(poller.poll(int(1000 * seconds)))


def has_message(socket: Socket) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & _POLLIN)


class Authenticator:
    """A ZAP handler (ZeroMQ RFC 27). Make it before any socket of its context listens, and close it after."""

    def __init__(self, context: Context, admitted: Mapping[bytes, Iterable[Member]]) -> None:
        self._admitted = {
            (domain, b"CURVE", z85.decode(member.public_key.encode()))
            for domain, members in admitted.items()
            for member in members
            if member.public_key
        }
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self) -> None:
        version, request, domain, _address, _identity, *credentials = self.socket.recv_multipart()
        verdict = b"200" if (domain, *credentials) in self._admitted else b"400"
        self.socket.send_multipart([version, request, verdict, b"", b"", b""])
