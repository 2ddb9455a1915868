"""What `difffl check` finds out: about the whole file, and about one node before its real run."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import networkx as nx
from rich import filesize
from torch import nn

from difffl.launcher.backends.local.preload import preload
from difffl.launcher.tools.graphs import graph_of
from difffl.node.aggregation.building import build_aggregator, build_method
from difffl.node.aggregation.shared_state import SharedState
from difffl.node.config.topology import Node, Topology
from difffl.node.errors import Failure, listing
from difffl.node.learning.dry_run import build_task
from difffl.node.learning.learner import Learner
from difffl.node.learning.models import build_model, is_sized_from_data
from difffl.node.link.protocol.frames import Frame, Garbled, decode
from difffl.node.link.protocol.messages import Hello
from difffl.node.link.protocol.profile import DataProfile
from difffl.node.link.zmq.dialler import OVERHEARING_SECONDS, Trouble, overhear
from difffl.node.link.zmq.publisher import open_xpub
from difffl.node.link.zmq.sockets import Authenticator, new_context
from difffl.node.link.zmq.transport import TcpTransport
from difffl.node.peer import handshake

Facts = Iterator[tuple[str, str]]

_MOST_FOR_AN_EXACT_DIAMETER = 4 * 10**6
"""Nodes times edges. It may take a search from every node."""
_TRIES = 3
"""A name may have several addresses, of which only one answers."""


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


def node_facts(topology: Topology, id: str, key: Path | None, bind: str | None) -> Facts:
    """From a dry run of one node."""
    has_links = bool(topology.neighbours(id)) and any(node.address for node in topology.nodes)
    transport = TcpTransport.for_node(topology, id, key, bind) if has_links else None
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
    _try_listening(transport, topology.node(id))
    yield "listening", f"ok, on {transport.listening_address(topology.node(id))}"
    profile = DataProfile(task.classes, task.scale)
    troubles = _try_links(topology, id, transport, lambda hello: hello.refusal(ours, profile))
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


def _try_listening(transport: TcpTransport, node: Node) -> None:
    with new_context(0) as context:
        context.linger = 0
        with Authenticator(context, {}).socket, open_xpub(context, high_water_mark=1) as listener:
            transport.listen(listener, node)


def _try_links(topology: Topology, id: str, transport: TcpTransport, refusal: Callable[[Hello], str]) -> dict[str, str]:
    """What is wrong with the link to each neighbour, if anything."""
    found, tries_left = dict.fromkeys(topology.neighbours(id), "no answer"), Counter(topology.neighbours(id) * _TRIES)
    give_up_at = time.monotonic() + 2.5 * OVERHEARING_SECONDS
    with closing(overhear([*map(topology.node, found)], transport, id)) as turns:
        while tries_left.total() and time.monotonic() < give_up_at:
            for node, news in next(turns):
                if tries_left[node] and isinstance(news, Trouble):
                    found[node], tries_left[node] = news.why, tries_left[node] - 1
                elif tries_left[node] and not isinstance(news, Trouble):
                    found[node], tries_left[node] = _judge(news, refusal), 0
    return found


def _judge(frames: list[Frame], refusal: Callable[[Hello], str]) -> str:
    try:
        return refusal(hello) if (hello := decode(frames).hello) else "it sent no hello"
    except Garbled as error:
        return f"it sent {error}"
