"""difffl report"""

from pathlib import Path

import click

from difffl.node.cli import PATH, Command
from difffl.node.errors import Mistake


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
