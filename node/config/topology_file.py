"""Reading a topology file into checked settings, or into a message that names each mistake; and writing one."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from difffl.node.common.files import read_json
from difffl.node.config.sections import Algorithm
from difffl.node.config.topology import Node, Topology
from difffl.node.config.values import Section, UnknownKey, WrongKey, shown
from difffl.node.errors import Mistake, listing, printable, suggestion

MAX_DEPTH = 32
_MISTAKES_SHOWN = 10
_OTHER_NAMES = {
    "lr": "training.step_size",
    "learning_rate": "training.step_size",
    "momentum": "training.optimizer_arguments.momentum",
    "weight_decay": "training.optimizer_arguments.weight_decay",
}
_PLAIN_WORDS = {
    "Input should be a valid dictionary": "expected an object, {...}",
    "Input should be a valid tuple": "expected a list, [...]",
    "Input should be a valid integer": "expected a whole number",
    "Input should be a valid number": "expected a number",
    "Input should be a valid string": "expected text",
}


def read_topology(file: Path, overrides: Mapping[str, Any] | None = None) -> Topology:
    return parse_topology(read_json(file), file, overrides)


def read_stored_topology(file: Path) -> Topology:
    """A run folder's. Version 1 of the folder may hold keys that had no effect."""
    document = read_json(file)
    with suppress(ValidationError, KeyError, TypeError):
        for key in Algorithm.model_validate(document["algorithm"]).idle_keys:
            del document["algorithm"][key]
    return parse_topology(document, file)


def parse_topology(
    document: Any, file: Path, overrides: Mapping[str, Any] | None = None, origin: str | Mapping[str, str] = "--set"
) -> Topology:
    """`overrides` maps dotted keys to values, and `origin` says where all or each came from. `document` is kept."""
    overrides = overrides or {}
    if not isinstance(document, dict):
        raise Mistake(f'{file}: expected an object such as {{"nodes": [1, 2], "edges": [[1, 2]]}}')
    if _is_too_deep([document, *overrides.values()]):
        raise Mistake(f"{file}: nested deeper than the limit of {MAX_DEPTH}")
    try:
        if "directed" in document:
            document = from_node_link(document)
        written = document.get("algorithm", {})
        for key, value in overrides.items():
            document = _overridden(document, key.split("."), value, key)
        return _without_idle_keys(Topology.model_validate(document).located_at(file), written)
    except WrongKey as error:
        mistakes = [(error.key, str(error))]
    except ValidationError as error:
        mistakes = mistakes_in(error)
    origins = dict.fromkeys(overrides, origin) if isinstance(origin, str) else origin
    lines = (f"{_origin_of(key, origins) or f'{file}:'} {printable(key)}: {problem}" for key, problem in mistakes)
    raise Mistake("\n".join(lines))


def _without_idle_keys(topology: Topology, written: object) -> Topology:
    """A value that has an effect in the file as written is no mistake where an override takes that away."""
    if not (idle := topology.algorithm.idle_keys):
        return topology
    meant = Algorithm()
    with suppress(ValidationError):
        meant = Algorithm.model_validate(written)
    for key, why in idle.items():
        if key in meant.idle_keys or getattr(meant, key) != getattr(topology.algorithm, key):
            raise WrongKey(f"algorithm.{key}", why)
    return topology.changed({"algorithm": {key: Algorithm.model_fields[key].default for key in idle}})


def mistakes_in(error: ValidationError) -> list[tuple[str, str]]:
    """Each wrong key, with its problem in plain words."""
    # A list whose entries are all wrong is also reported as empty, which would mislead.
    details = [each for each in error.errors() if each["type"] != "too_short" or not each["input"]]
    return [_explain(each) for each in details[:_MISTAKES_SHOWN]]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE, where VALUE is JSON or else text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise Mistake(f"--set {assignment}: expected KEY=VALUE, such as training.epochs=3")
        try:
            overrides[key.strip()] = json.loads(text)
        except (ValueError, RecursionError):
            overrides[key.strip()] = text
    return overrides


def _is_too_deep(level: list[Any]) -> bool:
    for _ in range(MAX_DEPTH + 1):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [child for children in containers for child in children]
    return bool(level)


def _overridden(section: Any, path: list[str], value: Any, key: str) -> dict[str, Any]:
    if not isinstance(section, dict) or len(path) > MAX_DEPTH:
        raise WrongKey(key, "only the keys of an object can be set one by one; set the whole value")
    first, *rest = path
    return section | {first: _overridden(section.get(first, {}), rest, value, key) if rest else value}


def _origin_of(key: str, origins: Mapping[str, str]) -> str | None:
    """Of the override that is this key, lies within it or holds it."""
    path = f"{key}.".replace("[", ".")
    return next((each for at, each in origins.items() if f"{at}.".startswith(path) or path.startswith(f"{at}.")), None)


def _explain(details: ErrorDetails) -> tuple[str, str]:
    context = details.get("ctx", {})
    cause = context.get("error")
    path = [*details["loc"], *([cause.key] if isinstance(cause, WrongKey) else [])]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    if isinstance(cause, UnknownKey):
        return key, f"unknown key{_hint(cause)}"
    if cause:
        return key, str(cause)
    match details["type"]:
        case "missing":
            return key, "missing"
        case "too_short":
            return key, f"the {'object' if isinstance(details['input'], dict) else 'list'} is empty"
        case "too_long":
            return key, f"{context['actual_length']:,} entries are more than the limit of {context['max_length']:,}"
    message = details["msg"]
    plain = next((words for start, words in _PLAIN_WORDS.items() if message.startswith(start)), None)
    return key, f"{plain or message.replace('Input should', 'must')}, not {shown(details['input'])}"


def _hint(unknown: UnknownKey) -> str:
    if ours := _OTHER_NAMES.get(unknown.key.lower()):
        return f'; did you mean "{ours}"?'
    for name, field in Topology.model_fields.items():
        if isinstance(field.default, Section) and unknown.key in type(field.default).model_fields:
            return f'; did you mean "{name}.{unknown.key}"?'
    return suggestion(unknown.key, unknown.valid) or f"; the keys here are {listing(unknown.valid, most=30)}"


_NETWORKX_KEYS = ("directed", "multigraph", "graph", "links")


def from_node_link(document: dict[str, Any]) -> dict[str, Any]:
    """From what `networkx.node_link_data` wrote, without the attributes that we have no use for."""
    if document["directed"] is not False:
        raise WrongKey("directed", "edges have no direction here; convert the graph with networkx's to_undirected()")
    attributes = document.get("graph")
    settings = {key: value for key, value in document.items() if key not in _NETWORKX_KEYS}
    if isinstance(attributes, dict):
        # Only our sections: a graph's own `model` or `seed` is likelier to describe how it was generated.
        sections = {key: value for key, value in attributes.items() if isinstance(value, dict)}
        settings = {key: value for key, value in sections.items() if key in Topology.model_fields} | settings
    if isinstance(nodes := document.get("nodes"), list):
        settings["nodes"] = [_node(node) for node in nodes]
    if isinstance(edges := document.get("edges", document.get("links")), list):
        settings["edges"] = [edge for edge in map(_edge, edges) if not _is_loop(edge)]
    return settings


def _node(node: Any) -> Any:
    if not isinstance(node, dict):
        return _flat(node)
    return {key: _flat(value) if key == "id" else value for key, value in node.items() if key in Node.model_fields}


def _edge(edge: Any) -> Any:
    if isinstance(edge, dict) and "source" in edge and "target" in edge:
        return [_flat(edge["source"]), _flat(edge["target"])]
    return edge


def _is_loop(edge: Any) -> bool:
    return isinstance(edge, list) and len(edge) == 2 and edge[0] == edge[1]


def _flat(id: Any) -> Any:
    return "-".join(str(_flat(part)) for part in id) if isinstance(id, list | tuple) else id


_WIDTH = 110


def topology_text(document: Mapping[str, Any]) -> str:
    """A line for each section, with long lists wrapped."""
    return "{\n" + ",\n".join(f"  {_inline(key)}: {_value(value)}" for key, value in document.items()) + "\n}\n"


def _value(value: Any) -> str:
    if not isinstance(value, list) or len(_inline(value)) <= _WIDTH:
        return _inline(value)
    lines: list[str] = []
    for entry in map(_inline, value):
        if lines and len(lines[-1]) + len(entry) < _WIDTH and "{" not in lines[-1] + entry:
            lines[-1] += f", {entry}"
        else:
            lines.append(entry)
    return "[\n" + ",\n".join(f"    {line}" for line in lines) + "\n  ]"


def _inline(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
