"""Digests of the functions given to `difffl.launch`, and of the objects that they use, the same in every process.

A pickle is not, and a notebook has no source.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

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
        yield f"{value.shape} {value.dtype}"  # `used_objects` covers the contents.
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


_PLAIN = {str, bytes, int, float, complex, bool, type(None)}


def used_objects(given: object, is_data: bool) -> dict[str, dict[str, str]]:
    """By name, as code, which must stay as it is, or as data, which may change while rounds are left.

    A model's first weights go with the data: a script draws them anew each time, and a checkpoint replaces them.
    """
    found: dict[str, dict[str, str]] = {"code": {}, "data": {}}
    for name, value in _used("the object that was given", given, set()):
        digests = _Digests()
        is_code = not is_data or isinstance(value, CodeType | ModuleType | FunctionType | type)
        kind = found["code" if is_code else "data"]
        kind[name] = digest(kind.get(name, "").encode() + digests.of(value))
        if digests.weights:
            found["data"][f"the weights of {name}"] = digest(b"".join(digests.weights))
    return found


def _used(name: str, value: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    """The script's own functions and classes are followed to the values that they name."""
    if not isinstance(value, FunctionType | type) or is_imported(value):
        yield name, value
    elif id(value) not in seen:
        seen.add(id(value))
        for inner, each in _members(value):
            yield from _used(inner, each, seen)


def _members(value: FunctionType | type) -> Iterator[tuple[str, object]]:
    own = value.__name__
    if isinstance(value, type):
        yield from ((base.__name__, base) for base in value.__bases__)
        for name, each in vars(value).items():
            each = getattr(each, "fget", None) or getattr(each, "__func__", None) or each
            if isinstance(each, FunctionType) or not name.startswith(("__", "_abc_")):
                yield f"{own}.{name}", each
        return
    code = value.__code__
    yield value.__qualname__, code
    if value.__defaults__ or value.__kwdefaults__:
        yield f"a default of {value.__qualname__}", (value.__defaults__, value.__kwdefaults__)
    yield from ((name, value.__globals__[name]) for name in dict.fromkeys(names_in(code)) if name in value.__globals__)
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not yet bound.
            yield name, cell.cell_contents


class _Digests:
    """The same in every process, which a pickle is not."""

    def __init__(self) -> None:
        self.weights: list[bytes] = []
        self._known: dict[int, tuple[object, bytes]] = {}

    def of(self, value: object) -> bytes:
        if type(value) in _PLAIN:
            return repr(value).encode(errors="backslashreplace")
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"  # The value is held, so that its id stays its own.
            whole = hashlib.sha256(type(value).__qualname__.encode())
            for part in self._parts(value):
                whole.update(part)
                whole.update(b"\0")
            self._known[id(value)] = value, whole.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[bytes | memoryview]:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and isinstance(value, torch.Tensor):
            yield from self._tensor(value, torch)
        elif numpy and isinstance(value, numpy.ndarray):
            yield f"{value.shape} {value.dtype}".encode()
            flat = numpy.ascontiguousarray(value).reshape(-1)
            yield self.of(flat.tolist()) if value.dtype.hasobject else flat.view(numpy.uint8).data
        elif isinstance(value, ModuleType) or (isinstance(value, FunctionType | type) and is_imported(value)):
            yield f"{getattr(value, '__module__', '')}.{value.__name__}".encode()
        elif isinstance(value, CodeType):
            yield self.of((value.co_code, value.co_names, value.co_consts))
        elif isinstance(value, FunctionType | type):
            yield from map(self.of, _members(value))
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.of, value))
        elif type(value) is dict:
            yield from sorted(self.of(key) + self.of(each) for key, each in value.items())
        elif type(value) in (list, tuple):
            yield from map(self.of, value)
        elif isinstance(value, partial):
            yield self.of((value.func, value.args, value.keywords))
        else:
            with suppress(TypeError):  # What only cloudpickle can send counts by its type.
                reduced = value.__reduce_ex__(4)
                yield from (self.of(list(each) if isinstance(each, Iterator) else each) for each in reduced)

    def _tensor(self, tensor: Any, torch: Any) -> Iterator[bytes | memoryview]:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return
        yield f"{tensor.shape} {tensor.dtype}".encode()
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse_coo().coalesce()
            yield self.of((sparse.indices(), sparse.values()))
            return
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach()
        numbers = plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        if tensor.requires_grad:
            self.weights.append(hashlib.sha256(numbers).digest())
        else:
            yield numbers
