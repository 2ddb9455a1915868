"""What makes two runs the same run, as flat text that can be compared and quoted."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from difffl.node.config.code import code_digest, code_file, digest, named_code
from difffl.node.config.topology import Topology
from difffl.node.errors import listing

Identity = dict[str, str]
_Adjacency = dict[str, list[str]]

_FREE_TO_CHANGE = {
    *(f"training.{key}" for key in ("epochs", "threads", "device", "checkpoint_seconds", "test_batch_size")),
    *(f"data.{key}" for key in ("root", "test", "workers", "check_scales")),
}
_KEPT_AT_DEFAULT = {
    "algorithm": {"strategy", "weights", "gompertz", "epsilon"},
    "training": {"rounds_per_epoch", "batch_size", "step_size", "init", "loss", "optimizer", "schedule", "test_every"},
    "data": {"source", "samples", "split", "classes_per_node", "alpha", "test_share"},
}
"""Stored identities have these. Any other setting is left out at its default, so that adding one changes none."""

_IN_CODE = " in code "
_OWN = {"model": "own code", "data.source": "own data"}
"""What stands for the code and the data that each site has for itself."""
_GRAPH = "graph"
"""An entry that is never compared. It spells out the nodes and edges, so that a difference can be put in words."""
_LONGEST_GRAPH_SENT = 2**16
_ADJACENCY = TypeAdapter(_Adjacency)


def shared_identity(topology: Topology) -> Identity:
    """What neighbours must agree on, whatever code each site runs."""
    graph = graph_of(topology)
    return _agreed(topology) | (graph if len(graph[_GRAPH]) <= _LONGEST_GRAPH_SENT else {})


def run_identity(topology: Topology) -> Identity:
    """What a run folder must agree with to be continued."""
    identity = _agreed(topology)
    if topology.data.is_files:
        identity["data.test_share"] = _brief(topology.data.test_share)
    for key, code in named_code(topology).items():
        identity[key] = code.name + _IN_CODE + code_digest(code_file(topology, key))
    return identity


def without_sites_own(identity: Identity) -> Identity:
    """From a run's identity to what all its sites share, whatever code each ran."""
    shared = {key: value for key, value in identity.items() if key != "data.test_share"}
    return shared | {key: _brief(_OWN.get(key, name)) for key in shared if (name := stored_code(shared, key)[0])}


def stored_code(identity: Identity, key: str) -> tuple[str, str]:
    """The name of the code that a setting named, and its file's digest. Both are empty if it named none."""
    name, is_code, file_digest = identity.get(key, "").partition(_IN_CODE)
    return (name, file_digest) if is_code else ("", "")


def changed_files(topology: Topology, here: Identity, there: Identity) -> list[str]:
    """Those that the topology names, and in which the same name now stands in other code."""
    pairs = {key: (stored_code(here, key), stored_code(there, key)) for key in named_code(topology)}
    return sorted({str(code_file(topology, key)) for key, (a, b) in pairs.items() if a[0] == b[0] and a != b})


def nodes_own(topology: Topology) -> Identity:
    """The settings that single nodes give for themselves."""
    found = {}
    for key in ("classes", "samples", "step_size"):
        if own := {node.id: value for node in topology.nodes if (value := getattr(node, key)) is not None}:
            found[f"the nodes' own {key}"] = _brief(own)
    return found


def graph_of(topology: Topology) -> Identity:
    """Add it to both identities for `differences` to name the nodes and edges."""
    return {_GRAPH: json.dumps(topology.adjacency, ensure_ascii=False, separators=(",", ":"))}


def differences(here: Mapping[str, str], there: Mapping[str, str]) -> str:
    """Empty where they agree."""
    keys = [key for key in {**here, **there} if key != _GRAPH and here.get(key) != there.get(key)]
    words = []
    if of_graph := [key for key in ("nodes", "edges") if key in keys]:
        words = list(_graph_differences(here, there)) or [f"the two topology files list different {of_graph[0]}"]
    for key in keys:
        if key not in of_graph:
            words.append(f"{key} is {here.get(key, 'unset')} here and {there.get(key, 'unset')} there")
    return listing(words, most=4)


def _agreed(topology: Topology) -> Identity:
    settings = topology.document()
    values = {
        f"{name}.{key}": value
        for name, kept in _KEPT_AT_DEFAULT.items()
        for changed in [getattr(topology, name).model_dump(exclude_defaults=True)]
        for key, value in settings[name].items()
        if key in kept or key in changed
    }
    values |= {f"training.metrics[{index}]": each for index, each in enumerate(values.pop("training.metrics", ()))}
    values |= {"model": topology.model, "link.codec": topology.link.codec, "seed": topology.seed}
    values |= {key: code.name for key, code in named_code(topology).items()}
    if "model" in named_code(topology):
        values["model"] = _OWN["model"]
    if topology.data.is_files or not topology.data.is_partitioned:
        values["data.source"] = _OWN["data.source"]
    if not topology.data.is_partitioned:
        values.pop("data.test_share", None)
    values |= {"nodes": list(topology.by_id), "edges": topology.adjacency}
    kept = {key: _brief(value) for key, value in values.items() if key not in _FREE_TO_CHANGE and value is not None}
    return kept | nodes_own(topology)


def _graph_differences(here: Mapping[str, str], there: Mapping[str, str]) -> Iterator[str]:
    try:
        ours, theirs = (_ADJACENCY.validate_json(each.get(_GRAPH, "")) for each in (here, there))
    except ValidationError:
        return
    for one, other, place in ((ours, theirs, "here"), (theirs, ours, "there")):
        others = _edges(other)
        nodes = [id for id in one if id not in other]
        edges = [text for ends, text in _edges(one).items() if ends not in others]
        for kind, names in (("node", nodes), ("edge", edges)):
            if len(names) > 1:
                yield f"the {kind}s {listing(names, 4)} are only {place}"
            elif names:
                yield f"the {kind} {names[0]} is only {place}"
    if ours.keys() == theirs.keys() and list(ours) != list(theirs):
        first, second = next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
        yield f"nodes is in another order: {first} stands here where {second} stands there"


def _edges(adjacency: _Adjacency) -> dict[frozenset[str], str]:
    edges: dict[frozenset[str], str] = {}
    for one, around in adjacency.items():
        for other in around:
            edges.setdefault(frozenset((one, other)), f"{one} to {other}")
    return edges


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return text if len(text) <= 40 else digest(text.encode())
