"""A file for each kind of data, which reads it into a `Pool`."""

from pathlib import Path

from difffl.node.data.formats import image_folder, npz
from difffl.node.data.pool import Needs, Pool
from difffl.node.errors import Mistake, suggestion

_BY_SUFFIX = {".npz": npz.read}


def read_pool(path: Path, needs: Needs) -> Pool:
    if not path.exists():
        raise Mistake(f"no data at {path}{suggestion(path.name, (each.name for each in path.parent.glob('*')))}")
    read = image_folder.read if path.is_dir() else _BY_SUFFIX.get(path.suffix.lower(), npz.read)
    return read(path, needs)
