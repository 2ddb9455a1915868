"""difffl compose"""

from pathlib import Path

import click

from difffl.node.cli import PATH, Command, file_argument, set_option, topology_of
from difffl.node.errors import Mistake


@click.command(cls=Command)
@file_argument
@click.option("--out", type=PATH, metavar="FILE", help="The Compose file to write.  [default: standard output]")
@set_option
@click.option(
    "--data",
    multiple=True,
    metavar="PATH",
    help="A file or folder that your own code reads, relative to FILE. With {id} in it, each node sees its own.",
)
@click.option("--pip", "packages", multiple=True, metavar="PACKAGE", help="Also install this in the image.")
@click.option("--internet", is_flag=True, help="Let the nodes reach more than each other.")
@click.option("--source", metavar="DIR|URL", help="difffl's source.  [default: the clone that it was installed from]")
def compose(
    file: Path,
    out: Path | None,
    assignments: tuple[str, ...],
    data: tuple[str, ...],
    packages: tuple[str, ...],
    internet: bool,
    source: str | None,
) -> None:
    """Write a Compose file that runs the topology FILE with one container a node."""
    from difffl.launcher.compose.document import HEADING, ComposeOptions, compose_text
    from difffl.launcher.compose.source import find_source
    from difffl.node.common.files import read_bytes, replace_text
    from difffl.node.config.values import code_name

    topology = topology_of(file, assignments)
    if out and out.exists() and not read_bytes(out).startswith(HEADING.encode()):
        raise Mistake(f"{out} exists, and `difffl compose` did not write it; choose another name")
    project = (out.parent if out else Path()).resolve()
    text = compose_text(topology, ComposeOptions(project, find_source(source), assignments, data, packages, internet))
    if out:
        replace_text(out, text)
    else:
        click.echo(text.encode(), nl=False)
    if code_name(topology.data.source) and not data:
        click.echo(f"if {topology.data.source} reads files, name them with --data: a node sees no others", err=True)
