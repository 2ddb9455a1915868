"""difffl keys"""

from pathlib import Path

import click

from difffl.node.cli import PATH, Command, file_argument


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
