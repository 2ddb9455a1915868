"""difffl, and its small commands."""

from pathlib import Path

import click

from difffl.launcher.cli.experiment import experiment
from difffl.node.cli import (
    PATH,
    Command,
    bind_option,
    file_argument,
    key_option,
    log_to_stderr,
    set_option,
    topology_of,
)
from difffl.node.errors import Mistake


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
    from difffl.launcher.tools.checking import graph_facts, model_facts, node_facts

    for facts in (graph_facts(topology), node_facts(topology, id, key, bind) if id else model_facts(topology)):
        for name, text in facts:
            click.echo(f"{name:<11} {text}")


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
    from difffl.launcher.compose.document import HEADING, ComposeOptions, compose_text, find_source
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


@click.command(cls=Command)
@file_argument
@click.option("--id", "typed_id", metavar="ID", help="Make a key for this node or watcher alone.")
@click.option("--out", type=PATH, default="keys", show_default=True, metavar="DIR", help="Where private keys go.")
def keys(file: Path, typed_id: str | None, out: Path) -> None:
    """Make a key for each node and watcher of FILE that has none.

    The private half goes to DIR/<id>.key, which is never overwritten. The public half is printed, and written
    into FILE.
    """
    from difffl.launcher.tools.keys import make_keys

    made = make_keys(file, typed_id, out)
    for each in made:
        click.echo(f"{each.id} {each.public}")
        if each.replaces:
            news = f"this replaces the public_key {each.replaces}; the neighbours need the new one in their files"
            click.echo(f"{each.id}: {news}", err=True)
    done = f"private keys are in {out}; public keys are in {file}" if made else f"everyone in {file} has a key already"
    click.echo(done, err=True)


@click.command(cls=Command)
@click.argument("folders", metavar="DIR...", type=PATH, nargs=-1, required=True)
@click.option(
    "--out",
    type=PATH,
    metavar="FILE.html|DIR",
    help="The page, or a folder for report.html.  [default: the run folder if one is given, or else this one]",
)
def report(folders: tuple[Path, ...], out: Path | None) -> None:
    """Write one HTML page on a run, or on several runs to compare.

    Each DIR is a run folder, finished or not, or the folder of one node. The figures and numbers also go into a
    folder beside the page, as PNG, PDF and CSV.
    """
    from difffl.node.runtime.process import long_lived, prepare_process

    prepare_process(threads=1)
    file = _page(folders, out)
    with long_lived():
        from difffl.launcher.report.contents import write_report

    write_report(folders, file)
    click.echo(file)


def _page(folders: tuple[Path, ...], out: Path | None) -> Path:
    from difffl.launcher.report.background import PAGE
    from difffl.launcher.report.finding import is_node_folder
    from difffl.node.storage.folder import NODES

    def is_nodes(folder: Path) -> bool:
        return folder.resolve().name == NODES and any(map(is_node_folder, folder.glob("*")))

    if out is None:
        out = folders[0] if len(folders) == 1 and not is_node_folder(folders[0]) else Path()
        return (out.resolve().parent if is_nodes(out) else out) / PAGE
    if out.suffix.lower() in (".html", ".htm") and not out.is_dir():
        file = out
    elif out.is_file() or (out.suffix.lower() in (".pdf", ".png", ".csv") and not out.is_dir()):
        raise Mistake(f"--out {out}: expected a folder, or a name that ends in .html")
    else:
        file = out / PAGE
    if is_nodes(file.parent):
        raise Mistake(f"--out {out}: the report's folder would be taken for a node's there; choose another place")
    return file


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
    from difffl.launcher.tools.graphs import KINDS, generate, read_graph, topology_document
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


@click.group(
    commands=[check, compose, experiment, keys, report, topology, watch],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="difffl")
def tools() -> None:
    """Tools for federated learning with no server. To train, use difffl-launch or difffl-node."""
