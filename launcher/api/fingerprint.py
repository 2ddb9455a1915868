"""What a function does, as text that is the same in every process. Its pickle is not, and a notebook has no source."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType

from difffl.node.config.code import digest

_DEEPEST = 12
_LONGEST = 1000


def fingerprint(value: object) -> str:
    """Covers the script's own functions, classes and values that it refers to. Imported code counts by its source."""
    return digest("\0".join(_describe(value, [])).encode(errors="backslashreplace"))


def _describe(value: object, above: list[int]) -> Iterator[str]:
    if id(value) in above or len(above) > _DEEPEST or isinstance(value, ModuleType):
        return
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        yield f"{value.shape} {value.dtype}"  # objects.py covers the contents.
    else:
        yield str(getattr(value, "__qualname__", type(value).__qualname__))
        for part in _parts(value):
            yield from _describe(part, [*above, id(value)])


def _parts(value: object) -> list[object]:
    if isinstance(value, type | FunctionType) and is_imported(value):
        with suppress(OSError, TypeError):
            return [inspect.getsource(value)]
        return []
    if isinstance(value, FunctionType):
        used = [value.__globals__[name] for name in names_in(value.__code__) if name in value.__globals__]
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *used, *enclosed]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        members = (each for name, each in vars(value).items() if callable(each) or not name.startswith("_"))
        return [*value.__bases__, *members]
    if isinstance(value, dict | list | tuple):
        return list(value.items() if isinstance(value, dict) else value)[:_LONGEST]
    # A loss or a module has its settings in its attributes. Any other object is data.
    return [type(value), *getattr(value, "__dict__", {}).items()] if callable(value) else []


def is_imported(value: type | FunctionType) -> bool:
    return value.__module__ != "__main__" and "<" not in value.__qualname__


def names_in(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in names_in(each))
    return [*code.co_names, *inner]
