"""Following a network from outside, through each node's port for watchers."""

import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from pydantic import ValidationError
from rich.live import Live
from rich.table import Table

from difffl.launcher.run.display import new_table, plain_console
from difffl.node.config.topology import Node, Topology
from difffl.node.errors import Failure, listing, printable
from difffl.node.learning.summaries import score_text
from difffl.node.link.protocol.frames import TOPIC_BYTES, Frame
from difffl.node.link.zmq.dialler import OVERHEARING_SECONDS, Trouble, overhear
from difffl.node.link.zmq.keys import Key, keys_command, own_key
from difffl.node.link.zmq.publisher import NodeStatus
from difffl.node.link.zmq.transport import TcpTransport, address_of, watch_port

Statuses = dict[str, NodeStatus | str]
"""For each node, its latest status or why there is none."""

_CONNECTING = "connecting"


def identify_watcher(topology: Topology, typed_id: str | None, file: Path | None) -> tuple[str, Key]:
    if not (watchers := topology.watchers):
        steps = f'add "watchers": ["laptop"], run {keys_command(topology)}, and give the nodes the new file'
        raise topology.mistake("watchers", f"none are listed, so no node can be watched; {steps}")
    if typed_id is not None:
        id = topology.find(typed_id, among=watchers)
        watchers = tuple(each for each in watchers if each.id == id)
    elif file and file.exists():
        watchers = tuple(each for each in watchers if each.public_key == Key.read(file).public) or watchers[:1]
    if len(watchers) > 1:
        raise topology.mistake("watchers", f"say with --id which one this is: {listing(each.id for each in watchers)}")
    return watchers[0].id, own_key(topology, watchers[0], file)


def show_once(topology: Topology, id: str, key: Key) -> None:
    give_up_at = time.monotonic() + OVERHEARING_SECONDS + 1
    with closing(_observe(topology, id, key)) as observations:
        statuses = next(
            each for each in observations if _CONNECTING not in each.values() or time.monotonic() > give_up_at
        )
    plain_console().print(_table(statuses))
    if not any(isinstance(each, NodeStatus) for each in statuses.values()):
        raise Failure("no node could be reached")


def show_until_interrupted(topology: Topology, id: str, key: Key) -> None:
    console, shown, shown_at = plain_console(), None, 0.0
    with Live(console=console, auto_refresh=False) as live, closing(_observe(topology, id, key)) as observations:
        for statuses in observations:
            if statuses != shown and time.monotonic() - shown_at >= (0.25 if console.is_terminal else 2):
                shown, shown_at = dict(statuses), time.monotonic()
                live.update(_table(statuses), refresh=True) if console.is_terminal else console.print(
                    _table(statuses), ""
                )


def _observe(topology: Topology, id: str, key: Key) -> Generator[Statuses, None, None]:
    reachable = [_at_watch_port(node) for node in topology.nodes if node.address and node.public_key]
    statuses: Statuses = dict.fromkeys(topology.by_id, "it has no address or no public_key")
    statuses |= {node.id: _CONNECTING for node in reachable}
    for turn in overhear(reachable, TcpTransport(key), id):
        for node, news in turn:
            statuses[node] = _after(statuses[node], news.why) if isinstance(news, Trouble) else _parsed(news[0])
        yield statuses


def _parsed(frame: Frame) -> NodeStatus | str:
    try:
        return NodeStatus.model_validate_json(bytes(frame[TOPIC_BYTES:]))
    except ValidationError:
        return "it sent a malformed message"


def _after(status: NodeStatus | str, trouble: str) -> NodeStatus | str:
    """A node that has reached its last round is expected to go."""
    return status if isinstance(status, NodeStatus) and status.round == status.rounds else trouble


def _at_watch_port(node: Node) -> Node:
    address = address_of(node)
    return node.model_copy(update={"address": str(address._replace(port=watch_port(node, address.port)))})


def _table(statuses: Statuses) -> Table:
    table = new_table("node", "round", "accuracy", "links", numeric=())
    for node, status in statuses.items():
        if isinstance(status, str):
            table.add_row(node, "-", "-", f"unreachable: {status}")
            continue
        down = [f"; {other}: {why}" for other, why in status.links.items() if why]
        links = f"{len(status.links) - len(down)} of {len(status.links)} up{''.join(down)}"
        table.add_row(
            node, f"{status.round}/{status.rounds}", score_text("accuracy", status.accuracy), printable(links)
        )
    return table
