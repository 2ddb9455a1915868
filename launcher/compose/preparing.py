"""What has to be in place before a node's container starts, and who owns the run folder."""

import os
from contextlib import suppress
from pathlib import Path

from difffl.launcher.backends.base import Run
from difffl.launcher.backends.bundle import CodeBundle
from difffl.launcher.compose import places
from difffl.launcher.run.launching import is_over
from difffl.launcher.tools.keys import key_at
from difffl.node.common.files import replacing, writing
from difffl.node.config.identity import run_identity
from difffl.node.config.topology import Topology
from difffl.node.errors import Occupied
from difffl.node.storage.folder import NodeFolder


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
