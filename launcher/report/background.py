"""A launch's report, drawn by a process of its own, so that nothing that befalls it can harm the run or its caller.

That process loads matplotlib while the launcher loads torch, and then waits for the run folder's name on its
standard input. If that closes first, it ends. Started at the end, it would make one epoch of line4.json 25% longer.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from difffl.node.errors import Failure

PAGE = "report.html"
NO_REPORT = "DIFFFL_NO_REPORT"

_PATIENCE_SECONDS = 600


@contextmanager
def reporting(is_wanted: bool = True, is_quiet: bool = False) -> Iterator[Callable[[Path], None] | None]:
    """Yields what reports on one run folder, and says so where it cannot. Yields None if reports are turned off."""
    if not is_wanted or os.environ.get(NO_REPORT, "").lower() not in ("", "0", "false", "no", "off"):
        yield None
        return
    started: list[subprocess.Popen[bytes]] = []

    def report(folder: Path) -> None:
        try:
            if not started or started[-1].poll() is not None:
                started.append(_start())
            said = started[-1].communicate(os.fsencode(folder.absolute()) + b"\0", _PATIENCE_SECONDS)[0]
            last_words = said.decode(errors="replace").strip().rpartition("\n")[2]
            problem = (last_words or "its process died") if started[-1].returncode else None
        except OSError as error:
            problem = str(error)
        except subprocess.TimeoutExpired:
            problem = "it took too long"
        if problem:
            click.echo(f"no report was made: {problem}\n`difffl report {folder}` tries again", err=True)
        elif not is_quiet:
            click.echo(f"report: {folder / PAGE}", err=True)

    try:
        with suppress(OSError):
            started.append(_start())
        yield report
    finally:
        for process in started:
            with process:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()


def _start() -> subprocess.Popen[bytes]:
    """In a process group of its own, where Ctrl-C does not reach it: an interrupted run gets its report too."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
        "MPLBACKEND": "agg",
    }
    command = [sys.executable, "-P", "-c", f"import {__name__} as background; background.serve()"]
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment, process_group=0
    )


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    from difffl.node.runtime.process import long_lived

    with long_lived():
        from difffl.launcher.report.contents import write_report
        from difffl.launcher.report.figures import Curve, Scale, draw_curves, render

        # The first figure also loads the fonts and both backends.
        render(lambda: draw_curves([Curve("first", [1], [1])], Scale("x"), Scale("y")))
    name = b""
    # Up to a mark, since a process that the launcher forked may hold the pipe open.
    while not name.endswith(b"\0"):
        if not (more := os.read(0, 4096)):
            return
        name += more
    folder = Path(os.fsdecode(name[:-1]))
    try:
        write_report([folder], folder / PAGE)
    except Failure as error:
        sys.exit(str(error))
    os._exit(0)  # The launcher is waiting, and there is nothing left to tidy.
