"""Keeping a copy of a node's folder on another machine."""

from pathlib import Path

from difffl.node.common.files import replacing, writing
from difffl.node.storage.folder import HELD_OUT, LATEST, PREVIOUS, TOPOLOGY, NodeFolder

Files = dict[str, bytes | None]
"""Contents by name, or None for a file that has gone."""

_GROWING = ("log.txt", "metrics.jsonl")
# The status is read first and written last, so it never promises more than the other files hold.
_NAMES = ("status.json", "pid", TOPOLOGY, "model.safetensors", HELD_OUT, LATEST, *_GROWING)


class Original:
    """The folder that a node writes, whose changes are sent home."""

    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self._stamps: dict[str, object] = {}

    def changes(self) -> Files:
        """Since the last call."""
        files: Files = {}
        for name in _NAMES:
            file = self._folder / name
            try:
                stat = file.stat()
                if self._stamps.get(name) != (stamp := (stat.st_ino, stat.st_size, stat.st_mtime_ns)):
                    files[name], self._stamps[name] = file.read_bytes(), stamp
            except FileNotFoundError:
                if name == "pid" and self._stamps.pop(name, None):
                    files[name] = None
        return files


def whole(folder: NodeFolder) -> Files:
    """With the checkpoint before the latest, where a launch on this machine has left one."""
    older = folder / PREVIOUS
    return Original(folder).changes() | ({PREVIOUS: older.read_bytes()} if older.exists() else {})


def apply(files: Files, folder: NodeFolder) -> None:
    with writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
        for name in (PREVIOUS, *reversed(_NAMES)):
            if (contents := files.get(name)) is not None:
                _write(folder / name, contents)
            elif name in files:
                (folder / name).unlink(missing_ok=True)


def _write(file: Path, contents: bytes) -> None:
    if file.name in _GROWING and file.exists() and contents.startswith(start := file.read_bytes()):
        # Whoever follows a file would read a replaced one again from its start.
        with file.open("ab") as opened:
            opened.write(contents[len(start) :])
    else:
        with replacing(file) as draft:
            draft.write_bytes(contents)
