"""CURVE over TCP between nodes whose addresses are known only once they run, and change when they move."""

from dataclasses import dataclass, field

import zmq

from difffl.node.link.sockets import Socket
from difffl.node.link.wiring import NEIGHBOURS, TcpWiring
from difffl.node.topology.settings import Node
from difffl.node.topology.values import Address


@dataclass(frozen=True)
class MovingWiring(TcpWiring):
    host: str = ""
    directory: dict[str, str] = field(default_factory=dict)
    """Endpoints by id. The node enters its own, and the launcher its neighbours'."""

    @property
    def is_launched(self) -> bool:
        return True

    def listen(self, publisher: Socket, node: Node) -> None:
        self.serve(publisher, Address(self.host, 0), NEIGHBOURS)
        self.directory[node.id] = publisher.get_string(zmq.LAST_ENDPOINT)

    def endpoints(self, node: Node) -> list[str]:
        if endpoint := self.directory.get(node.id):
            return [endpoint]
        raise OSError(f"node {node.id} has not started")
