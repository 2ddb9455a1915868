"""difffl watch"""

from pathlib import Path

import click

from difffl.node.cli import Command, file_argument, key_option, set_option, topology_of


@click.command(cls=Command)
@file_argument
@click.option("--id", "typed_id", metavar="ID", help="Which of FILE's watchers this is, where it lists several.")
@key_option
@click.option("--once", is_flag=True, help="Print one table and end.")
@set_option
def watch(file: Path, typed_id: str | None, key: Path | None, once: bool, assignments: tuple[str, ...]) -> None:
    """Show the round, accuracy and links of every node of FILE that can be reached, until Ctrl-C."""
    topology = topology_of(file, assignments)
    from difffl.launcher.tools.watching import identify_watcher, show_once, show_until_interrupted

    (show_once if once else show_until_interrupted)(topology, *identify_watcher(topology, typed_id, key))
