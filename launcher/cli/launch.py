"""difffl-launch"""

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from difffl.node.cli import PATH, Command, file_argument, set_option, topology_of
from difffl.node.errors import Mistake
from difffl.node.runtime.signals import Stop

if TYPE_CHECKING:
    from difffl.launcher.backends.base import Backend
    from difffl.node.config.topology import Topology


@click.command(cls=Command)
@file_argument
@click.option("--out", type=PATH, metavar="DIR", help="The run folder.  [default: a new one under runs/]")
@set_option
@click.option("--seed", type=int, metavar="N", help="Short for --set seed=N.")
@click.option(
    "--restarts",
    type=click.IntRange(min=0),
    default=3,
    show_default=True,
    metavar="N",
    help="How often to restart a node that a signal killed.",
)
@click.option("--ray", "cluster", metavar="ADDRESS", help="Run the nodes on this Ray cluster: HOST:PORT, or auto.")
@click.option("--no-report", is_flag=True, help="Leave no report.html. Setting DIFFFL_NO_REPORT=1 does the same.")
def launch(
    file: Path,
    out: Path | None,
    assignments: tuple[str, ...],
    seed: int | None,
    restarts: int,
    cluster: str | None,
    no_report: bool,
) -> None:
    """Train the network in the topology FILE, with one process a node. The same --out continues a run."""
    stop = Stop().listen()
    topology = topology_of(file, [*assignments, *([] if seed is None else [f"seed={seed}"])])
    topology, kind = _on_this_machine(topology) if cluster is None else _on_cluster(cluster, topology)
    backend = kind(stop.listen(), restarts)  # Ray puts in a handler of its own.
    from difffl.launcher.report.background import reporting
    from difffl.launcher.run.launching import conclude, launch_run

    with reporting(not no_report) as report:
        result = launch_run(topology, out, backend, report=report)
    conclude(result, backend.failure, stop, f"the same command with --out {shlex.quote(str(result.folder))}")
    if cluster is None:
        # Everything is written and every node has ended. Taking torch apart would cost another half second.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _on_this_machine(topology: "Topology") -> tuple["Topology", type["Backend"]]:
    from difffl.node.runtime.process import prepare_process, with_threads

    topology = with_threads(topology, nodes_here=len(topology.running))
    prepare_process(topology.training.threads or 1)
    from difffl.launcher.backends.local.backend import LocalBackend

    return topology, LocalBackend


def _on_cluster(cluster: str, topology: "Topology") -> tuple["Topology", type["Backend"]]:
    from importlib.util import find_spec

    topology.require_separate_sites()
    if not find_spec("ray"):
        raise Mistake("--ray needs Ray: pip install 'difffl[ray]'")
    from difffl.launcher.backends.ray.backend import RayBackend
    from difffl.launcher.backends.ray.workers import connect, with_cluster_threads

    connect(cluster)
    return with_cluster_threads(topology), RayBackend
