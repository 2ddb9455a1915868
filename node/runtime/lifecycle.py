"""One node's life, from claiming its folder to recording how it ended."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from difffl.node.agent import train
from difffl.node.common.files import writing
from difffl.node.common.seeds import seed_everything
from difffl.node.config.code import load_code, named_code
from difffl.node.config.identity import Identity
from difffl.node.config.topology import Topology
from difffl.node.data.sources import Source
from difffl.node.errors import Diverged, Failure, Mistake, Stranded, explanation
from difffl.node.learning.dry_run import build_task
from difffl.node.learning.evaluator import Evaluator
from difffl.node.learning.learner import Learner
from difffl.node.learning.task import Task
from difffl.node.link.protocol.profile import DataProfile
from difffl.node.link.zmq.transport import Transport
from difffl.node.peer import Peer
from difffl.node.runtime.checkpointer import Checkpointer
from difffl.node.runtime.signals import Interrupted, Stop
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.held_out import SourceOfChangedFiles, may_hold_out, remember_test_rows
from difffl.node.storage.inputs import present_inputs
from difffl.node.storage.reads import Reads
from difffl.node.storage.record import Ending, Record


@dataclass(frozen=True)
class Job:
    """What one node is to run, where it writes, and how it reaches its neighbours."""

    topology: Topology
    identity: Identity
    folder: NodeFolder
    transport: Transport | None


def run_node(job: Job, stop: Stop, source: Source | None = None) -> tuple[Ending, Record]:
    """Whatever goes wrong once the folder is claimed ends up in the record's `error`."""
    with ExitStack() as held:
        with stop.deferred():  # A claim that is broken off would look like a crash.
            record = held.enter_context(job.folder.claimed(job.topology, job.identity))
        try:
            stop.raise_if_requested()
            _log_to(job.folder.log)
            _run(job, record, stop, source or Source(job.topology))
            ending, record.is_released = Ending.DONE, True
        except BaseException as error:
            # The signal may also have reached the user's subprocesses, whose death then shows as an error.
            ending = Ending.INTERRUPTED if stop.is_requested and not isinstance(error, Failure) else _ending(error)
            if ending is not Ending.INTERRUPTED:
                record.error = explanation(error)
                if not record.has_reached(record.epochs):  # What a node has finished, no later start undoes.
                    record.status = "failed"
                record.has_diverged = isinstance(error, Diverged)
        with stop.deferred():
            try:
                job.folder.write_record(record)
            except Failure as error:
                raise Failure(record.error or str(error)) from None
    return ending, record


def run_to_end(job: Job, stop: Stop, source: Source | None = None) -> tuple[Ending, str | None]:
    """How the node ended, and its error. Its warnings go to its folder alone, where the launcher reads them."""
    logging.getLogger("difffl").propagate = False
    try:
        ending, record = run_node(job, stop, source)
    except Failure as failure:
        return Ending(failure.exit_status), str(failure)
    return ending, record.error


def _run(job: Job, record: Record, stop: Stop, source: Source) -> None:
    topology, id = job.topology, job.folder.id
    torch.set_num_threads(topology.training.threads or 1)
    new_data = job.folder.check_inputs(topology, record).data
    is_continuing = bool(job.folder.checkpoints())
    if may_hold_out(topology) and is_continuing and (new_data or record.new_data_rounds):
        source = SourceOfChangedFiles(topology, job.folder)
    task, read = _task_and_its_files(job, source)
    inputs = present_inputs(topology, id, read, record.inputs)
    if not new_data and record.samples not in (None, task.train.count):  # As from a database.
        new_data = [f"{task.train.count:,} samples in place of {record.samples:,}"]
    learner = Learner(task, topology.training, topology.step_size(id), topology.seed, id)
    evaluator = Evaluator(task, topology.training, topology.seed)
    profile = DataProfile(task.classes, task.scale)
    peer = Peer(topology, id, task.model, samples=task.train.count, transport=job.transport, profile=profile)
    checkpointer = Checkpointer(job.folder, record, stop, task.model, learner, peer)
    checkpointer.resume(inputs, new_data)
    record.samples, record.classes, record.sizing = task.train.count, source.partition_classes(id), task.sizing
    if may_hold_out(topology) and (new_data or not is_continuing or not job.folder.held_out.exists()):
        remember_test_rows(job.folder, task.test.samples)
    job.folder.write_record(record)
    peer.pause = checkpointer.pause
    with stop.deferred():
        try:
            train(peer, learner, evaluator, checkpointer)
        except Stranded:
            checkpointer.save()
            raise
        finally:
            checkpointer.take_stock()


def _task_and_its_files(job: Job, source: Source) -> tuple[Task, list[Path]]:
    """The task, and where the user's own code read from to make it."""
    topology, id, reads = job.topology, job.folder.id, Reads()
    if not named_code(topology):
        return build_task(topology, id, source), []
    with reads.watching():
        if "data.source" in named_code(topology):
            # Imported first, as the source would, since a library's import would use up the calls that are followed.
            seed_everything("code", topology.seed)
            load_code(topology, "data.source")
            reads.follow_calls()
        task = build_task(topology, id, source)
    busy = [topology.folder / topology.file.name, job.folder.run.absolute()]
    return task, reads.places([Path(os.path.normpath(each)) for each in busy])


def _ending(error: BaseException) -> Ending:
    kinds = {Interrupted: Ending.INTERRUPTED, Stranded: Ending.STRANDED, Mistake: Ending.MISTAKE}
    return next((ending for kind, ending in kinds.items() if isinstance(error, kind)), Ending.FAILED)


def _log_to(file: Path) -> None:
    with writing(file):
        handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    logging.raiseExceptions = False  # A full disk is reported once, by what cannot do without it.
    handler.setLevel(logging.WARNING)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    logging.getLogger("difffl").addHandler(handler)
