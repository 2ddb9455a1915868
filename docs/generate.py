"""Writes the parts of the manual that come from the code. Run it after changing a setting, a command or the API."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import click
import griffe
from pydantic import BaseModel

import difffl
from difffl.launcher.cli.launch import launch
from difffl.launcher.cli.tools import tools
from difffl.launcher.experiment.plan import ExperimentFile
from difffl.node.cli import node
from difffl.node.config.sections import STRATEGIES, Algorithm, Data, Link, Training
from difffl.node.config.topology import Node, Topology
from difffl.node.link.protocol.states import TRANSITIONS, State

REFERENCE = Path(__file__).parent / "reference"
_BLOCK = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SECTIONS: dict[str, type[BaseModel]] = {"algorithm": Algorithm, "training": Training, "data": Data, "link": Link}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_SIZES = {"maxItems", "maxProperties"}
_NO_REAL_LIMIT = 10**8
_INTERNAL = {
    "Peer": {"transport", "profile", "pause", "bytes_before", "last_rounds", "topology", "id"},
    "Result": {"format", "write", "with_settled_epochs", "named", "headline"},
    "Failure": {"exit_status"},
    "Mistake": {"exit_status"},
}
_INTERNAL_PARAMETERS = {"self", "transport", "profile"}


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


@cache
def _source(module: str) -> griffe.Module:
    """Python keeps no docstring of an attribute, so they are read from the source."""
    file = Path(inspect.getfile(import_module(module)))
    return griffe.visit(module, file, file.read_text(encoding="utf-8"))


def _own_members(kind: type) -> dict[str, Any]:
    return dict(_source(kind.__module__).members[kind.__name__].members)


def _members(kind: type) -> dict[str, Any]:
    bases = [each for each in reversed(kind.__mro__) if each.__module__.startswith("difffl.")]
    return {name: member for base in bases for name, member in _own_members(base).items()}


def _description(member: Any) -> str:
    if not member.docstring:
        raise ValueError(f"{member.path} has no docstring, so the manual cannot describe it")
    return str(member.docstring.value)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def settings(model: type[BaseModel], prefix: str = "") -> str:
    members, schema = _members(model), model.model_json_schema()["properties"]
    rows = [
        (f"`{prefix}{key}`", _default(model, key), _one_line(_description(members[key])) + _limits(schema[key]))
        for key, field in model.model_fields.items()
        if field.annotation not in _SECTIONS.values()
    ]
    return table(("key", "default", "meaning"), rows)


def _default(model: type[BaseModel], key: str) -> str:
    if (field := model.model_fields[key]).is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None and model is Algorithm:  # A strategy fills in the defaults of its own keys.
        values = (getattr(Algorithm(strategy=name), key) for name in STRATEGIES)
        value = next((each for each in values if each is not None), None)
    return "not set" if value in (None, (), {}) else f"`{json.dumps(value).removesuffix('.0')}`"


def _limits(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    if sizes := _SIZES & schema.keys():
        return f" At most {schema[sizes.pop()]:,}."
    bounds = [f"{sign} {schema[key]:,}" for key, sign in _BOUNDS.items() if schema.get(key, 1e99) < _NO_REAL_LIMIT]
    return f" Range: {', '.join(bounds)}." if bounds else ""


def commands() -> str:
    named: dict[str, click.Command] = {"difffl-launch": launch, "difffl-node": node}
    named |= {f"difffl {name}": command for name, command in tools.commands.items()}
    return "\n\n".join(part for name, command in named.items() for part in _command(name, command))


def _command(name: str, command: click.Command) -> Iterator[str]:
    context = click.Context(command, info_name=name)
    yield f"## {name}"
    yield f"```text\n{name} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield _escaped(inspect.cleandoc(command.help or ""))
    records = (each.get_help_record(context) for each in command.params if isinstance(each, click.Option))
    rows = [(_spellings(usage), _escaped(_one_line(text))) for usage, text in filter(None, records)]
    yield table(("option", "meaning"), rows)


def _spellings(usage: str) -> str:
    """A `|` would end the table's cell."""
    option, _, values = usage.partition(" ")
    return " or ".join(f"`{f'{option} {value}'.strip()}`" for value in values.split("|"))


def _escaped(text: str) -> str:
    return text.replace("<", "&lt;")


def python_api() -> str:
    """Functions first, then classes and types."""
    names = sorted(difffl.__all__, key=str.swapcase)
    return "\n\n".join(part for name in names for part in _exported(name))


def _exported(name: str) -> Iterator[str]:
    member: Any = _source(next(f"difffl.{home}" for home, names in difffl._HOMES.items() if name in names)).members[
        name
    ]
    yield f"## {name}"
    if member.is_attribute:
        yield _python(f"difffl.{name} = {member.value}")
    elif member.is_function:
        yield _python(_signature(f"difffl.{name}", member))
    elif (constructor := member.members.get("__init__")) is not None:
        yield _python(_signature(f"difffl.{name}", constructor).removesuffix(" -> None"))
    elif bases := [str(each) for each in member.bases if str(each) in difffl.__all__]:
        yield f"A subclass of `{bases[0]}`."
    yield _description(member)
    if member.is_class:
        yield from _class_members(name)


def _class_members(name: str) -> Iterator[str]:
    hidden = _INTERNAL.get(name, set())
    members = [each for key, each in _members(getattr(difffl, name)).items() if key[0] != "_" and key not in hidden]
    if attributes := [each for each in members if each.is_attribute]:
        yield table(("attribute", "meaning"), [(f"`{each.name}`", _attribute(each)) for each in attributes])
    for method in (each for each in members if each.is_function):
        yield f"### {name}.{method.name}"
        yield _python(_signature(method.name, method))
        yield _description(method)


def _attribute(member: Any) -> str:
    kind = re.sub(r"(\w+) \| None", r"Optional[\1]", str(member.annotation or ""))  # A `|` would end the cell.
    return f"{f'`{kind}`. ' if kind else ''}{_one_line(_description(member))}"


def _signature(name: str, function: griffe.Function) -> str:
    parts: list[str] = []
    for each in function.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        if each.name not in _INTERNAL_PARAMETERS:
            default = each.default and vars(import_module(function.module.name)).get(str(each.default), each.default)
            parts.append(f"{each.name}: {each.annotation}" + (f" = {default}" if each.default else ""))
    if len(line := f"{name}({', '.join(parts)}) -> {function.returns}") <= 88:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), f") -> {function.returns}"])


def _python(code: str) -> str:
    return f"```py\n{code}\n```"


def states() -> str:
    arrows = [
        f"    {state.name} --> {target.name}: {event.value}"
        for state, moves in TRANSITIONS.items()
        for event, target in moves.items()
    ]
    ends = [f"    {state.name} --> [*]" for state in State if state not in TRANSITIONS]
    diagram = "\n".join(["```mermaid", "stateDiagram-v2", f"    [*] --> {State.JOINING.name}", *arrows, *ends, "```"])
    rows = [(f"`{state.name}`", state.value, _moves(state)) for state in State]
    return f"{diagram}\n\n{table(('state', 'what the node does', 'event → next state'), rows)}"


def _moves(state: State) -> str:
    return "; ".join(f"{event.value} → `{to.name}`" for event, to in TRANSITIONS.get(state, {}).items()) or "none"


def _block(name: str) -> str:
    others: dict[str, Callable[[], str]] = {
        "topology": lambda: settings(Topology),
        "node": lambda: settings(Node),
        "experiment": lambda: settings(ExperimentFile),
        "commands": commands,
        "python api": python_api,
        "states": states,
    }
    return settings(_SECTIONS[name], f"{name}.") if name in _SECTIONS else others[name]()


def pages() -> dict[Path, str]:
    """Each page that has generated blocks, as it should be."""
    texts = {page: page.read_text(encoding="utf-8") for page in sorted(REFERENCE.glob("*.md"))}
    return {
        page: _BLOCK.sub(lambda found: f"{found[1]}\n{_block(found[2])}\n\n{found[3]}", text)
        for page, text in texts.items()
        if _BLOCK.search(text)
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
