"""What a node's result rests on besides the run's identity: its data, and the modules that its code imports."""

import hashlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from difffl.node.common.files import entries, files_below, read_json
from difffl.node.config.code import (
    GIVEN_PREFIX,
    code_digest,
    code_file,
    digest,
    import_folders,
    import_path,
    is_library,
    named_code,
    own_modules,
)
from difffl.node.config.identity import Identity
from difffl.node.config.topology import Topology
from difffl.node.config.values import torchvision_name
from difffl.node.storage.record import Contents, Inputs

_SETTING = "data."
"""Data that a setting names is known by that setting, so that it may move."""


@dataclass
class Changes:
    """What differs from a node's record, in words."""

    code: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    is_all_here: bool = True
    """Whether all its data is on this machine. What is not cannot be compared."""


def named_data(topology: Topology, id: str) -> dict[str, Path]:
    data, places = topology.data, {}
    if torchvision_name(data.source) and data.root:
        # torchvision holds its own downloads to their checksums, but these files are read as they are.
        places["data.root"] = topology.path(data.root) / "*-ubyte.gz"
        places["data.root, unpacked"] = topology.path(data.root) / "*-ubyte"
    owners = topology.owners[id][: 1 if data.is_partitioned else None]
    for owner in owners if data.is_files else ():
        whose = f" of {owner}" if len(owners) > 1 else ""
        places[f"data.source{whose}"] = topology.path(topology.data_path(owner), owner)
        if data.test:
            places[f"data.test{whose}"] = topology.path(data.test, owner)
    return {f"{key}:": place for key, place in places.items()}


def present_inputs(topology: Topology, id: str, read: list[Path], before: Inputs | None) -> Inputs:
    """For a node that has just made its task, and `read` those places to do so."""
    known = before.data if before else {}
    given = [file.with_suffix(".bin") for file in _given_files(topology).values()]
    # A cache that the code wrote at its first start may be all that it reads at the next.
    places = {key: topology.folder / key for key in known if not _is_named(key)}
    places |= {_key(topology, each): each for each in read if each not in given}
    found = {key: contents_of(place, known.get(key)) for key, place in (places | named_data(topology, id)).items()}
    code, data = _given_objects(topology)
    # Some modules are imported only in training.
    earlier = {path: code_digest(file) for path, file in _modules(topology, before.code if before else {})}
    return Inputs(
        code=earlier | imported_code(topology) | code,
        data={key: each for key, each in found.items() if each} | data,
    )


def imported_code(topology: Topology) -> dict[str, str]:
    """The user's modules that are loaded, but for the files that the topology names, which are in its identity."""
    if not (named := {code_file(topology, key) for key in named_code(topology)}):
        return {}
    folders = _own_folders(topology)
    files = {import_path(name, file): file for name, file in own_modules().items() if file not in named}
    return {path: code_digest(file) for path, file in files.items() if _find(path, folders, file)}


def changed_code(topology: Topology, code: Mapping[str, str]) -> list[str]:
    return [str(file) for path, file in _modules(topology, code) if code_digest(file) != code[path]]


def without_given_code(identity: Identity, topology: Topology, inputs: Inputs | None) -> Identity:
    """Leaves the functions given to `difffl.launch` to `changes`, which can name what differs and allow new rows."""
    listed = {name.rpartition(", which ")[2] for name in (*inputs.code, *inputs.data)} if inputs else set()
    given = {key for key in _given_files(topology) if f"{key} uses" in listed}
    return {key: value for key, value in identity.items() if key not in given}


def changes(topology: Topology, id: str, inputs: Inputs) -> Changes:
    code, data = _given_objects(topology)
    found = Changes(changed_code(topology, inputs.code))
    found.code += [name for name, now in code.items() if inputs.code.get(name) != now]
    found.data += [name for name, now in data.items() if inputs.data.get(name) != now]
    named = named_data(topology, id)
    for key, place in _places(topology, id, inputs):
        if not (now := contents_of(place, inputs.data[key])):
            found.is_all_here = False
        elif now.digest != inputs.data[key].digest:
            found.data.append(_key(topology, place))
    if found.is_all_here:
        has, had = (any(key.startswith("data.test") for key in keys) for keys in (named, inputs.data))
        found.data += ["data.test"] * (has != had and any(map(_is_named, inputs.data)))
    return found


def without_each_sites_own(topology: Topology, nodes: Mapping[str, Inputs]) -> dict[str, Inputs]:
    """Where nodes found different things under one name, they ran on different machines, and this one's is neither."""
    seen: dict[object, set[str]] = {}
    for id, inputs in nodes.items():
        for name, value in inputs.code.items():
            seen.setdefault(name, set()).add(value)
        for key, place in _places(topology, id, inputs):
            seen.setdefault(place, set()).add(inputs.data[key].digest)
    kept = {}
    for id, inputs in nodes.items():
        own = {key for key, place in _places(topology, id, inputs) if len(seen[place]) > 1}
        code = {name: value for name, value in inputs.code.items() if len(seen[name]) == 1}
        kept[id] = Inputs(code=code, data={key: each for key, each in inputs.data.items() if key not in own})
    return kept


def _places(topology: Topology, id: str, inputs: Inputs) -> Iterator[tuple[str, Path]]:
    named = named_data(topology, id)
    for key, contents in inputs.data.items():
        if key in named or (contents.stamp and not _is_named(key)):
            yield key, named.get(key) or topology.folder / key


def _is_named(key: str) -> bool:
    return key.startswith(_SETTING) and key.endswith(":")


def _key(topology: Topology, place: Path) -> str:
    """Relative where that leads to the same file in a container or in a copy of the project."""
    for folder in (topology.folder, topology.folder.resolve()):
        above = Path(os.path.normpath(folder)).parent
        if place.is_relative_to(folder) or (above != above.parent and place.is_relative_to(above)):
            return Path(os.path.relpath(place, folder)).as_posix()
    return place.as_posix()


def _given_files(topology: Topology) -> dict[str, Path]:
    """Those in which `difffl.launch` lists the objects that each function uses, as code or as data."""
    files = {key: Path(name.place) for key, name in named_code(topology).items()}
    given = {key: file for key, file in files.items() if file.is_absolute() and file.name.startswith(GIVEN_PREFIX)}
    return {key: listed for key, file in given.items() if (listed := file.with_suffix(".json")).exists()}


def _given_objects(topology: Topology) -> tuple[dict[str, str], dict[str, Contents]]:
    code: dict[str, str] = {}
    data: dict[str, Contents] = {}
    for key, file in _given_files(topology).items():
        listed = read_json(file)
        code |= {f"{name}, which {key} uses": each for name, each in listed["code"].items()}
        data |= {f"{name}, which {key} uses": Contents(digest=each) for name, each in listed["data"].items()}
    return code, data


def _modules(topology: Topology, paths: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """Those of the modules that are on this machine."""
    folders = _own_folders(topology)
    return ((path, file) for path in paths if (file := _find(path, folders)))


def _own_folders(topology: Topology) -> list[Path]:
    """In the order in which a node searches them. A script's own are those that it hands on to its nodes."""
    is_given = bool(_given_files(topology))
    others = sys.path if is_given else os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [each for key in named_code(topology) for each in import_folders(topology, key)]
    folders = [*folders, *(Path(each).absolute() for each in others if each or is_given)]
    return [each for each in dict.fromkeys(folders) if not is_library(str(each))]


def _find(path: str, folders: list[Path], loaded: Path | None = None) -> Path | None:
    """The file that a module's path leads to, unless that is another than the one that was `loaded`."""
    file = next(filter(os.path.isfile, (folder / path for folder in folders)), None)
    return file if file and (not loaded or file.resolve() == loaded.resolve()) else None


log = logging.getLogger(__name__)

_CHUNK = 2**20
_SILENT_BYTES = 4 * 10**9


def contents_of(place: Path, known: Contents | None = None) -> Contents | None:
    """Of a file, a folder with all below it, or the entries of one folder, as in `data/*` or `data/*.csv`.

    None where it is not on this machine. Its own name does not count, so a copy has the same digest.
    """
    stamp, size = hashlib.sha256(), 0
    try:
        for name, path in _entries(place):
            # A copy that keeps the old time of modification cannot keep the time of change.
            stat = os.stat(path) if path else None  # noqa: PTH116
            stamp.update(repr((name, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))).encode())
            size += stat.st_size if stat else 0
        if known and known.stamp == digest(stamp.digest()):
            return known
        return _read(place, digest(stamp.digest()), size)
    except OSError:
        return None


@lru_cache(maxsize=64)
def _read(place: Path, stamp: str, size: int) -> Contents:
    if size > _SILENT_BYTES:
        log.warning("reading the %.0f GB of %s, to be able to tell when they change", size / 1e9, place)
    whole = hashlib.sha256()
    for name, path in _entries(place):
        own = hashlib.sha256()
        if path:
            with suppress(PermissionError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
                while chunk := file.read(_CHUNK):
                    own.update(chunk)
        whole.update(os.fsencode(name) + own.digest())
    return Contents(digest=digest(whole.digest()), stamp=stamp)


def _entries(place: Path) -> Iterator[tuple[str, str | None]]:
    """Each name, with a path if it is a file's."""
    if place.name.startswith("*"):
        alike = (each for each in entries(place.parent) if each.name.endswith(place.name[1:]))
        return ((each.name, each.path if each.is_file() else None) for each in alike)
    found = [("", str(place))] if place.is_file() else files_below(place)
    return ((name, path) for name, path in found if os.path.isfile(path))  # noqa: PTH113
