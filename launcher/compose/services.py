"""What the services of a Compose file run."""

import os
import re
import shlex
import shutil
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path

import click

from difffl.launcher.backends.base import Run
from difffl.launcher.backends.bundle import CodeBundle, run_bundle
from difffl.launcher.backends.compose import WELCOME, ComposeBackend
from difffl.launcher.backends.watchdog import end_with
from difffl.launcher.compose import places
from difffl.launcher.report.background import reporting
from difffl.launcher.run.launching import conclude, is_over, launch_run
from difffl.launcher.tools.keys import key_at
from difffl.node.cli import PATH, Command, file_argument, set_option, topology_of
from difffl.node.common.files import replacing, writing
from difffl.node.config.identity import run_identity
from difffl.node.config.topology import Topology
from difffl.node.errors import Failure, Occupied
from difffl.node.link.zmq.keys import Key
from difffl.node.link.zmq.transport import OneMachineTransport
from difffl.node.runtime.signals import Interrupted, Stop
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.record import Ending


def prepare(topology: Topology, out: Path, uid: int) -> None:
    """Safe to repeat, also while the run is going: a key that exists is kept."""
    if {str(places.key_folder(id)) for id in topology.running} != set(map(str, Path(places.KEYS).iterdir())):
        raise topology.mistake("nodes", "they are not those of the Compose file; write it anew with `difffl compose`")
    run = Run(topology, run_identity(topology), out)
    try:
        is_over(run)
    except Occupied as error:
        raise Occupied(error.cause, "Delete it, or name another: DIFFFL_RUN=NAME docker compose up") from None
    nodes = {}
    for id in topology.running:
        key = key_at(Path(places.key_path(id)))
        nodes[id] = {"address": f"{places.service_name(id)}:{places.PORT}", "public_key": key.public}
        with writing(folder := NodeFolder(out, id).path):
            folder.mkdir(parents=True, exist_ok=True)
        for each in (folder, Path(places.key_folder(id))):
            _give(each, uid, uid)
    with replacing(Path(places.BUNDLE)) as draft:
        draft.write_bytes(CodeBundle.pack(topology, run.identity, Path(places.SITE), nodes).to_bytes())
    Path(places.OVER).unlink(missing_ok=True)


def give_back(file: Path, out: Path) -> None:
    """The owner of the topology file gets the run folder, and can then delete it or continue it without Docker."""
    owner = file.stat()
    _give(out, owner.st_uid, owner.st_gid)


def claim_runs_folder(file: Path) -> None:
    """Docker makes a missing `runs` as root, which would keep the user's next local launch out of it."""
    with suppress(OSError):
        if Path("runs").stat().st_uid == 0:
            os.chown("runs", file.stat().st_uid, file.stat().st_gid)


def _give(folder: Path, uid: int, gid: int) -> None:
    for place, folders, files in os.walk(folder):
        for name in (".", *folders, *files):
            with suppress(OSError):  # Some file systems have no owners, and then everyone may write.
                os.chown(Path(place, name), uid, gid, follow_symlinks=False)


_UNPACKED = Path(places.HOME, "site")
_SECONDS_TO_FIND_REPORT = 120


def run_member(id: str) -> bool:
    """Whether Docker should start it again. An error is for the report to show: a restart would only repeat it."""
    stop = Stop().listen()
    if not (line := _call_in(id)):
        return False
    bundle = CodeBundle.from_bytes(Path(places.BUNDLE).read_bytes())
    transport = OneMachineTransport(Key.read(Path(places.key_path(id))))
    shutil.rmtree(_UNPACKED, ignore_errors=True)  # From before a restart.
    try:
        end_with(line)
        ending, error = run_bundle(bundle, _UNPACKED, NodeFolder(Path(places.OUT), id), transport, stop)
        stop.defer_for_good()
    except Interrupted:
        ending, error = Ending.INTERRUPTED, None
    is_told_to_stop = line.poll()
    with suppress(OSError):
        line.send_bytes(bytes([ending]) + (error or "").encode(errors="backslashreplace"))
    return ending is Ending.INTERRUPTED and not is_told_to_stop


def _call_in(id: str) -> Connection | None:
    """None if the run is over."""
    give_up_at = time.monotonic() + _SECONDS_TO_FIND_REPORT
    while not Path(places.OVER).exists():
        if time.monotonic() > give_up_at:
            raise Failure(f"node {id}: the service `report` is not running; start the run with `docker compose up`")
        with suppress(EOFError, OSError):
            line = Client(str(places.SOCKET))
            line.send_bytes(id.encode())
            if line.poll(_SECONDS_TO_FIND_REPORT) and line.recv_bytes() == WELCOME:
                return line
        time.sleep(0.2)
    return None


_REMEDIES = {
    "FileNotFoundError|no data at": "A node sees only what the Compose file mounts. Write that file anew with "
    "`difffl compose`, naming with --data what your own code reads.",
    "Permission denied": "If only you may read the data, type: DIFFFL_UID=$(id -u) docker compose up",
}

out_option = click.option("--out", type=PATH, required=True)


@click.command(cls=Command)
@file_argument
@out_option
@set_option
@click.option("--uid", type=int, required=True, help="The user that the nodes run as.")
def setup(file: Path, out: Path, assignments: tuple[str, ...], uid: int) -> None:
    """Check the run, make its keys and pack its code."""
    claim_runs_folder(file)
    prepare(_read(file, assignments), out, uid)


@click.command(cls=Command)
@file_argument
@out_option
@set_option
def report(file: Path, out: Path, assignments: tuple[str, ...]) -> None:
    """Follow the nodes, gather their result and draw the report."""
    backend = ComposeBackend(Stop().listen())
    Path(places.OVER).unlink(missing_ok=True)
    try:
        topology = _read(file, assignments)
        with reporting() as reporter:
            result = launch_run(topology, out, backend, report=reporter)
    finally:
        Path(places.OVER).touch()
        give_back(file, out)
    naming = "" if out.name == places.default_run(file) else f"DIFFFL_RUN={shlex.quote(os.path.relpath(out, 'runs'))} "
    conclude(result, backend.failure and _with_remedy(backend.failure), backend.signals, f"`{naming}docker compose up`")


def _with_remedy(failure: Failure) -> Failure:
    """A file that is there on the host may be out of a container's reach."""
    remedies = [remedy for sign, remedy in _REMEDIES.items() if re.search(sign, str(failure))]
    return type(failure)("\n".join([str(failure), *remedies]))


@click.command(cls=Command)
@click.option("--id", required=True)
def node(id: str) -> None:
    """Be one node."""
    # Python's own way out can take longer than `end_with` allows, which Docker would take for a death.
    os._exit(run_member(id))


def _read(file: Path, assignments: tuple[str, ...]) -> Topology:
    topology = topology_of(file, assignments)
    return topology.changed({"training": {"threads": topology.training.threads or 1}})


if __name__ == "__main__":
    click.Group(commands=[setup, report, node])()
