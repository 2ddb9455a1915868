"""Generating graphs, and reading them from GraphML and edge-list files."""

import csv
import inspect
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx
from networkx import Graph

from difffl.node.common.files import read_bytes
from difffl.node.config.topology import FORMAT, MAX_EDGES, MAX_NODES, Topology
from difffl.node.config.topology_file import parse_topology
from difffl.node.config.values import choose, shown
from difffl.node.errors import Mistake

_TRIES = 100


def _grid(size: int) -> Graph:
    """As square as it can be; the last row may be short."""
    width = math.ceil(math.sqrt(size))
    grid: Graph = nx.grid_2d_graph(math.ceil(size / width), width)
    grid.remove_nodes_from(list(grid)[size:])
    return grid


def _complete(size: int) -> Graph:
    _refuse_too_many(size * (size - 1) / 2)
    return nx.complete_graph(size)


def _random_regular(size: int, seed: int, degree: int = 4) -> Graph:
    if degree >= size or size * degree % 2:
        raise Mistake(f"no graph of {size} nodes has degree {degree}: it must be smaller, and one of the two even")
    _refuse_too_many(size * degree / 2)
    return nx.random_regular_graph(degree, size, seed)


def _geometric(size: int, seed: int, radius: float | None = None) -> Graph:
    if radius is None:
        radius = math.sqrt(2 * math.log(size + 1) / (math.pi * size))  # Twice the area at which it connects.
    _refuse_too_many(size * (size - 1) / 2 * min(1, radius) ** 2)
    return nx.random_geometric_graph(size, radius, seed=seed)


def _small_world(size: int, seed: int, degree: int = 4, rewire: float = 0.1) -> Graph:
    if degree >= size or degree % 2:
        raise Mistake(f"a small world's --degree must be even and below its {size} nodes, not {degree}")
    _refuse_too_many(size * degree / 2)
    return nx.watts_strogatz_graph(size, degree, rewire, seed)


KINDS: dict[str, Callable[..., Graph]] = {
    "line": lambda size: nx.path_graph(size),
    "ring": lambda size: nx.cycle_graph(size),
    "star": lambda size: nx.star_graph(size - 1),
    "grid": _grid,
    "complete": _complete,
    "random-regular": _random_regular,
    "geometric": _geometric,
    "small-world": _small_world,
}


def generate(kind: str, size: int, seed: int, options: Mapping[str, float]) -> Graph:
    """A connected graph with the nodes 1 to `size`."""
    try:
        make = KINDS[choose(kind, tuple(KINDS))]
    except ValueError as error:
        raise Mistake(str(error)) from None
    if size > MAX_NODES:
        raise Mistake(f"{size:,} nodes are more than the limit of {MAX_NODES:,}")
    accepted = inspect.signature(make).parameters
    if unused := options.keys() - accepted:
        raise Mistake(f"a {kind} graph has no use for --{min(unused)}")
    for attempt in range(_TRIES):
        graph = make(size, **options, **({"seed": seed * _TRIES + attempt} if "seed" in accepted else {}))
        if nx.is_connected(graph):
            numbered = nx.convert_node_labels_to_integers(graph, first_label=1, ordering="sorted")
            ordered = nx.empty_graph(range(1, size + 1))
            ordered.add_edges_from(sorted(tuple(sorted(edge)) for edge in numbered.edges))
            return ordered
    raise Mistake(f"none of {_TRIES} such graphs was connected; raise --degree or --radius")


def node_link(graph: Graph) -> dict[str, Any]:
    document: dict[str, Any] = nx.node_link_data(graph, edges="edges")
    return document


def topology_document(graph: Graph, origin: Path) -> dict[str, Any]:
    """The shortest topology file for the graph."""
    topology = parse_topology(node_link(graph), origin)
    nodes = [node.model_dump(exclude_none=True) | {"id": _as_typed(node.id)} for node in topology.nodes]
    edges = {frozenset(edge): edge for edge in topology.edges}.values()
    return {
        "format": FORMAT,
        "nodes": [node if len(node) > 1 else node["id"] for node in nodes],
        "edges": [[_as_typed(end) for end in edge] for edge in edges],
    }


def graph_of(topology: Topology) -> Graph:
    return nx.Graph(topology.adjacency)


def _as_typed(id: str) -> int | str:
    """Whole numbers lose their quotes, unless that would change them: 007, or more digits than JSON readers keep."""
    return int(id) if id.isdecimal() and len(id) < 16 and str(int(id)) == id else id


def _refuse_too_many(edges: float) -> None:
    if edges > MAX_EDGES:
        raise Mistake(f"that graph would have more edges than the limit of {MAX_EDGES:,}")


_HEADINGS = [
    re.compile(r"source|src|from|start|u|node[ _]?[1a]", re.IGNORECASE),
    re.compile(r"target|dst|dest|to|end|v|node[ _]?[2b]", re.IGNORECASE),
]
_ATTRIBUTES = re.compile(r"\s(\{['\"}]|#).*")
"""What networkx writes after an edge, or a comment."""
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


def read_graph(file: Path) -> Graph:
    contents = read_bytes(file)
    if file.suffix.lower() == ".json":
        raise Mistake(f"{file}: JSON needs no converting; difffl reads networkx's node-link files as they are")
    if file.suffix.lower() not in (".graphml", ".xml"):
        try:
            return _edge_list(contents.decode(json.detect_encoding(contents)), file)
        except UnicodeDecodeError:
            raise Mistake(f"{file}: not UTF-8 text; save it as UTF-8") from None
    try:
        graph = nx.read_graphml(io.BytesIO(contents))
    except (ParseError, nx.NetworkXError, KeyError, ValueError, TypeError) as error:
        raise Mistake(f"{file}: not GraphML: {error}") from None
    return graph


def _edge_list(text: str, file: Path) -> Graph:
    """Two ids a line, apart by commas, semicolons, tabs or spaces. A weight or networkx's attributes may follow."""
    lines = {number: _ATTRIBUTES.sub("", line).strip(" ") for number, line in enumerate(text.splitlines(), 1)}
    lines = {number: line for number, line in lines.items() if line.strip(",; \t") and line[0] not in "#%"}
    if not lines:
        raise Mistake(f"{file}: no edges")
    delimiter = next((each for each in "\t;," if all(each in line for line in lines.values())), " ")
    rows = {number: _cells(line, delimiter) for number, line in lines.items()}
    if len(rows) > 2 and all(len(cells) == len(rows) and set(cells) <= {"0", "1"} for cells in rows.values()):
        raise Mistake(f"{file}: this is an adjacency matrix; give a list of edges, with two ids a line")
    first = min(rows)
    named = [at for heading in _HEADINGS for at, cell in enumerate(rows[first]) if heading.fullmatch(cell)]
    has_headings = len(named) == 2
    edges = []
    for number, cells in list(rows.items())[has_headings:]:
        ends = [cells[at] for at in (named if has_headings else (0, 1)) if at < len(cells) and cells[at]]
        rest = [] if has_headings else [cell for cell in cells[2:] if cell]
        if len(ends) < 2 or len(rest) > 1 or not all(map(_NUMBER.fullmatch, rest)):
            raise Mistake(f"{file}: line {number}: expected two ids and at most a weight, not {shown(lines[number])}")
        edges.append(ends)
    degrees = Counter(end for ends in edges for end in ends)
    if not has_headings and len(edges) > 1 and all(degrees[end] == 1 for end in edges[0]):
        raise Mistake(f"{file}: line {first} joins no other edge; if it holds headings, start it with #")
    return nx.Graph(map(tuple, edges))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(
            csv.reader([line.expandtabs() if delimiter == " " else line], delimiter=delimiter, skipinitialspace=True)
        )
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
