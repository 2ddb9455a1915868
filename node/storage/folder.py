"""A node's own folder, which is complete by itself."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from difffl.node.common.files import is_draft, is_json, read_json, remove_drafts, replace_text, writing
from difffl.node.config.code import code_digest, digest
from difffl.node.config.identity import Identity, changed_files, differences, graph_of, shared_identity
from difffl.node.config.topology import Topology
from difffl.node.config.topology_file import read_stored_topology, topology_text
from difffl.node.errors import Mistake, Occupied, listing
from difffl.node.storage.inputs import Changes, changes, without_given_code
from difffl.node.storage.metrics import parse_lines
from difffl.node.storage.record import FORMAT, Inputs, Record

NODES, TOPOLOGY, RESULT = "nodes", "topology.json", "result.json"
LATEST, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"
HELD_OUT = "held-out.safetensors"
_LOCK = ".lock"


class _Unreadable(Mistake):
    """A status.json is damaged."""


@dataclass(frozen=True)
class NodeFolder:
    """Where one node keeps its files, and whether they are whole and of the present run."""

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

    @property
    def held_out(self) -> Path:
        return self / HELD_OUT

    def checkpoint_after(self, round: int | str) -> Path:
        """Kept from the last round of a neighbour that has fewer epochs, in case it is our file that is wrong."""
        return self / f"checkpoint.round-{round}.safetensors"

    def read_record(self) -> Record | None:
        if not (file := self / "status.json").exists():
            return None
        try:
            contents = read_json(file)
        except Mistake as error:
            raise _Unreadable(str(error)) from None
        if isinstance(contents, dict) and contents.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise Mistake(f"{file}: format {contents['format']}, but this difffl reads {FORMAT}; upgrade difffl")
        try:
            return Record.model_validate(contents)
        except ValidationError:
            raise _Unreadable(f"{file}: not a status file that difffl wrote") from None

    def recover_record(self) -> Record | None:
        """Where status.json is lost, the record as of the last checkpoint."""
        with suppress(_Unreadable):
            if record := self.read_record():
                return record
        for header in map(_header, self.checkpoints()):
            with suppress(ValidationError):
                record = Record.model_validate_json((header or {}).get("record", ""))
                return record.model_copy(update={"status": "interrupted", "is_released": False})
        return None

    def write_record(self, record: Record) -> None:
        replace_text(self / "status.json", f"{record.model_dump_json(indent=2)}\n")

    def check(self, topology: Topology, identity: Identity) -> Record | None:
        """Its record, if it holds this run. Refuses a folder that holds anything else."""
        if (record := self.recover_record() or self._record_by_settings(topology, identity)) is None:
            refuse_other_files(self.path, but="status.json")
            return None
        differing, training = "", topology.training
        # Format 1 recorded any value of a key that had no effect.
        unused = {f"algorithm.{name}" for name in topology.algorithm.unused_keys}
        record.identity |= {key: identity[key] for key in unused & identity.keys()}
        has_nothing = not (record.rounds or record.has_diverged or self.checkpoints() or self.metrics.exists())
        if has_nothing and self.id in topology.owners and identity != record.identity:  # As after a failed dry run.
            return Record(id=self.id, identity=identity, epochs=0, code_folder="")
        if identity != record.identity:
            here, there = (without_given_code(each, topology, record.inputs) for each in (identity, record.identity))
            stored, files = self._stored_topology(), changed_files(topology, here, there)
            differing = differences(here | graph_of(topology), there | (graph_of(stored) if stored else {}))
            differing = f"its code has changed: {listing(files, 4)}" if files else differing
        can_end_here = not record.is_within_round or self.checkpoint_after(training.rounds).exists()
        is_past = record.rounds > training.rounds or (record.rounds == training.rounds and not can_end_here)
        if not differing and training.epochs < record.epochs and is_past:
            differing = f"training.epochs is {training.epochs} here and {record.epochs} there, and it is past that"
        if differing:
            raise self._occupied(differing)
        return record

    def check_inputs(self, topology: Topology, record: Record, inputs: Inputs | None = None) -> Changes:
        """Refuses changed code, and changed data where no round is left. `inputs` are those to go by."""
        if not (inputs := inputs or record.inputs):
            return Changes()
        found = changes(topology, self.id, inputs)
        if found.code and (self.checkpoints() or self.model.exists()):
            raise self._occupied(f"its code has changed: {listing(found.code, 4)}")
        if found.data and record.rounds >= topology.training.rounds:
            raise self._occupied(f"its data has changed: {listing(found.data, 4)}")
        return found

    def seals(self) -> dict[str, str]:
        """A copy may change the line endings of the one that is text."""
        files = ((self.model, _seal), (self.metrics, code_digest))
        return {file.name: seal(file) for file, seal in files if file.exists()}

    def damage(self, record: Record) -> list[Path]:
        """The files of a finished node that are no longer as it left them."""
        if record.seals:
            now = self.seals()
            damaged = [file for file in (self.model, self.metrics) if now.get(file.name) != record.seals.get(file.name)]
        else:
            text = self.metrics.read_bytes() if self.metrics.exists() else b""
            lines = list(parse_lines(text))
            is_cut = len(lines) < len(text.splitlines()) or not lines or lines[-1].round < record.rounds
            damaged = [self.model] * (_header(self.model) is None) + [self.metrics] * is_cut
        # A device's folder may be brought back without its large files.
        return [file for file in damaged if file != self.model or file.exists() or self.checkpoints()]

    def is_done(self, record: Record | None, epochs: int) -> bool:
        """Whether the node has nothing to do. Once started, one with damaged files writes them again."""
        if not record or not record.has_reached(epochs):
            return False
        if (damaged := self.damage(record)) and not self.checkpoints():
            remedy = f"Restore it, or delete {self.run} to train anew"
            raise Mistake(f"{damaged[0]} is damaged, and there is no checkpoint to write it again from. {remedy}")
        return not damaged and (is_json(self / TOPOLOGY) or not self.checkpoints())

    def checkpoints(self) -> list[Path]:
        return [file for name in (LATEST, PREVIOUS) if (file := self / name).exists()]

    def _stored_topology(self) -> Topology | None:
        for folder in (self.path, self.run):
            with suppress(Mistake):
                return read_stored_topology(folder / TOPOLOGY)
        return None

    def _record_by_settings(self, topology: Topology, identity: Identity) -> Record | None:
        """The last resort, which has to take the code and the data on trust."""
        if not (self.checkpoints() or (self / TOPOLOGY).exists()) or not (stored := self._stored_topology()):
            return None
        if differing := differences(shared_identity(topology), shared_identity(stored)):
            raise self._occupied(differing)
        return Record(id=self.id, identity=identity, epochs=0, code_folder="")

    def _occupied(self, cause: str) -> Occupied:
        return Occupied(f"{self.run} holds another run, as node {self.id}'s folder shows: {cause}")

    @contextmanager
    def claimed(self, topology: Topology, identity: Identity) -> Iterator[Record]:
        """The folder is this process's, and shows as running."""
        check_run_folder(self.run)
        self.check(topology, identity)
        with locked(self.path):
            epochs, pid = topology.training.epochs, self / "pid"
            record = self.check(topology, identity) or Record(id=self.id, identity=identity, epochs=0, code_folder="")
            self.check_inputs(topology, record)
            remove_drafts(self.path)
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
    names = sorted(each.name for each in folder.glob("*") if not is_draft(each))
    if others := [name for name in names if name not in (but, _LOCK, ".DS_Store")]:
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


def _header(file: Path) -> dict[str, str] | None:
    """The metadata of a safetensors file, read without torch. None if the file is missing or cut."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as opened:
            return opened.metadata() or {}
    except (SafetensorError, OSError):
        return None


def _seal(file: Path) -> str:
    with file.open("rb") as opened:
        return digest(hashlib.file_digest(opened, "sha256").digest())


def write_topology(folder: Path, topology: Topology) -> None:
    replace_text(folder / TOPOLOGY, topology_text(topology.document()))
