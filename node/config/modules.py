"""The user's own modules, apart from libraries. Python knows one module by each name, and two folders may share one."""

import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType

_NODE = Path(__file__).parents[1]
_LIBRARIES = tuple(
    f"{each}{os.sep}"
    for folder in (Path(sysconfig.get_path("stdlib")), _NODE, _NODE.with_name("launcher"))
    for each in (folder, folder.resolve())
)


@lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """Whether it belongs to Python, to difffl or to an installed package."""
    if file.startswith("<"):
        return file != "<stdin>" and not file.startswith("<ipython")
    return f"{file}{os.sep}".startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file


def own_modules() -> dict[str, Path]:
    """The loaded modules of the user's, each with its file."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_ours = name.partition(".")[0] in ("difffl", "__main__", "__mp_main__")
        if isinstance(file, str) and file.endswith(".py") and not is_ours and not is_library(file):
            found[name] = Path(file)
    return found


def import_path(name: str, file: Path) -> str:
    """A module's file from the folder that it was imported from, such as `layers/__init__.py`."""
    return "/".join(file.parts[-(name.count(".") + 1 + (file.name == "__init__.py")) :])


def import_from(folders: Sequence[Path]) -> None:
    """From now on a name means the module in the first of these folders to have one, whatever was imported before."""
    first = list(dict.fromkeys(map(str, folders)))
    sys.path[:] = [*first, *(each for each in sys.path if each not in first)]
    loaded, strangers = own_modules(), set()
    for name, file in loaded.items():
        ours = next(filter(Path.is_file, (folder / import_path(name, file) for folder in folders)), None)
        if ours and ours.resolve() != file.resolve():
            strangers.add(name.partition(".")[0])
    if strangers:
        # Those that stayed would go on using the strangers that they have imported.
        near = {
            name for name, file in loaded.items() if any((each / import_path(name, file)).is_file() for each in folders)
        }
        forget({*strangers, *(name.partition(".")[0] for name in near)})


def forget(packages: set[str]) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


@contextmanager
def keeping_the_callers_modules() -> Iterator[None]:
    """Afterwards a name that meant something means the same. What was added stays, for imports that come later."""
    path, modules = list(sys.path), dict[str, ModuleType](sys.modules)
    try:
        yield
    finally:
        sys.path[:] = [*path, *(each for each in sys.path if each not in path)]
        sys.modules.update(modules)
