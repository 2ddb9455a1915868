"""Writes a page, and beside it a folder of its figures and numbers. It replaces only what it wrote itself."""

import multiprocessing
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from difffl.launcher.report.figures import render
from difffl.launcher.report.page import SIGNATURE, Chart, Section, Sheet, page_html, write_csv
from difffl.node.common.files import replacing, writing
from difffl.node.errors import Mistake
from difffl.node.runtime.process import cores

_INVENTORY = ".written-by-difffl"
_PATIENCE_SECONDS = 300


def publish(page: Section, file: Path, may_fork: bool = False) -> None:
    """Writes `name.html` and `name/`. `may_fork` draws on every core; it is for a process that never used torch."""
    folder = file.with_suffix("")
    charts = [part for part in page.walk() if isinstance(part, Chart)]
    sheets = [part for part in page.walk() if isinstance(part, Sheet)]
    names = [f"{chart.name}.{suffix}" for chart in charts for suffix in ("png", "pdf")]
    with writing(folder):
        _claim(file, folder, [*names, *(f"{sheet.name}.csv" for sheet in sheets)])
        can_fork = may_fork and sys.platform == "linux" and threading.active_count() == 1
        with _drawing(charts, folder, min(cores(), len(charts)) if can_fork and charts else 1):
            for sheet in sheets:
                write_csv(folder / f"{sheet.name}.csv", sheet)
        with replacing(file) as draft:
            draft.write_bytes(page_html(page, folder).encode(errors="replace"))


def _claim(file: Path, folder: Path, names: Sequence[str]) -> None:
    """Clears away the files of an earlier report."""
    if folder.exists() and not folder.is_dir():
        raise Mistake(f"{folder} is a file, where the report's figures would go; move it, or choose another place")
    inventory = folder / _INVENTORY
    ours = set(inventory.read_text(errors="replace").splitlines()) if inventory.exists() else set()
    present = {each.name for each in folder.glob("*")}
    others = [folder / name for name in names if name in present - ours]
    if file.exists() and not _is_signed(file):
        others.insert(0, file)
    if others:
        raise Mistake(f"{others[0]} exists, and difffl did not write it; move it, or choose another place")
    folder.mkdir(parents=True, exist_ok=True)
    for name in present & {*ours, _INVENTORY}:
        (folder / name).unlink(missing_ok=True)
    inventory.write_text("".join(f"{name}\n" for name in names))


def _is_signed(file: Path) -> bool:
    with suppress(OSError), file.open(encoding="utf-8", errors="replace") as opened:
        return opened.read(len(SIGNATURE)) == SIGNATURE
    return False


@contextmanager
def _drawing(charts: Sequence[Chart], folder: Path, processes: int) -> Iterator[None]:
    """This process draws its share once the block is over, and the share of any other that failed."""
    own, *shares = (charts[at::processes] for at in range(processes))
    others = [multiprocessing.get_context("fork").Process(target=_try_to_draw, args=(each, folder)) for each in shares]
    try:
        for process in others:
            process.start()
        yield
        _draw(own, folder)
        for process, share in zip(others, shares, strict=True):
            process.join(_PATIENCE_SECONDS)
            if process.exitcode != 0:
                process.kill()
                _draw(share, folder)
    finally:
        for process in others:
            if process.is_alive():
                process.kill()
                process.join()


def _try_to_draw(charts: Sequence[Chart], folder: Path) -> None:
    try:
        _draw(charts, folder)
    except BaseException:
        sys.exit(1)  # The parent will meet the same error, and report it once.


def _draw(charts: Sequence[Chart], folder: Path) -> None:
    for chart in charts:
        for suffix, contents in render(chart.draw).items():
            (folder / f"{chart.name}.{suffix}").write_bytes(contents)
