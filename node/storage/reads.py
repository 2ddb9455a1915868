"""Which files the user's code reads while a node loads its data and makes its model."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from difffl.node.config.code import is_library

_FILES_OF_A_KIND = 20
"""With more than these read from one folder, all of their kind in it count."""
_MOST_CALLS = 50_000
"""Following calls slows Python down."""
_SAMPLING = ("__getitem__", "__getitems__", "__iter__")
_NOT_FOR_DATA = ("importlib", "_frozen_importlib", "pkgutil", "torch._dynamo", "torch._inductor", "difffl.node.runtime")
_NO_DATA = (".py", ".pyc", ".so", ".pyd", ".lock")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")

_watching: list["Reads"] = []


class Reads:
    """Sees what Python opens or lists, and the paths that own code hands to a library, which may open them in C."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._sampled: set[str] = set()
        """Those read for one sample. The other samples' files are taken to lie beside them."""
        self._written: set[str] = set()
        self._listed: set[str] = set()
        self._calls = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        _add_audit_hook()
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)
            if sys.gettrace() == self._called:
                sys.settrace(None)

    def follow_calls(self) -> None:
        if sys.gettrace() is None:  # A debugger comes first.
            sys.settrace(self._called)

    def places(self, busy: list[Path]) -> list[Path]:
        """As `contents_of` takes them. The folders around the `busy` paths hold much that is no data."""
        files = [Path(each) for each in self._read - self._written if _may_be_data(each) and Path(each).is_file()]
        kinds = Counter((file.parent, file.suffix) for file in files)
        listed = {Path(each) for each in self._listed if _may_be_data(each) and Path(each).is_dir()}
        sampled = {Path(each).parent for each in self._sampled}
        # An entry that the code or the user writes would pass for a change of the data.
        written = {(Path(each).parent, Path(each).suffix) for each in self._written}
        written |= {(each.parent, each.suffix) for each in busy}
        crowded = {*(folder for each in busy for folder in each.parents), *(folder for folder, _ in written)}
        places = {folder / "*" for folder in listed - crowded}
        for file in files:
            folder, kind = file.parent, (file.parent, file.suffix)
            has_siblings = folder not in crowded and (folder in sampled or kinds[kind] > _FILES_OF_A_KIND)
            if folder / "*" not in places and not any(map(file.is_relative_to, busy)):
                is_one_of_a_kind = (has_siblings or folder in listed) and file.suffix and kind not in written
                places.add(folder / f"*{file.suffix}" if is_one_of_a_kind else file)
        return sorted(places)

    def audited(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if not isinstance(given := arguments[0] or ".", str | bytes | os.PathLike) or not _is_for_own_code(frame):
            return
        path = os.path.abspath(os.fsdecode(given))  # noqa: PTH100
        if event in ("os.listdir", "os.scandir"):
            self._listed.add(path)
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
            self._written.add(path)
        else:
            self._note(path, frame)

    def _called(self, frame: FrameType, *_: object) -> None:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            sys.settrace(None)
        elif (caller := frame.f_back) and not is_library(caller.f_code.co_filename):
            for value in frame.f_locals.values() if is_library(frame.f_code.co_filename) else ():
                if issubclass(type(value), str | Path) and os.path.isfile(value):  # noqa: PTH113
                    self._note(os.path.abspath(value), caller)  # noqa: PTH100

    def _note(self, path: str, frame: FrameType | None) -> None:
        self._read.add(path)
        while frame and frame.f_code.co_name not in _SAMPLING:
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__", "").partition(".")[0] not in ("difffl", "numpy"):
            self._sampled.add(path)


@cache
def _add_audit_hook() -> None:
    """Once, since a hook cannot be removed."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watching and event in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
            _watching[-1].audited(event, arguments, sys._getframe().f_back or sys._getframe())

    sys.addaudithook(hook)


def _is_for_own_code(frame: FrameType | None) -> bool:
    """As opposed to difffl's own reading, a library's import, or a search of the path for packages."""
    while frame and is_library(frame.f_code.co_filename):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_NOT_FOR_DATA):
            return False
        if frame.f_code.co_name in _SAMPLING and not module.startswith("difffl."):
            return True  # A library's data set, which own code has returned.
        frame = frame.f_back
    return frame is not None


def _may_be_data(path: str) -> bool:
    is_system = path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")
    return not (is_system or path.endswith(_NO_DATA) or is_library(path))
