"""Progress on standard error, and the result on standard output. Ids are always text, never markup."""

import time
from collections.abc import Iterable
from types import TracebackType
from typing import Self

from rich import box, filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table

from difffl.launcher.run.results import Epoch, Result
from difffl.node.errors import listing
from difffl.node.learning.summaries import score_text


def plain_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # A file or a pipe gets whole lines.
    return console


class ProgressDisplay:
    """A live bar on a terminal, and otherwise a line an epoch."""

    def __init__(self, epochs: int, is_quiet: bool = False) -> None:
        self._console, self._epochs, self._started = plain_console(stderr=True), epochs, time.monotonic()
        self._console.quiet = is_quiet
        self._is_live = self._console.is_interactive
        columns = (
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
        )
        # No thread and no redirection, since nodes are forked while it shows.
        self._bar = Progress(
            *columns, console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._task = self._bar.add_task(f"epoch 0/{epochs}", total=epochs)

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._is_live:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def show_epoch(self, epoch: Epoch) -> None:
        text = f"epoch {epoch.epoch}/{self._epochs}  mean {epoch.headline()}"
        self._bar.update(self._task, description=text)
        if not self._is_live:
            self.say(f"{text}  {time.monotonic() - self._started:.1f} s")

    def advance_to(self, epochs: float) -> None:
        self._bar.update(self._task, completed=epochs, refresh=self._is_live)


def new_table(*headings: str, numeric: Iterable[str]) -> Table:
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in numeric:
        table.add_column(heading, justify="right")
    return table


def show_result(result: Result) -> None:
    names = list(result.named())
    has_faults = any(node.restarts or node.missed_rounds for node in result.nodes.values())
    numeric = (*names, "rounds", "sent", *(("restarts", "missed rounds") if has_faults else ()))
    has_new_data = any(node.new_data_rounds for node in result.nodes.values())
    numeric += ("new data in round",) * has_new_data
    table = new_table("node", "status", numeric=numeric)
    for id, node in result.nodes.items():
        status = f"{node.status} ({node.reason})" if node.reason else node.status
        scores = [score_text(name, node.named().get(name)) for name in names]
        faults = (str(node.restarts), str(node.missed_rounds)) if has_faults else ()
        new_data = (listing(node.new_data_rounds, 4) or "-",) * has_new_data
        table.add_row(id, status, *scores, str(node.rounds), filesize.decimal(node.bytes_sent), *faults, *new_data)
    console = plain_console()
    console.print(table)
    if result.epochs:
        last, count = result.epochs[-1], len(result.nodes)
        over = f"{last.nodes} of {count} nodes" if last.nodes < count else f"{count} node{'s' * (count > 1)}"
        console.print(f"\nmean {result.headline()} over {over} after epoch {last.epoch}", soft_wrap=True)
    console.print(f"{result.status}: {result.folder}", soft_wrap=True)
