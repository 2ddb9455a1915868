"""Reading and replacing whole files."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from difffl.node.errors import Failure, Mistake

MAX_FILE_BYTES = 16 * 2**20
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}


def read_bytes(path: Path) -> bytes:
    """The contents of a file that a user named."""
    try:
        with path.open("rb") as file:
            contents = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Mistake(f"{path}: {error.strerror}") from None
    if len(contents) > MAX_FILE_BYTES:
        raise Mistake(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return contents


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        line = error.doc[max(error.pos - error.colno + 1, error.pos - 30) : error.pos + 30].partition("\n")[0].strip()
        place = f"at `{line}`" if line else "at the end of the file"
        raise Mistake(f"{path}: line {error.lineno}, column {error.colno}: not JSON {place}: {error.msg}") from None
    except UnicodeDecodeError:
        raise Mistake(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise Mistake(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise Mistake(f"{path}: {error}") from None


def is_json(path: Path) -> bool:
    try:
        read_json(path)
    except Mistake:
        return False
    return True


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key}: given twice")
    return mapping


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file when the disk is full, read-only or gone."""
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        try:
            yield draft
            flush_to_disk(draft)
            if keep_as and path.exists():
                path.replace(keep_as)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those that a kill left, with the temporary files in which safetensors writes them. Hold the folder's lock."""
    with writing(folder):
        for file in filter(is_draft, folder.iterdir()):
            file.unlink()


def is_draft(file: Path) -> bool:
    return bool(re.fullmatch(r"\..+\.draft|\.tmp[A-Za-z0-9]{6}", file.name)) and file.is_file()


def flush_to_disk(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode())


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """In the same order on every system, without what file managers leave behind."""
    with os.scandir(folder) as found:
        kept = [each for each in found if each.name[0] != "." and each.name.lower() not in _LITTER]
    return sorted(kept, key=lambda each: unicodedata.normalize("NFC", each.name))


def files_below(folder: str | Path, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[tuple[str, str]]:
    """Each one's name from `folder` on, and its path. Path objects would take most of the time."""
    if (real := os.path.realpath(folder)) not in above:  # A link may lead back up.
        for each in entries(folder):
            name = prefix + each.name
            yield from files_below(each.path, f"{name}/", above | {real}) if each.is_dir() else [(name, each.path)]
