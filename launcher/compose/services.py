"""What the services of a Compose file run."""

import os
import re
import shlex
from pathlib import Path

import click

from difffl.launcher.backends.compose import ComposeBackend
from difffl.launcher.compose.member import run_member
from difffl.launcher.compose.places import OVER, default_run
from difffl.launcher.compose.preparing import claim_runs_folder, give_back, prepare
from difffl.launcher.report.background import reporting
from difffl.launcher.run.launching import conclude, launch_run
from difffl.node.cli import PATH, Command, file_argument, set_option, topology_of
from difffl.node.config.topology import Topology
from difffl.node.errors import Failure
from difffl.node.runtime.signals import Stop

_REMEDIES = {
    "FileNotFoundError|no data at": "A node sees only what the Compose file mounts. Write that file anew with "
    "`difffl compose`, naming with --data what your own code reads.",
    "Permission denied": "If only you may read the data, type: DIFFFL_UID=$(id -u) docker compose up",
}

out_option = click.option("--out", type=PATH, required=True)


@click.command(cls=Command)
@file_argument
@out_option
@set_option
@click.option("--uid", type=int, required=True, help="The user that the nodes run as.")
def setup(file: Path, out: Path, assignments: tuple[str, ...], uid: int) -> None:
    """Check the run, make its keys and pack its code."""
    claim_runs_folder(file)
    prepare(_read(file, assignments), out, uid)


@click.command(cls=Command)
@file_argument
@out_option
@set_option
def report(file: Path, out: Path, assignments: tuple[str, ...]) -> None:
    """Follow the nodes, gather their result and draw the report."""
    backend = ComposeBackend(Stop().listen())
    Path(OVER).unlink(missing_ok=True)
    try:
        topology = _read(file, assignments)
        with reporting() as reporter:
            result = launch_run(topology, out, backend, report=reporter)
    finally:
        Path(OVER).touch()
        give_back(file, out)
    naming = "" if out.name == default_run(file) else f"DIFFFL_RUN={shlex.quote(os.path.relpath(out, 'runs'))} "
    conclude(result, backend.failure and _with_remedy(backend.failure), backend.signals, f"`{naming}docker compose up`")


def _with_remedy(failure: Failure) -> Failure:
    """A file that is there on the host may be out of a container's reach."""
    remedies = [remedy for sign, remedy in _REMEDIES.items() if re.search(sign, str(failure))]
    return type(failure)("\n".join([str(failure), *remedies]))


@click.command(cls=Command)
@click.option("--id", required=True)
def node(id: str) -> None:
    """Be one node."""
    # Python's own way out can take longer than `end_with` allows, which Docker would take for a death.
    os._exit(run_member(id))


def _read(file: Path, assignments: tuple[str, ...]) -> Topology:
    topology = topology_of(file, assignments)
    return topology.changed({"training": {"threads": topology.training.threads or 1}})


if __name__ == "__main__":
    click.Group(commands=[setup, report, node])()
