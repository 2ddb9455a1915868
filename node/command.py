"""difffl-node"""

from pathlib import Path

import click

from difffl.node.command_line import (
    PATH,
    Command,
    bind_option,
    file_argument,
    key_option,
    log_to_stderr,
    set_option,
    topology_of,
)
from difffl.node.errors import Failure, Mistake, listing
from difffl.node.stopping import Stop


@click.command(cls=Command)
@file_argument
@click.option("--id", "typed_id", required=True, metavar="ID", help="Which node of FILE this is.")
@key_option
@click.option("--out", type=PATH, metavar="DIR", help="The run folder.  [default: runs/<FILE's stem>]")
@bind_option
@set_option
def node(
    file: Path, typed_id: str, key: Path | None, out: Path | None, bind: str | None, assignments: tuple[str, ...]
) -> None:
    """Run one node of the topology FILE, with no launcher. The same command continues a run that stopped."""
    from difffl.node.storage.folder import NodeFolder, check_run_folder
    from difffl.node.storage.metrics import MetricsFile
    from difffl.node.storage.record import Ending
    from difffl.node.topology.identity import run_identity
    from difffl.node.tuning import long_lived, nodes_beside, prepare_process, with_threads

    stop = Stop().listen()
    topology = topology_of(file, assignments)
    if (id := topology.find(typed_id)) not in topology.running:
        raise topology.mistake("algorithm.strategy", '"centralized" is a baseline for difffl-launch only')
    topology = with_threads(topology, nodes_here=nodes_beside(topology, id))
    prepare_process(topology.training.threads or 1)
    from difffl.node.link.wiring import TcpWiring

    wiring = TcpWiring.for_node(topology, id, key, bind) if topology.neighbours(id) else None
    folder, identity = NodeFolder(out or Path("runs", file.stem), id), run_identity(topology)
    check_run_folder(folder.run)
    record = folder.check(topology, identity)
    if record:
        folder.check_inputs(topology, record)
    if not (record and folder.is_done(record, topology.training.epochs) and record.is_released):
        with long_lived():
            from difffl.node.running import Job, run_node

        log_to_stderr(f"node {id}: ")
        ending, record = run_node(Job(topology, identity, folder, wiring), stop)
        if record.error:
            # Started again, it would diverge again, and status 2 tells a service manager to leave it down.
            is_lasting = ending is Ending.MISTAKE or record.has_diverged
            raise (Mistake if is_lasting else Failure)(f"node {id}: {record.error}")
        if not record.has_reached(topology.training.epochs):
            click.echo(f"node {id}: stopped after round {record.rounds}; the same command continues", err=True)
            stop.raise_if_requested()
            raise SystemExit(1)
    else:
        click.echo(f"node {id}: its run is already over; nothing was trained", err=True)
    last = MetricsFile(folder.metrics).last
    status = f"degraded ({record.shortfall})" if record.shortfall else record.status
    click.echo(f"node {id} {status}: {last.headline() if last else 'no score'} after {record.rounds} rounds")
    if record.new_data_rounds:
        click.echo(f"its data changed in round {listing(record.new_data_rounds)}")
    click.echo(f"model: {folder.model}")
