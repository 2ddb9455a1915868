"""A node's own folder, which is complete by itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from difffl.node.errors import Mistake, Occupied, listing
from difffl.node.files import read_json, replace_text, writing
from difffl.node.storage.record import FORMAT, Record
from difffl.node.topology.identity import Identity, differences
from difffl.node.topology.settings import Topology
from difffl.node.topology.writing import topology_text

NODES, TOPOLOGY, RESULT = "nodes", "topology.json", "result.json"
_LOCK = ".lock"


@dataclass(frozen=True)
class NodeFolder:
    run: Path
    id: str

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def path(self) -> Path:
        return self.run / NODES / self.id

    @property
    def metrics(self) -> Path:
        return self / "metrics.jsonl"

    @property
    def model(self) -> Path:
        return self / "model.safetensors"

    @property
    def log(self) -> Path:
        return self / "log.txt"

    def read_record(self) -> Record | None:
        if not (file := self / "status.json").exists():
            return None
        contents = read_json(file)
        if isinstance(contents, dict) and contents.get("format", FORMAT) != FORMAT:
            raise Mistake(f"{file}: format {contents['format']}, but this difffl reads {FORMAT}; upgrade difffl")
        try:
            return Record.model_validate(contents)
        except ValidationError:
            raise Mistake(f"{file}: not a status file that difffl wrote") from None

    def write_record(self, record: Record) -> None:
        replace_text(self / "status.json", f"{record.model_dump_json(indent=2)}\n")

    def check(self, topology: Topology, identity: Identity) -> Record | None:
        """Its record, if it holds this run. Refuses a folder that holds anything else."""
        if (record := self.read_record()) is None:
            refuse_other_files(self.path)
            return None
        differing = differences(identity, record.identity)
        training = topology.training
        if not differing and training.epochs < record.epochs and training.rounds <= record.rounds:
            differing = f"training.epochs is {training.epochs} here and {record.epochs} there, and it is past that"
        if differing:
            where = f"{self.run} holds another run, as node {self.id}'s folder shows"
            raise Occupied(f"{where}: {differing}")
        return record

    @contextmanager
    def claimed(self, topology: Topology, identity: Identity) -> Iterator[Record]:
        """The folder is this process's, and shows as running."""
        check_run_folder(self.run)
        self.check(topology, identity)
        with locked(self.path):
            epochs, pid = topology.training.epochs, self / "pid"
            record = self.check(topology, identity) or Record(id=self.id, identity=identity, epochs=0, code_folder="")
            if not record.has_reached(epochs):
                record.status, record.is_released = "interrupted", False
            record.epochs, record.error, record.code_folder = epochs, None, str(topology.folder)
            record.has_diverged = False
            record.restarts += pid.exists()
            self.write_record(record)
            write_topology(self.path, topology)
            replace_text(pid, f"{os.getpid()}\n")
            try:
                yield record
            finally:
                pid.unlink(missing_ok=True)


def check_run_folder(run: Path) -> None:
    if not (run / NODES).is_dir():
        refuse_other_files(run, but=NODES)


def refuse_other_files(folder: Path, but: str = "") -> None:
    if folder.exists() and not folder.is_dir():
        raise Mistake(f"{folder} is a file, not a folder")
    names = sorted(each.name for each in folder.glob("*"))
    if others := [name for name in names if name not in (but, _LOCK, ".DS_Store") and not name.endswith(".draft")]:
        raise Occupied(f"{folder} is not empty and holds no run: it has {listing(others, 4)}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder. The system frees the lock when its holder dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / _LOCK)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            # The processes of a run that was just killed may take a moment to go.
            lock.acquire(timeout=3)
        except Timeout:
            raise Mistake(f"{folder} is in use by a run that is still going") from None
    try:
        yield
    finally:
        lock.release()


def write_topology(folder: Path, topology: Topology) -> None:
    replace_text(folder / TOPOLOGY, topology_text(topology.document()))
