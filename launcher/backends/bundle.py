"""A run packed for nodes that cannot see the user's folder: its settings and its code, but never its data."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import msgpack

from difffl.node.common.files import read_bytes, writing
from difffl.node.config.code import named_code
from difffl.node.config.identity import Identity
from difffl.node.config.topology import Changes, Topology
from difffl.node.config.topology_file import read_topology, topology_text
from difffl.node.errors import Failure, Mistake, explanation
from difffl.node.link.zmq.transport import Transport
from difffl.node.runtime.process import long_lived, prepare_process
from difffl.node.runtime.signals import Stop
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.record import Ending

MAX_CODE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class CodeBundle:
    """A topology and the Python files beside it."""

    root: str
    """The folder that its files were taken from."""
    topology_file: str
    files: dict[str, bytes]
    identity: Identity

    @classmethod
    def pack(cls, topology: Topology, identity: Identity, root: Path, nodes: dict[str, Changes]) -> Self:
        """`nodes` says how each is reached. Watchers are left out, since no address of the file holds any more."""
        document = topology.changed({}, nodes).document()
        del document["watchers"]
        file = (topology.folder.resolve() / topology.file.name).relative_to(root).as_posix()
        files, size = {file: topology_text(document).encode()}, 0
        for module in {module for folder in code_folders(topology) for module in _modules(folder)}:
            contents = files[module.relative_to(root).as_posix()] = read_bytes(module)
            if (size := size + len(contents)) > MAX_CODE_BYTES:
                limit = f"over {MAX_CODE_BYTES // 2**20} MiB of Python files to send to the nodes"
                raise Mistake(f"{topology.folder} has {limit}; give the topology and its code a folder of their own")
        return cls(str(root), file, files, identity)

    def unpack(self, folder: Path) -> Topology:
        """Whatever else this machine has under `root` is linked in, so that relative paths still lead to the data."""
        for name, contents in self.files.items():
            with writing(file := folder / name):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(contents)
        _link_the_rest(Path(self.root), folder)
        return read_topology(folder / self.topology_file)

    def to_bytes(self) -> bytes:
        return bytes(msgpack.packb(asdict(self)))

    @classmethod
    def from_bytes(cls, contents: bytes) -> Self:
        return cls(**msgpack.unpackb(contents))


def code_folders(topology: Topology) -> set[Path]:
    """Those that the user's code imports from. A file named by its absolute path is expected to be there already."""
    names = named_code(topology).values()
    files = [name.place for name in names if name.is_file and not Path(name.place).is_absolute()]
    return {located(topology, "."), *(located(topology, file).parent for file in files)} if names else set()


def data_paths(topology: Topology, id: str) -> list[str]:
    """What the file says that one node reads, as the file spells it."""
    data = topology.data
    paths = [topology.data_path(id), data.test] if data.is_files else [data.root]
    return [path for path in paths if path]


def is_relative(path: str) -> bool:
    return not Path(path.replace("\\", "/")).expanduser().is_absolute()


def located(topology: Topology, path: str, id: str = "") -> Path:
    """Where a path of the file leads, without `..` and without following the path's own links."""
    whole = topology.path(path, id)
    if is_relative(path):
        whole = topology.folder.resolve() / whole.relative_to(topology.folder)
    return Path(os.path.normpath(whole))


def common_root(topology: Topology, others: Iterable[Path] = ()) -> Path:
    """The folder that no relative path of the file leads out of."""
    data = [
        located(topology, path, id) for id in topology.running for path in data_paths(topology, id) if is_relative(path)
    ]
    return Path(os.path.commonpath([topology.folder.resolve(), *code_folders(topology), *data, *others]))


def note_code_folder(folder: NodeFolder, code_folder: str) -> None:
    """A node records where it unpacked the code, but `load_model` needs the original."""
    with suppress(Failure):
        if record := folder.read_record():
            folder.write_record(record.model_copy(update={"code_folder": code_folder}))


def _modules(folder: Path) -> Iterator[Path]:
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name.isidentifier() and not _is_environment(Path(place, name))]
        yield from (file for name in files if name.endswith(".py") and (file := Path(place, name)).is_file())


def _is_environment(folder: Path) -> bool:
    # Path.exists would raise for a folder that we may not enter.
    return any(os.path.exists(folder / sign) for sign in ("pyvenv.cfg", "conda-meta"))  # noqa: PTH110


def _link_the_rest(original: Path, copy: Path) -> None:
    with suppress(OSError):  # On another machine it need not exist.
        for entry in original.iterdir():
            if (twin := copy / entry.name).is_dir():
                _link_the_rest(entry, twin)
            elif not twin.exists() and entry.name != "__pycache__":
                twin.symlink_to(entry)


def run_bundle(
    bundle: CodeBundle, site: Path, folder: NodeFolder, transport: Transport, stop: Stop
) -> tuple[Ending, str | None]:
    """Unpacks it into `site`. Returns how the node ended, and its error."""
    try:
        topology = bundle.unpack(site)
        os.chdir(topology.folder)
        prepare_process(topology.training.threads or 1)
        with long_lived():
            from difffl.node.runtime.lifecycle import Job, run_to_end

        ending, error = run_to_end(Job(topology, bundle.identity, folder, transport), stop)
    except Exception as problem:
        ending, error = Ending(problem.exit_status if isinstance(problem, Failure) else 1), explanation(problem)
    # The user knows the originals, not their copies.
    return ending, error and error.replace(f"{site}/", f"{bundle.root.rstrip('/')}/")
