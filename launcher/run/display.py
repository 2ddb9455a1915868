"""Following the nodes' folders, with progress on standard error and the result on standard output.

Ids are always text, never markup.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Self

from rich import box, filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table

from difffl.launcher.run.results import Epoch, Result, mean_of
from difffl.node.errors import listing
from difffl.node.learning.summaries import score_text
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.metrics import Line, parse_lines


class Tail:
    """The whole lines that a file has gained. A file that was replaced is read again from its start."""

    def __init__(self, path: Path) -> None:
        self._path, self._inode, self._offset = path, 0, 0

    def read(self) -> bytes:
        try:
            stat = self._path.stat()
            if stat.st_ino != self._inode or stat.st_size < self._offset:
                self._inode, self._offset = stat.st_ino, 0
            if stat.st_size == self._offset:
                return b""
            with self._path.open("rb") as file:
                file.seek(self._offset)
                fresh = file.read()
        except OSError:
            return b""
        whole = fresh[: fresh.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole


class Follower:
    """Turns what the nodes write into log lines and epochs to show."""

    def __init__(self, run: Path, ids: Sequence[str], start_seconds: float = 0) -> None:
        """For `start_seconds`, or until the first epoch, it is no news that nodes wait for each other."""
        self._started_by = time.monotonic() + start_seconds
        self._metrics = {id: Tail(NodeFolder(run, id).metrics) for id in ids}
        self._logs = {id: Tail(NodeFolder(run, id).log) for id in ids}
        self._unshown: dict[int, dict[str, Line]] = {}
        self._shown = 0
        self.reached = dict.fromkeys(ids, 0)
        """The last epoch that each node has tested."""
        for log in self._logs.values():
            log.read()  # An earlier run's.

    def log_lines(self) -> Iterator[str]:
        for id, log in self._logs.items():
            for line in log.read().decode(errors="replace").splitlines():
                text = line.partition(" ")[2]
                if not (text.startswith("waiting for") and time.monotonic() < self._started_by):
                    yield f"node {id}: {text}"

    def epochs(self, active: Sequence[str]) -> Iterator[Epoch]:
        """Each epoch once, when all the `active` nodes are past it."""
        for id, tail in self._metrics.items():
            for line in parse_lines(tail.read()):
                self.reached[id] = line.epoch
                if line.epoch > self._shown:
                    self._unshown.setdefault(line.epoch, {})[id] = line
        passed = min((self.reached[id] for id in active), default=max(self.reached.values()))
        for epoch in sorted(each for each in self._unshown if each <= passed):
            self._shown, self._started_by = epoch, 0
            yield mean_of(list(self._unshown.pop(epoch).values()))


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
