"""What makes two runs the same run, as flat text that can be compared and quoted."""

import json
from collections.abc import Mapping
from typing import Any

from difffl.node.errors import listing
from difffl.node.topology.code import code_digest, code_file, digest, named_code
from difffl.node.topology.graph_difference import Adjacency, graph_difference, guess_graph
from difffl.node.topology.settings import Topology

__all__ = ["Identity", "differences", "digest", "run_identity", "shared_identity", "with_graph"]

Identity = dict[str, str]

_FREE_TO_CHANGE = {
    *(f"training.{key}" for key in ("epochs", "threads", "device", "checkpoint_seconds", "test_batch_size")),
    *(f"data.{key}" for key in ("root", "test", "workers")),
}


class _Edges(str):
    """An identity's entry that remembers the graph behind its digest, so that a difference can be put in words."""

    adjacency: Adjacency


def shared_identity(topology: Topology) -> Identity:
    """What neighbours must agree on, whatever code each site runs."""
    # Unset keys are left out, so a later setting that is unset by default changes no stored identity.
    settings = topology.document()
    sections = ("algorithm", "training", "data")
    values = {f"{name}.{key}": value for name in sections for key, value in settings[name].items()}
    values |= {f"training.metrics[{index}]": each for index, each in enumerate(values.pop("training.metrics"))}
    values |= {"model": topology.model, "link.codec": topology.link.codec, "seed": topology.seed}
    values |= {key: code.name for key, code in named_code(topology).items()}
    if "model" in named_code(topology):
        values["model"] = "own code"
    if topology.data.is_files or not topology.data.is_dealt:
        values["data.source"] = "own data"
    if not topology.data.is_dealt:
        values.pop("data.test_share", None)
    values |= {"nodes": list(topology.by_id), "edges": topology.adjacency}
    for key in ("classes", "samples", "step_size"):
        values[f"the nodes' own {key}"] = {node["id"]: node[key] for node in settings["nodes"] if key in node} or None
    identity = {key: _brief(value) for key, value in values.items() if key not in _FREE_TO_CHANGE and value is not None}
    identity["edges"] = edges = _Edges(identity["edges"])
    edges.adjacency = topology.adjacency
    return identity


def run_identity(topology: Topology) -> Identity:
    """What a run folder must agree with to be continued."""
    identity = {key: str(value) for key, value in shared_identity(topology).items()}
    if topology.data.is_files:
        identity["data.test_share"] = _brief(topology.data.test_share)
    for key, code in named_code(topology).items():
        identity[key] = f"{code.name} in code {code_digest(code_file(topology, key))}"
    return identity


def differences(here: Mapping[str, str], there: Mapping[str, str]) -> str:
    """Empty where they agree."""
    keys = [key for key in {**here, **there} if here.get(key) != there.get(key)]
    words = _graph_words(here, there) if {"nodes", "edges"} & set(keys) else []
    keys = [key for key in keys if not (words and key in ("nodes", "edges"))]
    words += [f"{key} is {here.get(key, 'unset')} here and {there.get(key, 'unset')} there" for key in keys]
    return listing(words, most=4)


def with_graph(identity: Identity, topology: Topology) -> Identity:
    """A stored identity, which knows its graph again if that is the topology's."""
    shared = shared_identity(topology)
    is_its_graph = all(shared[key] == identity.get(key) for key in ("nodes", "edges"))
    return identity | {"edges": shared["edges"]} if is_its_graph else identity


def _graph_words(here: Mapping[str, str], there: Mapping[str, str]) -> list[str]:
    if not isinstance(ours := here.get("edges"), _Edges):
        return []

    def fits(graph: Adjacency) -> bool:
        return (_brief(list(graph)), _brief(graph)) == (there.get("nodes"), there.get("edges"))

    theirs = there.get("edges")
    if graph := theirs.adjacency if isinstance(theirs, _Edges) else guess_graph(ours.adjacency, fits):
        return graph_difference(ours.adjacency, graph)
    what = "edges" if here.get("nodes") == there.get("nodes") else "nodes"
    return [f"the two topology files list different {what}"]


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return text if len(text) <= 40 else digest(text.encode())
