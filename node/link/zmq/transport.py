"""Where a node's sockets go: through a private folder on one machine, or over TCP with CURVE."""

import errno
import ipaddress
import shutil
import socket
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import zmq

from difffl.node.config.topology import Node, Topology
from difffl.node.config.values import Address
from difffl.node.errors import Failure, Mistake
from difffl.node.link.protocol.frames import name_of
from difffl.node.link.zmq.keys import Key, keys_command, own_key
from difffl.node.link.zmq.sockets import Socket

WATCH_PORT_OFFSET = 1000
NEIGHBOURS, WATCHERS = b"neighbours", b"watchers"
"""The two ZAP domains. A key is admitted to one of them, never to both."""


class Transport(ABC):
    """How a node's sockets listen and connect."""

    is_launched = True
    """Whether one command started all the nodes, so that nobody is going to mend one of them."""
    is_start_supervised = False
    """Whether the nodes start one after another under a launcher, which itself says when one dies."""

    @abstractmethod
    def chunk_bytes(self, snapshot_bytes: int) -> int: ...

    @abstractmethod
    def listen(self, publisher: Socket, node: Node) -> None: ...

    @abstractmethod
    def endpoints(self, node: Node) -> list[str]:
        """Where to try to reach it. This may block, and raises OSError if there is no such place."""

    @abstractmethod
    def connect(self, subscriber: Socket, node: Node, endpoint: str) -> None: ...

    @abstractmethod
    def why_refused(self, place: str) -> str: ...

    def listen_for_watchers(self, monitor: Socket, node: Node) -> None:  # noqa: B027
        """Only where watchers can reach the node."""

    def clean_up(self) -> None:  # noqa: B027
        """Removes what a launcher that died has left."""


@dataclass(frozen=True)
class IpcTransport(Transport):
    """`ipc://` sockets in a folder that only this user can enter. No port is opened."""

    folder: Path
    is_start_supervised = True

    def chunk_bytes(self, snapshot_bytes: int) -> int:
        return 4 * 2**20

    def listen(self, publisher: Socket, node: Node) -> None:
        publisher.bind(self.endpoints(node)[0])

    def endpoints(self, node: Node) -> list[str]:
        return [f"ipc://{self.folder / name_of(node.id).hex()}"]

    def connect(self, subscriber: Socket, node: Node, endpoint: str) -> None:
        subscriber.connect(endpoint)

    def why_refused(self, place: str) -> str:
        return "it is not running"

    def clean_up(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True)
class TcpTransport(Transport):
    """TCP with CURVE, at the addresses in the topology file."""

    key: Key
    bind: Address | None = None
    is_launched = False

    @classmethod
    def for_node(cls, topology: Topology, id: str, key: Path | None, bind: str | None = None) -> "TcpTransport":
        """Checks that the file has all that this node needs to reach its neighbours."""
        needed = [topology.node(each) for each in (id, *topology.neighbours(id))]
        for node in needed:
            if not node.address:
                example = f'{{"id": "{node.id}", "address": "HOST:PORT"}}'
                raise topology.mistake("nodes", f"{node.id} has no address; write it as {example}")
        loaded = own_key(topology, topology.node(id), key)
        for node in needed:
            if not node.public_key:
                make_one = keys_command(topology, "--id", node.id)
                raise topology.mistake("nodes", f"{node.id} has no public_key; its owner makes one with {make_one}")
        try:
            return cls(loaded, Address.parse(bind) if bind else None)
        except ValueError as error:
            raise Mistake(f"--bind: {error}") from None

    def chunk_bytes(self, snapshot_bytes: int) -> int:
        """Each chunk is a sign of life, so a slow link must be able to carry one well within link.timeout."""
        return min(max(snapshot_bytes // 200, 128 * 2**10), 512 * 2**10)

    def listen(self, publisher: Socket, node: Node) -> None:
        self.serve(publisher, self.listening_address(node), NEIGHBOURS)

    def listen_for_watchers(self, monitor: Socket, node: Node) -> None:
        address = self.listening_address(node)
        self.serve(monitor, address._replace(port=watch_port(node, address.port)), WATCHERS)

    def why_refused(self, place: str) -> str:
        return f"connection refused: nothing listens at {place}, or no route leads there"

    def listening_address(self, node: Node) -> Address:
        host, port = address_of(node)
        # On its own machine a host's name often means loopback, so a name listens on every interface.
        return self.bind or Address(host if host == "localhost" or _is_numeric(host) else "*", port)

    def serve(self, publisher: Socket, address: Address, domain: bytes) -> None:
        publisher.curve_server = True
        publisher.curve_secretkey = self.key.private.encode()
        publisher.zap_domain = domain
        _keep_alive(publisher)
        try:
            endpoint = f"tcp://{address}" if address.host == "*" else resolve(address)[0]
            publisher.ipv6 = address.host == "*" or "[" in endpoint
            publisher.bind(endpoint)
        except (zmq.ZMQError, OSError) as error:
            cause = {
                errno.EADDRINUSE: f"port {address.port} is in use",
                errno.EADDRNOTAVAIL: "this machine does not have that address; give the one it has with --bind",
            }.get(error.errno or 0, error.strerror)
            raise Failure(f"cannot listen on {address}: {cause}") from None

    def endpoints(self, node: Node) -> list[str]:
        return resolve(address_of(node))

    def connect(self, subscriber: Socket, node: Node, endpoint: str) -> None:
        assert node.public_key
        subscriber.curve_serverkey = node.public_key.encode()
        subscriber.curve_publickey = self.key.public.encode()
        subscriber.curve_secretkey = self.key.private.encode()
        subscriber.ipv6 = "[" in endpoint
        _keep_alive(subscriber)
        subscriber.connect(endpoint)


class OneMachineTransport(TcpTransport):
    """TCP between containers, or between the processes of a launch where there is no `ipc://`."""

    is_launched = True

    def chunk_bytes(self, snapshot_bytes: int) -> int:
        return 2 * 2**20


def address_of(node: Node) -> Address:
    assert node.address
    return Address.parse(node.address)


def watch_port(node: Node, port: int) -> int:
    """Where watchers reach a node whose neighbours reach it at `port`."""
    above = port + WATCH_PORT_OFFSET
    return node.watch_port or (above if above < 2**16 else port - WATCH_PORT_OFFSET)


def resolve(address: Address) -> list[str]:
    """Endpoints by number, IPv4 first. ZeroMQ would look a name up on the thread that serves every link."""
    found = sorted(socket.getaddrinfo(*address, type=socket.SOCK_STREAM), key=lambda each: each[0])
    hosts = [socket.getnameinfo(each[4], socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0] for each in found]
    return [f"tcp://{Address(host, address.port)}" for host in dict.fromkeys(hosts)]


def _is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _keep_alive(connection: Socket) -> None:
    # Frees the connections of peers that vanished. ZeroMQ's own heartbeats would cut off slow frames.
    connection.tcp_keepalive = 1
    connection.tcp_keepalive_idle = 60
