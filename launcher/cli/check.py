"""difffl check"""

from pathlib import Path

import click

from difffl.node.cli import (
    Command,
    bind_option,
    file_argument,
    key_option,
    log_to_stderr,
    set_option,
    topology_of,
)


@click.command(cls=Command)
@file_argument
@click.option("--id", "typed_id", metavar="ID", help="Also load this node's data, take one step and try its links.")
@key_option
@bind_option
@set_option
def check(file: Path, typed_id: str | None, key: Path | None, bind: str | None, assignments: tuple[str, ...]) -> None:
    """Validate the topology FILE, and print its size, diameter, cut nodes and traffic."""
    topology = topology_of(file, assignments)
    id = None if typed_id is None else topology.find(typed_id)
    log_to_stderr()
    from difffl.launcher.tools.checking import DryRun, graph_facts, model_facts

    dry_run = DryRun(topology, id, key, bind) if id else None
    for facts in (graph_facts(topology), dry_run.facts() if dry_run else model_facts(topology)):
        for name, text in facts:
            click.echo(f"{name:<11} {text}")
