"""difffl-node, and what it shares with the other commands: options, and how errors end them."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from difffl.node.errors import Failure, Mistake, explanation, listing
from difffl.node.runtime.signals import Interrupted, Stop

if TYPE_CHECKING:
    from difffl.node.config.topology import Topology

PATH = click.Path(path_type=Path)
file_argument = click.argument("file", type=PATH)
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a setting, such as training.epochs=3. VALUE is JSON, or else text.",
)
key_option = click.option("--key", type=PATH, metavar="FILE", help="The private key.  [default: keys/ID.key]")
bind_option = click.option("--bind", metavar="HOST:PORT", help="Where to listen, if not at the node's address.")


class Command(click.Command):
    """Turns errors into messages and exit statuses."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["help_option_names"] = ["-h", "--help"]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            click.echo(explanation(error), err=True)
            ctx.exit(error.exit_status if isinstance(error, Failure) else 1)
        except (Interrupted, KeyboardInterrupt) as interruption:
            ctx.exit(getattr(interruption, "exit_status", 130))


def topology_of(file: Path, assignments: Iterable[str] = ()) -> "Topology":
    from difffl.node.config.topology_file import parse_overrides, read_topology

    return read_topology(file, parse_overrides(assignments))


def log_to_stderr(prefix: str = "") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(prefix)s%(message)s", defaults={"prefix": prefix}))
    logger = logging.getLogger("difffl")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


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
    from difffl.node.config.identity import run_identity
    from difffl.node.runtime.process import long_lived, nodes_beside, prepare_process, with_threads
    from difffl.node.storage.folder import NodeFolder, check_run_folder
    from difffl.node.storage.metrics import MetricsLog
    from difffl.node.storage.record import Ending

    stop = Stop().listen()
    topology = topology_of(file, assignments)
    topology.require_separate_sites()
    id = topology.find(typed_id)
    topology = with_threads(topology, nodes_here=nodes_beside(topology, id))
    prepare_process(topology.training.threads or 1)
    from difffl.node.link.zmq.transport import TcpTransport

    transport = TcpTransport.for_node(topology, id, key, bind) if topology.neighbours(id) else None
    folder, identity = NodeFolder(out or Path("runs", file.stem), id), run_identity(topology)
    check_run_folder(folder.run)
    record = folder.check(topology, identity)
    if record:
        folder.check_inputs(topology, record)
    if not (record and folder.is_done(record, topology.training.epochs) and record.is_released):
        with long_lived():
            from difffl.node.runtime.lifecycle import Job, run_node

        log_to_stderr(f"node {id}: ")
        ending, record = run_node(Job(topology, identity, folder, transport), stop)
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
    last = MetricsLog(folder.metrics).last
    status = f"degraded ({record.shortfall})" if record.shortfall else record.status
    click.echo(f"node {id} {status}: {last.headline() if last else 'no score'} after {record.rounds} rounds")
    if record.new_data_rounds:
        click.echo(f"its data changed in round {listing(record.new_data_rounds)}")
    click.echo(f"model: {folder.model}")
