"""Names and paths on which the Compose file and the containers agree."""

import hashlib
import re
from pathlib import Path, PurePosixPath

PORT = 7000

SITE = PurePosixPath("/site")
"""The user's folders keep their places relative to each other below this one. A container sees only some."""
HOME = PurePosixPath("/tmp")
KEYS = PurePosixPath("/keys")
"""A volume for each node is mounted below it."""
OUT = PurePosixPath("/out")
"""The run folder as a node sees it, with no other node's folder in it."""

CONTROL = PurePosixPath("/control")
"""The one volume that all share. Nodes cannot write to it."""
BUNDLE, SOCKET, OVER = CONTROL / "bundle", CONTROL / "socket", CONTROL / "over"


def service_name(id: str) -> str:
    """Also the node's host name, so it is short and plain whatever the id is."""
    plain = "-".join(re.findall(r"[a-z0-9]+", id.lower())[:4])[:30].rstrip("-")
    if plain == id.lower() and id.isascii():
        return f"node-{plain}"
    return f"node-{plain or 'x'}--{hashlib.sha256(id.encode()).hexdigest()[:8]}"


def key_folder(id: str) -> PurePosixPath:
    return KEYS / service_name(id)


def key_path(id: str) -> PurePosixPath:
    return key_folder(id) / "node.key"


def default_run(file: Path) -> str:
    """The folder under `runs/`, unless DIFFFL_RUN names another."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", file.stem) + "-compose"
