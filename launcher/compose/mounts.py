"""Which of the user's files each container sees, and where."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from difffl.launcher.backends.bundle import code_folders, common_root, data_paths, is_relative, located
from difffl.launcher.compose.places import HOME, SITE
from difffl.node.config.topology import Topology
from difffl.node.config.values import torchvision_name
from difffl.node.errors import Mistake

Mount = dict[str, Any]


def literal(text: object) -> str:
    """Compose would take `$x` for a variable."""
    return str(text).replace("$", "$$")


def writable(source: str, target: str) -> Mount:
    return {"type": "bind", "source": source, "target": target, "bind": {"create_host_path": True}}


class Mounts:
    """Works out each container's bind mounts."""

    def __init__(self, topology: Topology, project: Path, extra_data: Sequence[str]) -> None:
        """`project` is the folder of the Compose file."""
        self._topology, self._project, self._extra_data = topology, project, extra_data
        extra = [located(topology, path, id) for id in topology.running for path in extra_data if is_relative(path)]
        self._root = common_root(topology, [project, *extra])

    def inside(self, path: Path) -> PurePosixPath:
        return SITE / path.relative_to(self._root).as_posix()

    def from_project(self, path: Path) -> str:
        relative = Path(os.path.relpath(path, self._project)).as_posix()
        return relative if relative.split("/")[0] in (".", "..") else f"./{relative}"

    def settings_and_code(self) -> Mount:
        folder = Path(os.path.commonpath([self._topology.folder.resolve(), *code_folders(self._topology)]))
        return _read_only(self.from_project(folder), self.inside(folder))

    def data(self, id: str) -> list[Mount]:
        topology = self._topology
        paths = [*data_paths(topology, id), *self._extra_data]
        is_downloaded = torchvision_name(topology.data.source)
        if is_downloaded and not topology.data.root:
            from difffl.node.data.formats.torchvision_sets import DEFAULT_ROOT

            paths.append(DEFAULT_ROOT)
        mounts = {}
        for path in paths:
            if not (source := located(topology, path, id)).exists():
                hint = f"; `difffl check {topology.file}` downloads it" if is_downloaded else ""
                raise Mistake(f"no data for node {id} at {source}{hint}")
            if is_relative(path):
                mounts[source] = _read_only(self.from_project(source), self.inside(source))
            elif path.startswith("~"):
                mounts[source] = _read_only(str(source), HOME / os.path.relpath(source, Path.home()))
            else:
                mounts[source] = _read_only(str(source), PurePosixPath(source))
        return list(mounts.values())


def _read_only(source: str, target: PurePosixPath) -> Mount:
    return writable(literal(source), literal(target)) | {"read_only": True, "bind": {"create_host_path": False}}
