"""A launch, wherever its nodes run: claim the folder, start a backend, follow it, gather the result."""

import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import click

from difffl.launcher.backends.base import SLOW_START_SECONDS, TURN_SECONDS, Backend, Run
from difffl.launcher.run.display import Follower, ProgressDisplay, show_result
from difffl.launcher.run.results import Result, gather
from difffl.node.common.files import is_json, remove_drafts, writing
from difffl.node.config.identity import run_identity
from difffl.node.config.topology import Topology
from difffl.node.errors import Failure, Mistake, listing
from difffl.node.runtime.signals import Interrupted, Stop
from difffl.node.storage.folder import LATEST, NODES, TOPOLOGY, NodeFolder, check_run_folder, locked, write_topology
from difffl.node.storage.inputs import without_each_sites_own
from difffl.node.storage.record import BEST_TO_WORST


def launch_run(
    topology: Topology,
    out: Path | None,
    backend: Backend,
    is_quiet: bool = False,
    report: Callable[[Path], None] | None = None,
) -> Result:
    """Continues the run in `out`, or only gathers it if it is over. An error that ended it is `backend.failure`.

    `report` is given the run folder at the end, however the nodes fared.
    """
    identity, epochs = run_identity(topology), topology.training.epochs
    has_work = not (out and is_over(Run(topology, identity, out), backend.is_remote))
    if has_work:
        backend.prepare(topology)
    run = Run(topology, identity, out or _new_folder(topology.file.stem))
    with locked(run.folder), backend.signals.deferred():
        try:
            remove_drafts(run.folder)
            with writing(run.folder):
                (run.folder / NODES).mkdir(exist_ok=True)
            if has_work or not is_json(run.folder / TOPOLOGY):
                write_topology(run.folder, topology)
            if has_work:
                _follow(run, backend, is_quiet)
            elif not is_quiet:
                click.echo(f"the run in {run.folder} is already over; nothing was trained", err=True)
        finally:
            result = gather(run.folder, topology.running, epochs).with_settled_epochs()
            try:
                if has_work and _is_damaged(run):
                    result.status = max(result.status, "interrupted", key=BEST_TO_WORST.index)
                else:
                    result.write()
            except Failure:
                if not backend.failure:  # Otherwise a node met the full disk first.
                    raise
            if report and not isinstance(sys.exception(), Interrupted):  # A second Ctrl-C does not wait.
                report(run.folder)
    return result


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
    """Refuses a folder that holds anything but this run, on the present code and data.

    Remote nodes may have data that only they can see. They are then started even for a run that is over, to check it.
    """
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
        raise Mistake(
            f"{run.folder} has finished nodes, but no folder of {listing(absent)}; copy those in too, or train anew"
        )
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


def _follow(run: Run, backend: Backend, is_quiet: bool) -> None:
    follower = Follower(run.folder, run.topology.running, SLOW_START_SECONDS * backend.is_remote)
    with backend.start(run), ProgressDisplay(run.topology.training.epochs, is_quiet) as display:
        is_stopping = False
        while backend.active:
            if backend.signals.is_requested and not is_stopping:
                display.say("stopping once the nodes have saved their work; Ctrl-C again does not wait")
                is_stopping = True
                backend.stop()
            for text in (*backend.tend(TURN_SECONDS), *follower.log_lines()):
                display.say(text)
            for epoch in follower.epochs(backend.active):
                display.show_epoch(epoch)
            display.advance_to(fmean(follower.reached.values()))
