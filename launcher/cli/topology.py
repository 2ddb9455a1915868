"""difffl topology"""

from pathlib import Path

import click

from difffl.node.cli import PATH, Command
from difffl.node.errors import Mistake


@click.command(cls=Command)
@click.argument("kind", metavar="KIND|FILE")
@click.argument("size", metavar="[N]", type=click.IntRange(min=1), required=False)
@click.option("--degree", type=click.IntRange(min=1), help="For random-regular and small-world.  [default: 4]")
@click.option("--radius", type=click.FloatRange(min=0), help="For geometric.  [default: enough to connect it]")
@click.option(
    "--rewire", type=click.FloatRange(0, 1), help="For small-world: the share of edges moved.  [default: 0.1]"
)
@click.option("--seed", type=int, default=0, show_default=True, help="For the random kinds.")
@click.option("--out", type=PATH, metavar="FILE", help="A new file to write.  [default: standard output]")
def topology(kind: str, size: int | None, seed: int, out: Path | None, **shape: float | None) -> None:
    """Write a topology of N nodes, or convert a GraphML or edge-list FILE.

    KIND is line, ring, star, grid, complete, random-regular, geometric or small-world.
    """
    from difffl.launcher.tools.graph_files import read_graph
    from difffl.launcher.tools.graphs import KINDS, generate, topology_document
    from difffl.node.common.files import replace_text
    from difffl.node.config.topology_file import topology_text

    if out and out.exists():
        raise Mistake(f"{out} exists already; choose another name, or delete it")
    options = {name: value for name, value in shape.items() if value is not None}
    if size is not None:
        graph = generate(kind, size, seed, options)
    elif kind.lower() in KINDS and not Path(kind).is_file():
        raise Mistake(f"how many nodes? For example: difffl topology {kind} 20")
    elif options:
        raise Mistake(f"--{min(options)} is for a graph that is generated, not converted")
    else:
        graph = read_graph(Path(kind))
    text = topology_text(topology_document(graph, Path(kind)))
    if out:
        replace_text(out, text)
    else:
        click.echo(text.encode(), nl=False)
