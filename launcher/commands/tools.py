"""difffl"""

import click

from difffl.launcher.commands.check import check
from difffl.launcher.commands.compose import compose
from difffl.launcher.commands.experiment import experiment
from difffl.launcher.commands.keys import keys
from difffl.launcher.commands.report import report
from difffl.launcher.commands.topology import topology
from difffl.launcher.commands.watch import watch


@click.group(
    commands=[check, compose, experiment, keys, report, topology, watch],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="difffl")
def tools() -> None:
    """Tools for federated learning with no server. To train, use difffl-launch or difffl-node."""
