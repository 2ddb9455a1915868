"""GraphML and edge-list files."""

import csv
import io
import json
import re
from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx
from networkx import Graph

from difffl.node.common.files import read_bytes
from difffl.node.config.values import shown
from difffl.node.errors import Mistake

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
