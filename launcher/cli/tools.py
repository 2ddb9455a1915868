"""difffl"""

import click

from difffl.launcher.cli.check import check
from difffl.launcher.cli.compose import compose
from difffl.launcher.cli.experiment import experiment
from difffl.launcher.cli.keys import keys
from difffl.launcher.cli.report import report
from difffl.launcher.cli.topology import topology
from difffl.launcher.cli.watch import watch


@click.group(
    commands=[check, compose, experiment, keys, report, topology, watch],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="difffl")
def tools() -> None:
    """Tools for federated learning with no server. To train, use difffl-launch or difffl-node."""
