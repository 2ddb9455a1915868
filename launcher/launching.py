"""A launch, wherever its nodes run: claim the folder, start a crew, follow it, gather the result."""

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

from difffl.launcher.display import ProgressDisplay, show_result
from difffl.launcher.following import Follower
from difffl.launcher.results import Result, gather
from difffl.node.errors import Failure, Mistake, listing
from difffl.node.files import writing
from difffl.node.stopping import Interrupted, Stop
from difffl.node.storage.folder import NODES, NodeFolder, check_run_folder, locked, write_topology
from difffl.node.topology.identity import Identity, run_identity
from difffl.node.topology.settings import Topology

TURN_SECONDS = 0.2
SLOW_START_SECONDS = 90
"""How long nodes that each import torch for themselves may take to be all up."""


@dataclass(frozen=True)
class Run:
    topology: Topology
    identity: Identity
    folder: Path


class Crew(Protocol):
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
    make_crew: Callable[[], Crew],
    stop: Stop,
    is_quiet: bool = False,
    start_seconds: float = 0,
    report: Callable[[Path], None] | None = None,
) -> tuple[Result, Failure | None]:
    """Continues the run in `out`, or only gathers it if it is over. The crew is made before anything is written.

    `report` is given the run folder at the end, however the nodes fared.
    """
    identity, epochs = run_identity(topology), topology.training.epochs
    crew = None if out and is_over(Run(topology, identity, out)) else make_crew()
    run = Run(topology, identity, out or _new_folder(topology.file.stem))
    with locked(run.folder), stop.deferred():
        try:
            if crew:
                with writing(run.folder):
                    (run.folder / NODES).mkdir(exist_ok=True)
                write_topology(run.folder, topology)
                _follow(run, crew, Follower(run.folder, topology.running, start_seconds), stop, is_quiet)
            elif not is_quiet:
                click.echo(f"the run in {run.folder} is already over; nothing was trained", err=True)
        finally:
            result = gather(run.folder, topology.running, epochs)
            try:
                result.write()
            except Failure:
                if not (crew and crew.failure):  # Otherwise a node met the full disk first.
                    raise
            if report and not isinstance(sys.exception(), Interrupted):  # A second Ctrl-C does not wait.
                report(run.folder)
    return result, crew.failure if crew else None


def conclude(result: Result, failure: Failure | None, stop: Stop, how_to_continue: str) -> None:
    """Shows the result, and ends a command with the exit status that goes with it."""
    show_result(result)
    if failure:
        raise failure
    if not result.is_complete:
        click.echo(f"{how_to_continue} continues the run", err=True)
        stop.raise_if_requested()
        raise SystemExit(1)


def is_over(run: Run) -> bool:
    """Refuses a folder that holds anything but this run."""
    check_run_folder(run.folder)
    present = [each.name for each in (run.folder / NODES).glob("*") if each.is_dir()]
    records = {id: NodeFolder(run.folder, id).check(run.topology, run.identity) for id in present}
    done = {id for id, record in records.items() if record and record.has_reached(run.topology.training.epochs)}
    if done and (absent := [id for id in run.topology.running if id not in records]):
        # Started here, they would only copy their neighbours' last models, and pass for having trained.
        raise Mistake(f"{run.folder} has finished nodes, but no folder of {listing(absent)}; copy those in too")
    return done >= set(run.topology.running)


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


def _follow(run: Run, crew: Crew, follower: Follower, stop: Stop, is_quiet: bool) -> None:
    with crew.start(run), ProgressDisplay(run.topology.training.epochs, is_quiet) as display:
        is_stopping = False
        while crew.active:
            if stop.is_requested and not is_stopping:
                display.say("stopping once the nodes have saved their work; Ctrl-C again does not wait")
                is_stopping = True
                crew.stop()
            for text in (*crew.tend(TURN_SECONDS), *follower.log_lines()):
                display.say(text)
            for epoch in follower.epochs(crew.active):
                display.show_epoch(epoch)
            display.advance_to(fmean(follower.reached.values()))
