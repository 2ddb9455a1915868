"""A launch, wherever its nodes run: claim the folder, start a backend, follow it, gather the result."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Protocol

import click

from difffl.launcher.run.display import ProgressDisplay, show_result
from difffl.launcher.run.following import Follower
from difffl.launcher.run.results import Result, gather
from difffl.node.common.files import is_json, remove_drafts, writing
from difffl.node.config.identity import Identity, run_identity
from difffl.node.config.topology import Topology
from difffl.node.errors import Failure, Mistake, listing
from difffl.node.runtime.signals import Interrupted, Stop
from difffl.node.storage.contents import contents_of
from difffl.node.storage.folder import LATEST, NODES, TOPOLOGY, NodeFolder, check_run_folder, locked, write_topology
from difffl.node.storage.inputs import named_data, without_each_sites_own
from difffl.node.storage.record import BEST_TO_WORST

TURN_SECONDS = 0.2
SLOW_START_SECONDS = 90
"""How long nodes that each import torch for themselves may take to be all up."""


@dataclass(frozen=True)
class Run:
    topology: Topology
    identity: Identity
    folder: Path


class Backend(Protocol):
    """Starts the nodes of a run, keeps them going, and sees to it that their folders fill."""

    @property
    def failure(self) -> Failure | None:
        """The error that ended the run, if one did."""
        ...

    @property
    def active(self) -> Sequence[str]:
        """The nodes that have not ended for good."""
        ...

    def start(self, run: Run) -> AbstractContextManager[object]:
        """No node outlives the context."""
        ...

    def tend(self, seconds: float) -> Iterator[str]:
        """Waits that long at most for something to happen. Yields what the user should know."""
        ...

    def stop(self) -> None:
        """Asks the nodes to save their work and end."""
        ...


def launch_run(
    topology: Topology,
    out: Path | None,
    make_backend: Callable[[], Backend],
    stop: Stop,
    is_quiet: bool = False,
    start_seconds: float = 0,
    report: Callable[[Path], None] | None = None,
    is_remote: bool = False,
) -> tuple[Result, Failure | None]:
    """Continues the run in `out`, or only gathers it if it is over. The backend is made before anything is written.

    `report` is given the run folder at the end, however the nodes fared. Nodes that `is_remote` may have data that
    only they can see, and are then started even for a run that is over, to check it.
    """
    identity, epochs = run_identity(topology), topology.training.epochs
    backend = None if out and is_over(Run(topology, identity, out), is_remote) else make_backend()
    if backend and topology.data.is_partitioned and not is_remote:
        for place in named_data(topology, topology.running[0]).values():
            contents_of(place)  # Once, for all the nodes that are forked.
    run = Run(topology, identity, out or _new_folder(topology.file.stem))
    with locked(run.folder), stop.deferred():
        try:
            remove_drafts(run.folder)
            with writing(run.folder):
                (run.folder / NODES).mkdir(exist_ok=True)
            if backend or not is_json(run.folder / TOPOLOGY):
                write_topology(run.folder, topology)
            if backend:
                _follow(run, backend, Follower(run.folder, topology.running, start_seconds), stop, is_quiet)
            elif not is_quiet:
                click.echo(f"the run in {run.folder} is already over; nothing was trained", err=True)
        finally:
            result = gather(run.folder, topology.running, epochs).with_settled_epochs()
            try:
                if backend and _is_damaged(run):
                    result.status = max(result.status, "interrupted", key=BEST_TO_WORST.index)
                else:
                    result.write()
            except Failure:
                if not (backend and backend.failure):  # Otherwise a node met the full disk first.
                    raise
            if report and not isinstance(sys.exception(), Interrupted):  # A second Ctrl-C does not wait.
                report(run.folder)
    return result, backend.failure if backend else None


def conclude(result: Result, failure: Failure | None, stop: Stop, how_to_continue: str) -> None:
    """Shows the result, and ends a command with the exit status that goes with it."""
    show_result(result)
    if failure:
        raise failure
    if not result.is_complete:
        click.echo(f"{how_to_continue} continues the run", err=True)
        stop.raise_if_requested()
        raise SystemExit(1)


def is_over(run: Run, is_remote: bool = False) -> bool:
    """Refuses a folder that holds anything but this run, on the present code and data."""
    check_run_folder(run.folder)
    topology, epochs = run.topology, run.topology.training.epochs
    folders = {each.name: NodeFolder(run.folder, each.name) for each in (run.folder / NODES).glob("*") if each.is_dir()}
    records = {id: folder.check(topology, run.identity) for id, folder in sorted(folders.items())}
    known = {id: record for id, record in records.items() if record}
    inputs = without_each_sites_own(topology, {id: each.inputs for id, each in known.items() if each.inputs})
    found = [folders[id].check_inputs(topology, known[id], each) for id, each in inputs.items()]
    # Without checkpoints the nodes would train again.
    can_check = is_remote and all((folder / LATEST).exists() for folder in folders.values())
    is_unchecked = can_check and any(
        not each.is_all_here or inputs[id] != known[id].inputs for id, each in zip(inputs, found, strict=True)
    )
    done = {id for id, record in known.items() if folders[id].is_done(record, epochs)}
    if done and (absent := [id for id in run.topology.running if id not in records]):
        # Started here, they would only copy their neighbours' last models, and pass for having trained.
        raise Mistake(f"{run.folder} has finished nodes, but no folder of {listing(absent)}; copy those in too")
    return done >= set(topology.running) and not is_unchecked


def _is_damaged(run: Run) -> bool:
    """Whether a repair was broken off. The result.json that is there then knows more than the nodes' folders do."""
    folders = (NodeFolder(run.folder, id) for id in run.topology.running)
    epochs = run.topology.training.epochs
    return any(
        (record := each.recover_record()) and record.has_reached(epochs) and each.damage(record) for each in folders
    )


def _new_folder(stem: str) -> Path:
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        with writing(folder):
            folder.parent.mkdir(exist_ok=True)
            try:
                folder.mkdir()
            except FileExistsError:
                continue
        break
    return folder


def _follow(run: Run, backend: Backend, follower: Follower, stop: Stop, is_quiet: bool) -> None:
    with backend.start(run), ProgressDisplay(run.topology.training.epochs, is_quiet) as display:
        is_stopping = False
        while backend.active:
            if stop.is_requested and not is_stopping:
                display.say("stopping once the nodes have saved their work; Ctrl-C again does not wait")
                is_stopping = True
                backend.stop()
            for text in (*backend.tend(TURN_SECONDS), *follower.log_lines()):
                display.say(text)
            for epoch in follower.epochs(backend.active):
                display.show_epoch(epoch)
            display.advance_to(fmean(follower.reached.values()))
