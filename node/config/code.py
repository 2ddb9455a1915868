"""Finding and importing the user's own code, as a topology names it."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from difffl.node.config.topology import Topology
from difffl.node.config.values import CodeName, code_name
from difffl.node.errors import suggestion

GIVEN_PREFIX = "given_"
"""Marks the temporary code files that stand for the functions given to `difffl.launch`."""

_IMPORTING = threading.RLock()
"""Peers on two threads must not see each other's half-imported file."""
_CALLED_WITH = {
    "model": (),
    "data.source": ("node",),
    "algorithm.lie": ("contribution",),
    "training.loss": ("output", "target"),
    "training.metrics": ("output", "target"),
    "training.schedule": ("round", "rounds"),
}


def named_code(topology: Topology) -> dict[str, CodeName]:
    """The settings that name code, by key."""
    training = topology.training
    settings = {
        "model": topology.model,
        "data.source": topology.data.source,
        "algorithm.strategy": topology.algorithm.strategy,
        "algorithm.weights": topology.algorithm.weights,
        "algorithm.lie": topology.algorithm.lie or "",
        "training.loss": training.loss,
        "training.schedule": training.schedule,
    } | {f"training.metrics[{index}]": metric for index, metric in enumerate(training.metrics)}
    return {key: name for key, text in settings.items() if (name := code_name(text))}


def code_file(topology: Topology, key: str) -> Path:
    place, _ = name = named_code(topology)[key]
    if name.is_file:
        if not (file := topology.folder / place).is_file():
            beside = (each.name for each in file.parent.glob("*.py"))
            raise topology.mistake(key, f"no file {file}{suggestion(file.name, beside)}")
        return file
    try:
        spec = _find_module(place, topology.folder)
    except ModuleNotFoundError as error:
        raise topology.mistake(key, f'no module "{error.name}" is installed or in {topology.folder}') from None
    if not spec or not spec.origin or not spec.has_location:
        raise topology.mistake(key, f'no module "{place}" is installed or in {topology.folder}')
    return Path(spec.origin)


def _find_module(name: str, folder: Path) -> importlib.machinery.ModuleSpec | None:
    """One in the folder is found without importing its package, and whatever has been imported under its name."""
    place = folder.joinpath(*name.split("."))
    for file in (place / "__init__.py", place.with_suffix(".py")):
        if file.is_file():
            return importlib.util.spec_from_file_location(name, file)
    return importlib.util.find_spec(name)


def code_digest(file: Path) -> str:
    # Git changes line endings between systems.
    return digest(file.read_bytes().replace(b"\r\n", b"\n"))


def digest(contents: bytes | memoryview) -> str:
    return f"#{hashlib.sha256(contents).hexdigest()[:16]}"


def import_folders(topology: Topology, key: str) -> list[Path]:
    """Where the imports of a setting's code are looked for first."""
    name = named_code(topology)[key]
    return [(topology.folder / name.place).parent, topology.folder] if name.is_file else [topology.folder]


def load_code(topology: Topology, key: str) -> Callable[..., Any]:
    name, file = named_code(topology)[key], code_file(topology, key)
    with _IMPORTING:
        import_from(import_folders(topology, key))
        found: Any = _import_file(file) if name.is_file else importlib.import_module(name.place)
    for part in name.name.split("."):
        if not hasattr(found, part):
            raise topology.mistake(key, f'{name.place} has no "{name.name}"{suggestion(part, dir(found))}')
        found = getattr(found, part)
    if not callable(found):
        raise topology.mistake(key, f'"{name.name}" in {name.place} must be a function or a class')
    _check_parameters(topology, key, found)
    return found  # type: ignore[no-any-return]


def _check_parameters(topology: Topology, key: str, found: Callable[..., Any]) -> None:
    given = _CALLED_WITH.get(key.partition("[")[0])
    if given is None or not (inspect.isfunction(found) or (key == "model" and inspect.isclass(found))):
        return
    try:
        inspect.signature(found).bind(*given)
    except TypeError as error:
        call = f"{named_code(topology)[key].name}({', '.join(given)})"
        raise topology.mistake(key, f"difffl calls it as {call}, which it cannot take: {error}") from None


@contextmanager
def forgetting_own_modules(topology: Topology) -> Iterator[None]:
    """Afterwards the user's modules are imported anew, while the libraries that they pulled in stay loaded."""
    before, path = set(sys.modules), list(sys.path)
    try:
        yield
    finally:
        folders = [each for key in named_code(topology) for each in import_folders(topology, key)]
        folders += [Path(each).absolute() for each in sys.path if each not in path]
        named = [code_file(topology, key) for key in named_code(topology)]
        folders += [file.parent for file in named]
        own = (name for name, file in own_modules().items() if any(map(file.is_relative_to, folders)))
        forget({name.partition(".")[0] for name in own} - before)
        # The next run of an experiment must not find this one's modules.
        sys.path[:] = [each for each in sys.path if each in path or is_library(each)]


def _import_file(file: Path) -> ModuleType:
    # Its own name, so that its siblings' imports find it, unless another module (`code`, `test`) has that.
    name = file.stem
    while (loaded := sys.modules.get(name)) is not None:
        if getattr(loaded, "__file__", None) == str(file):
            return loaded
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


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
