"""What `difffl check` finds out: about the whole file, and about one node before its real run."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import zmq
from rich import filesize
from torch import nn

from difffl.launcher.backends.local.preload import preload
from difffl.launcher.tools.graphs import graph_of
from difffl.node.aggregation.building import build_aggregator, build_method
from difffl.node.aggregation.shared_state import SharedState
from difffl.node.config.identity import Identity
from difffl.node.config.topology import Topology
from difffl.node.errors import Failure, listing
from difffl.node.learning.dry_run import build_task
from difffl.node.learning.learner import Learner
from difffl.node.learning.models import build_model, is_sized_from_data
from difffl.node.link.protocol.frames import Frame, Garbled, decode
from difffl.node.link.protocol.messages import Hello
from difffl.node.link.protocol.profile import DataProfile
from difffl.node.link.zmq.dialler import DialContext, Dialler
from difffl.node.link.zmq.publisher import open_xpub
from difffl.node.link.zmq.sockets import Authenticator, new_context, poll
from difffl.node.link.zmq.transport import TcpTransport
from difffl.node.peer import handshake

Facts = Iterator[tuple[str, str]]

_MOST_FOR_AN_EXACT_DIAMETER = 4 * 10**6
"""Nodes times edges. It may take a search from every node."""


def graph_facts(topology: Topology) -> Facts:
    graph = graph_of(topology)
    degrees = [len(around) for around in topology.adjacency.values()]
    cut = set(nx.articulation_points(graph))
    yield "nodes", str(len(graph))
    yield "edges", f"{graph.number_of_edges()}, {min(degrees)} to {max(degrees)} a node"
    if len(graph) * graph.number_of_edges() <= _MOST_FOR_AN_EXACT_DIAMETER:
        yield "diameter", str(nx.diameter(graph, usebounds=True))
    else:
        yield "diameter", f"at least {nx.approximation.diameter(graph, seed=0)}"
    yield "cut nodes", listing((id for id in topology.by_id if id in cut), most=30) or "none"


def model_facts(topology: Topology) -> Facts:
    source, first = preload(topology), topology.running[0]
    model = None if is_sized_from_data(topology) else build_model(topology, first, None)
    if model is not None and not any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        yield from _traffic(topology, model)
    elif topology.data.is_partitioned:
        yield from _traffic(topology, build_task(_on_cpu(topology), first, source).model)
    else:
        yield "traffic", f"\"{topology.model}\" is sized from each node's own data; add --id to load one's"


@dataclass(frozen=True)
class DryRun:
    """What one node can try before its real run."""

    topology: Topology
    id: str
    key: Path | None
    bind: str | None

    def facts(self) -> Facts:
        topology, id = self.topology, self.id
        has_links = bool(topology.neighbours(id)) and any(node.address for node in topology.nodes)
        transport = TcpTransport.for_node(topology, id, self.key, self.bind) if has_links else None
        task = build_task(topology, id, preload(topology))
        yield from _traffic(topology, task.model)
        yield "data", f"{task.train.count:,} samples to train on, {task.test.count:,} to test on"
        aggregator = build_aggregator(topology, id, task.model, task.train.count)
        ours, learner = handshake(topology, aggregator), Learner(task, topology.training, topology.step_size(id), 0)
        next(learner.adapt(1, aggregator.steps.before_step))
        if not aggregator.state.read().isfinite().all():
            raise Failure("the model is not finite after one step; try a smaller step size (training.step_size)")
        yield "one step", "ok"
        if not transport:
            yield "links", "none to try" + (", since no node has an address" if topology.neighbours(id) else "")
            return
        troubles = probe_links(topology, id, transport, ours, DataProfile(task.classes, task.scale))
        yield "listening", f"ok, on {transport.listening_address(topology.node(id))}"
        for node, trouble in troubles.items():
            yield f"link {node}", trouble or "ok"
        if down := [node for node, trouble in troubles.items() if trouble]:
            raise Failure(f"no link to {listing(down)}; a link can be tried only while the neighbour's node runs")


def _on_cpu(topology: Topology) -> Topology:
    """The file may be checked on another machine than the node's."""
    return topology.changed({"training": {"device": "cpu"}}, {id: {"device": None} for id in topology.by_id})


def _traffic(topology: Topology, model: nn.Module) -> Facts:
    state = SharedState(model)
    layout = build_method(topology, topology.running[0]).layout(state)
    size = layout.change_size if layout.codec else layout.size
    degrees = [len(topology.neighbours(id)) for id in topology.running]
    yield "model", f"{state.count:,} shared numbers"
    if not any(degrees):
        yield "traffic", "none"
        return
    each, busiest, total = (filesize.decimal(size * links) for links in (1, max(degrees), sum(degrees)))
    yield "traffic", f"{total} a round: {each} each way on a link, {busiest} from the busiest node"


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
