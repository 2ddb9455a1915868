"""From the folders that a user names to runs. Node folders are one run if their settings agree and no id repeats."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from difffl.launcher.report.runs import RunHistory, counted
from difffl.launcher.run.results import NodeHistory
from difffl.node.config.identity import without_sites_own
from difffl.node.config.topology import Topology
from difffl.node.config.topology_file import read_stored_topology
from difffl.node.errors import Mistake, printable
from difffl.node.storage.folder import NODES, TOPOLOGY, NodeFolder
from difffl.node.storage.metrics import parse_lines

_LOG_LINES, _LOG_BYTES = 20, 2**14
_Settings = frozenset[tuple[str, str]]


class _LooseFolder(NodeFolder):
    """A node's folder, wherever it was copied to and whatever it is called there."""

    @property
    def path(self) -> Path:
        return self.run / self.id


@dataclass
class _Group:
    """Node folders that belong to one run."""

    settings: _Settings | None
    homes: list[Path]
    """The folders that its nodes' folders were found in."""
    nodes: dict[str, NodeHistory] = field(default_factory=dict)
    topologies: list[Path] = field(default_factory=list)


def find_runs(given: Sequence[Path]) -> list[RunHistory]:
    groups: list[_Group] = []
    for folder in dict.fromkeys(_checked(each) for each in given):
        for found in _groups_in(folder):
            alike = (each for each in groups if found.settings and each.settings == found.settings)
            if group := next((each for each in alike if each.nodes.keys().isdisjoint(found.nodes)), None):
                group.nodes |= found.nodes
                group.homes += found.homes
                group.topologies += found.topologies
            else:
                groups.append(found)
    return [_run(group, name) for group, name in zip(groups, _names(groups), strict=True)]


def home_of(folder: Path) -> Path:
    """The run folder around a node's folder, or around `nodes`. Any other folder is its own home."""
    folder = folder.parent if is_node_folder(folder) else folder
    return folder.parent if folder.name == NODES and not (folder / NODES).is_dir() else folder


def is_node_folder(folder: Path) -> bool:
    return (folder / "status.json").is_file()


def _checked(folder: Path) -> Path:
    if not folder.is_dir():
        raise Mistake(f"{folder}: {'a file, not a folder' if folder.exists() else 'no such folder'}")
    if not _node_folders(folder) and not ((folder / NODES).is_dir() and (folder / TOPOLOGY).is_file()):
        inside = next((each for each in ("*", "variants/*/*") if any(folder.glob(f"{each}/{NODES}"))), None)
        hint = f"; for the runs inside it, name {folder / inside}" if inside else ""
        raise Mistake(f"{folder} holds no run: it has neither {NODES}/<id>/status.json nor a node's own files{hint}")
    return folder.resolve()


def _node_folders(folder: Path) -> list[Path]:
    if is_node_folder(folder):
        return [folder]
    inside = sorted((folder / NODES if (folder / NODES).is_dir() else folder).glob("*"))
    return [each for each in inside if is_node_folder(each)]


def _groups_in(folder: Path) -> list[_Group]:
    home = home_of(folder)
    groups: list[_Group] = []
    read = [(path, _read_node(path)) for path in _node_folders(folder)]
    # A node whose record is damaged comes last, and is taken to belong with the others.
    for path, node in sorted(read, key=lambda each: each[1].record is None):
        settings = frozenset(without_sites_own(node.record.identity).items()) if node.record else None
        group = next((each for each in groups if settings in (None, each.settings) and node.id not in each.nodes), None)
        if not group:
            groups.append(group := _Group(settings, [home]))
        group.nodes[node.id] = node
        group.topologies.append(path / TOPOLOGY)
    groups = groups or [_Group(None, [home])]
    if len(groups) == 1 and (home / NODES).is_dir():
        groups[0].topologies.insert(0, home / TOPOLOGY)
    return groups


def _read_node(path: Path) -> NodeHistory:
    folder, node = _LooseFolder(path.parent, path.name), NodeHistory(path.name)
    try:
        node.record = folder.read_record()
        node.id = node.record.id if node.record else node.id
    except Mistake as error:
        node.damage.append(str(error).replace(f"{path}{os.sep}", ""))
    try:
        contents = folder.metrics.read_bytes() if folder.metrics.exists() else b""
        lines = list(parse_lines(contents))
        node.lines = [line for _, line in sorted({line.epoch: line for line in lines}.items())]
        if torn := len(contents.splitlines()) - len(lines):
            node.damage.append(f"{counted(torn, 'line')} of metrics.jsonl")
        node.log = _last_lines(folder.log) if folder.log.exists() else []
    except OSError as error:
        node.damage.append(f"{Path(error.filename or '').name}: {error.strerror}")
    return node


def _last_lines(file: Path) -> list[str]:
    with file.open("rb") as opened:
        opened.seek(max(0, file.stat().st_size - _LOG_BYTES))
        return [printable(line) for line in opened.read().decode(errors="replace").splitlines()[-_LOG_LINES:]]


def _run(group: _Group, name: str) -> RunHistory:
    topology = _topology(group)
    return RunHistory(name, topology, {id: group.nodes.get(id) or NodeHistory(id) for id in topology.running})


def _topology(group: _Group) -> Topology:
    """Only one copy is read, since each is as long as the graph."""
    problem = None
    for file in filter(Path.exists, group.topologies):
        try:
            return read_stored_topology(file)
        except Mistake as error:
            problem = problem or error
    raise problem or Mistake(f"{group.topologies[-1]} is missing; copy each node's folder whole")


def _names(groups: Sequence[_Group]) -> list[str]:
    """As many of the last parts of their paths as tell them apart."""
    homes = [_common_home(group.homes) for group in groups]
    for depth in range(1, max(len(home.parts) for home in homes) + 1):
        names = [Path(*home.parts[-depth:]).as_posix() for home in homes]
        if len(set(names)) == len(set(homes)):
            break
    counts = Counter(names)
    return [printable(name if counts[name] == 1 else f"{name} ({at})") for at, name in enumerate(names, 1)]


def _common_home(homes: Sequence[Path]) -> Path:
    is_named_alike = len({home.name for home in homes}) == 1 or len({home.anchor for home in homes}) > 1
    return homes[0] if is_named_alike else Path(os.path.commonpath(homes))
