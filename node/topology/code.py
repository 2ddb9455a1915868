"""Finding and importing the user's own code, as a topology names it."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from difffl.node.errors import suggestion
from difffl.node.topology.settings import Topology
from difffl.node.topology.values import CodeName, code_name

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
    _make_importable(topology.folder)
    try:
        spec = importlib.util.find_spec(place)
    except ModuleNotFoundError as error:
        raise topology.mistake(key, f'no module "{error.name}" is installed or in {topology.folder}') from None
    if not spec or not spec.origin or not spec.has_location:
        raise topology.mistake(key, f'no module "{place}" is installed or in {topology.folder}')
    return Path(spec.origin)


def load_code(topology: Topology, key: str) -> Callable[..., Any]:
    name, file = named_code(topology)[key], code_file(topology, key)
    _make_importable(topology.folder)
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
    before = set(sys.modules)
    yield
    named = {code_file(topology, key) for key in named_code(topology)}
    for name in set(sys.modules) - before:
        file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
        is_own = file in named or any(file.is_relative_to(each.parent) for each in named)
        if is_own and not {"site-packages", "dist-packages"} & set(file.parts) and not name.startswith("difffl"):
            del sys.modules[name]


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(file: Path) -> ModuleType:
    _make_importable(file.parent)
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
