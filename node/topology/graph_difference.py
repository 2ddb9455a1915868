"""How two graphs differ, in words."""

from collections.abc import Callable, Iterator
from itertools import combinations, islice

from difffl.node.errors import listing
from difffl.node.topology import graph

Adjacency = dict[str, list[str]]

_MOST_WORK = 50_000
"""Guesses times the graph's size. A node makes them on the thread that serves its links."""


def graph_difference(here: Adjacency, there: Adjacency) -> list[str]:
    words = []
    for ours, theirs, place in ((here, there, "here"), (there, here, "there")):
        if nodes := [id for id in ours if id not in theirs]:
            words.append(f"{_named('node', nodes)} only {place}")
        edges = [f"{one} to {other}" for one, other in _edges(ours) if other not in theirs.get(one, ())]
        if edges:
            words.append(f"{_named('edge', edges)} only {place}")
    if not words and list(here) != list(there):
        one, other = next(pair for pair in zip(here, there, strict=True) if pair[0] != pair[1])
        words.append(f"nodes is in another order: {one} stands here where {other} stands there")
    return words


def guess_graph(here: Adjacency, fits: Callable[[Adjacency], bool]) -> Adjacency | None:
    """Of a graph that is known only by its digest, if it is ours with one small change."""
    tries = _MOST_WORK // (len(here) + sum(map(len, here.values())))
    return next(filter(fits, islice(_near(here), tries)), None)


def _near(here: Adjacency) -> Iterator[Adjacency]:
    ids, edges = list(here), _edges(here)
    fewer = ([each for each in edges if each != edge] for edge in edges)
    yield from (graph.adjacency(ids, each) for each in fewer)
    for id in ids:
        yield graph.adjacency([each for each in ids if each != id], [each for each in edges if id not in each])
    absent = [(one, other) for one, other in combinations(ids, 2) if other not in here[one]]
    yield from (graph.adjacency(ids, [*edges, new]) for new in absent)
    for one, other in combinations(ids, 2):
        yield graph.adjacency([{one: other, other: one}.get(id, id) for id in ids], edges)
    for old in edges:
        yield from (graph.adjacency(ids, [*(each for each in edges if each != old), new]) for new in absent)


def _edges(adjacency: Adjacency) -> list[tuple[str, str]]:
    place = {id: at for at, id in enumerate(adjacency)}
    return [(one, other) for one, around in adjacency.items() for other in around if place[one] < place[other]]


def _named(kind: str, names: list[str]) -> str:
    return f"the {kind} {names[0]} is" if len(names) == 1 else f"the {kind}s {listing(names, 4)} are"
