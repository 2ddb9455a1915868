"""difffl experiment"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from difffl.node.cli import PATH, Command, set_option
from difffl.node.errors import Mistake
from difffl.node.runtime.signals import Stop

if TYPE_CHECKING:
    from difffl.launcher.experiment.plan import Experiment


@click.command(cls=Command)
@click.argument("files", metavar="FILE...", type=PATH, nargs=-1, required=True)
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="The experiment's folder; with several files, the one that holds theirs.  [default: runs/<FILE's stem>]",
)
@set_option
def experiment(files: tuple[Path, ...], out: Path | None, assignments: tuple[str, ...]) -> None:
    """Launch each variant in the experiment FILE with each seed, and compare them. The same command continues."""
    from difffl.launcher.experiment.plan import read_experiment
    from difffl.node.config.topology_file import parse_overrides
    from difffl.node.runtime.process import prepare_process

    stop, overrides = Stop().listen(), parse_overrides(assignments)
    folders = [out if out and len(files) == 1 else (out or Path("runs")) / file.stem for file in files]
    if len(set(folders)) < len(folders):
        raise Mistake(f"two of the files would share the folder {max(folders, key=folders.count)}; rename one")
    experiments = [read_experiment(file, folder, overrides) for file, folder in zip(files, folders, strict=True)]
    prepare_process(min(variant.training.threads or 1 for each in experiments for variant in each.variants.values()))

    from difffl.launcher.experiment.running import pending_trials, run_trials

    is_complete = True
    for each, pending in [(each, pending_trials(each)) for each in experiments]:
        run_trials(each, pending, stop)
        is_complete &= _conclude(each, stop)
        if stop.is_requested:
            break
    if stop.is_requested or not is_complete:
        click.echo("the same command continues the experiment", err=True)
        stop.raise_if_requested()
        raise SystemExit(1)


def _conclude(experiment: "Experiment", stop: Stop) -> bool:
    """Whether every run has ended for good."""
    from difffl.launcher.experiment.showing import show_table, write_page
    from difffl.launcher.experiment.summary import summarise

    summary = summarise(experiment)
    show_table(experiment, summary)
    if not stop.is_requested:
        click.echo(f"\nreport: {write_page(experiment, summary)}")
    return summary.is_complete
