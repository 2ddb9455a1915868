"""Digests of data files. What the file system shows to be untouched is not read again."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from difffl.node.config.code import digest
from difffl.node.storage.record import Contents

log = logging.getLogger(__name__)

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_CHUNK = 2**20
_SILENT_BYTES = 4 * 10**9


def contents_of(place: Path, known: Contents | None = None) -> Contents | None:
    """Of a file, a folder with all below it, or the entries of one folder, as in `data/*` or `data/*.csv`.

    None where it is not on this machine. Its own name does not count, so a copy has the same digest.
    """
    stamp, size = hashlib.sha256(), 0
    try:
        for name, path in _entries(place):
            # A copy that keeps the old time of modification cannot keep the time of change.
            stat = os.stat(path) if path else None  # noqa: PTH116
            stamp.update(repr((name, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))).encode())
            size += stat.st_size if stat else 0
        if known and known.stamp == digest(stamp.digest()):
            return known
        return _read(place, digest(stamp.digest()), size)
    except OSError:
        return None


@lru_cache(maxsize=64)
def _read(place: Path, stamp: str, size: int) -> Contents:
    if size > _SILENT_BYTES:
        log.warning("reading the %.0f GB of %s, to be able to tell when they change", size / 1e9, place)
    whole = hashlib.sha256()
    for name, path in _entries(place):
        own = hashlib.sha256()
        if path:
            with suppress(PermissionError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
                while chunk := file.read(_CHUNK):
                    own.update(chunk)
        whole.update(os.fsencode(name) + own.digest())
    return Contents(digest=digest(whole.digest()), stamp=stamp)


def _entries(place: Path) -> Iterator[tuple[str, str | None]]:
    """Each name, with a path if it is a file's. Path objects would take most of the time."""
    if place.name.startswith("*"):
        entries = [each for each in _listed(str(place.parent)) if each.name.endswith(place.name[1:])]
        yield from ((each.name, each.path if each.is_file() else None) for each in entries)
    elif place.is_file():
        yield "", str(place)
    else:
        yield from _below(str(place), "", frozenset())


def _below(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, str]]:
    if (real := os.path.realpath(folder)) in above:
        return  # A link that leads back up.
    for each in _listed(folder):
        if each.is_dir():
            yield from _below(each.path, f"{prefix}{each.name}/", above | {real})
        elif each.is_file():
            yield prefix + each.name, each.path


def _listed(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [each for each in entries if each.name[0] != "." and each.name.lower() not in _LITTER]
    return sorted(kept, key=lambda each: each.name)
