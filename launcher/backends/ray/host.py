"""The Ray actor in which one node runs."""

import shutil
import tempfile
import threading
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import zmq

from difffl.launcher.backends.bundle import CodeBundle, run_bundle
from difffl.launcher.backends.ray import mirror
from difffl.node.config.topology import Node
from difffl.node.config.values import Address
from difffl.node.link.zmq.keys import Key
from difffl.node.link.zmq.sockets import Socket
from difffl.node.link.zmq.transport import NEIGHBOURS, TcpTransport
from difffl.node.runtime.signals import Stop
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.record import Ending

_VISIT_SECONDS = 0.5


@dataclass(frozen=True)
class Order:
    """What an actor needs to run a node."""

    id: str
    key: Key
    host: str
    """The worker's address."""
    files: mirror.Files
    """The node's folder so far."""
    version: str


@dataclass(frozen=True)
class News:
    """An actor's answer to a visit."""

    endpoint: str | None
    files: mirror.Files
    outcome: tuple[int, str | None] | None
    """Once the node has ended, how, and its error."""


class NodeHost:
    """The node has a thread of its own, which leaves the actor free to answer."""

    def __init__(self, bundle: CodeBundle, order: Order) -> None:
        self._id, self._stop = order.id, Stop()
        self._scratch = Path(tempfile.mkdtemp(prefix="difffl-"))
        self._folder = NodeFolder(self._scratch / "run", order.id)
        self._original = mirror.Original(self._folder)
        self._transport = ClusterTransport(order.key, host=order.host)
        self._outcome: tuple[int, str | None] = (Ending.FAILED, "its thread died")
        mirror.apply(order.files, self._folder)
        self._thread = threading.Thread(target=self._run, args=[bundle, order.version], daemon=True)
        self._thread.start()

    def visit(self, neighbours: dict[str, str], should_stop: bool) -> News:
        """`neighbours` has the endpoints of those that are running."""
        self._transport.directory.update(neighbours)
        if should_stop:
            self._stop.request()
        self._thread.join(_VISIT_SECONDS)
        # Before the files, so that an ending comes with the last of them.
        outcome = None if self._thread.is_alive() else self._outcome
        news = News(self._transport.directory.get(self._id), self._original.changes(), outcome)
        if outcome:
            shutil.rmtree(self._scratch, ignore_errors=True)
        return news

    def _run(self, bundle: CodeBundle, launchers_version: str) -> None:
        if (ours := version("difffl")) != launchers_version:
            self._outcome = Ending.MISTAKE, f"its worker has difffl {ours}, and this machine {launchers_version}"
        else:
            self._outcome = run_bundle(bundle, self._scratch / "site", self._folder, self._transport, self._stop)


@dataclass(frozen=True)
class ClusterTransport(TcpTransport):
    """TCP between nodes whose addresses are known only once they run, and change when they move."""

    host: str = ""
    directory: dict[str, str] = field(default_factory=dict)
    """Endpoints by id. The node enters its own, and the launcher its neighbours'."""

    is_launched = True

    def listen(self, publisher: Socket, node: Node) -> None:
        self.serve(publisher, Address(self.host, 0), NEIGHBOURS)
        self.directory[node.id] = publisher.get_string(zmq.LAST_ENDPOINT)

    def endpoints(self, node: Node) -> list[str]:
        if endpoint := self.directory.get(node.id):
            return [endpoint]
        raise OSError(f"node {node.id} has not started")
