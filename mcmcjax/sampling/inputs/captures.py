"""Noticing that a function reads other values than when it was compiled.

JAX reuses a program for as long as the function is the same object. A density that reads a global
`y` would then go on sampling the old posterior after `y` has changed, and nothing would show it.
"""

import contextlib
import dis
import functools
import gc
import numbers
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mcmcjax.core.module import Module

type Route = tuple[Any, ...]  # the names that lead from a function to a value

_MOST_FUNCTIONS = 256  # bounds the memory of a loop that makes a new function each time
_DEEPEST = 12
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
)


class _Reading(NamedTuple):
    function: Any  # kept alive, so that its id is not reused
    values: dict[Route, Any]
    volatile: set[Route]  # what it changes itself, such as a counter of calls


class Captures:
    """What the user's functions in some targets and kernels read from outside, as of now."""

    def __init__(self, *holders: Any) -> None:
        self._holders = holders
        self._readings: dict[Any, _Reading] = {}
        self.wide_arrays: list[np.ndarray] = []  # NumPy's of 64 bits, which JAX may narrow
        for function in _functions(holders):
            seen: dict[int, Any] = {}
            values = dict(_values(function, (), seen))
            self._readings[_identity(function)] = _Reading(function, values, set())
            self.wide_arrays += filter(_is_wide, seen.values())

    def forget_other_precision(self) -> None:
        """Make JAX take the captured arrays at its current precision.

        While a program holds a NumPy array as a constant, JAX hands out that converted form, even
        after `jax_enable_x64` has changed. Other code that uses the array then fails or is rounded.
        """
        for release in gc.collect, jax.clear_caches, gc.collect:
            if not any(map(_is_held_at_other_precision, self.wide_arrays)):
                return
            release()

    def now(self) -> Captures:
        return Captures(*self._holders)

    def differs_from(self, earlier: dict[Any, _Reading]) -> bool:
        return any(
            not any(route[: len(v)] == v for v in earlier[key].volatile)
            for key in self._readings.keys() & earlier.keys()
            for route in _changes(earlier[key], self._readings[key])
        )

    def has_changed_since(self, earlier: Captures) -> bool:
        return self.differs_from(earlier._readings)

    @contextlib.contextmanager
    def compiling_afresh_if_changed(self) -> Iterator[None]:
        """Drop JAX's programs if they were made from other values, and note those used inside."""
        if self.differs_from(_compiled) or len(_compiled) > _MOST_FUNCTIONS:
            jax.clear_caches()
            _compiled.clear()
        try:
            yield
        finally:
            for key, after in self.now()._readings.items():
                if before := self._readings.get(key):
                    known = _compiled.get(key, before).volatile
                    after.volatile.update(known, _changes(before, after))
                self._readings[key] = _compiled[key] = after


_compiled: dict[Any, _Reading] = {}


def _is_wide(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and value.itemsize == 8


def _is_held_at_other_precision(array: np.ndarray) -> bool:
    converted = jax.eval_shape(lambda: jax.numpy.asarray(array))
    return converted.dtype != jax.dtypes.canonicalize_dtype(array.dtype)


def _identity(function: Any) -> tuple[int, int]:
    """A bound method is a new object at each mention, but JAX takes them as equal."""
    return id(getattr(function, "__func__", function)), id(getattr(function, "__self__", None))


def _changes(before: _Reading, after: _Reading) -> Iterator[Route]:
    for route in before.values.keys() | after.values.keys():
        if before.values.get(route) != after.values.get(route):
            yield route


def _functions(holder: Any) -> Iterator[Any]:
    if isinstance(holder, Module):
        yield type(holder)
        holder = tuple(value for name, value in vars(holder).items() if name != "_static")
    if isinstance(holder, tuple):
        for item in holder:
            yield from _functions(item)
    elif callable(holder):
        yield holder


def _values(value: Any, route: Route, seen: dict[int, Any]) -> Iterator[tuple[Route, Any]]:
    """A token for each value that can be reached, which changes when the value does."""
    if isinstance(value, numbers.Number | np.generic | str | bytes | set | range | None):
        yield route, repr(value)
    elif isinstance(value, np.ndarray | jax.Array):
        seen[id(value)] = value
        yield route, _checksum(value)
    elif hasattr(type(value), "to_numpy"):
        yield route, _checksum(value.to_numpy())
    elif id(value) not in seen and len(route) < _DEEPEST:
        seen[id(value)] = value
        parts = _parts(value)
        # Library code has no parts, and is told apart by its identity.
        is_code = isinstance(value, types.FunctionType)
        yield route, (value.__code__ if is_code else len(parts) or _opaque(value))
        for name, part in parts.items():
            yield from _values(part, (*route, name), seen)


def _opaque(value: Any) -> Any:
    return id(value) if callable(value) else type(value)


def _checksum(array: Any) -> Any:
    if isinstance(array, jax.Array):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        if array.is_deleted() or not array.is_fully_addressable:
            return id(array)
        array = jax.random.key_data(array) if is_key else array
    array = np.asarray(array)
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes("A")
    return array.shape, array.dtype, zlib.crc32(content)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        is_flat = len(value) > 64 and set(map(type, value)) <= {int, float, bool}
        return {"numbers": np.array(value)} if is_flat else dict(enumerate(value))
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, property):
        return {"function": value.fget}
    if isinstance(value, types.FunctionType):
        return _read_by(value)
    if isinstance(value, type):
        own = [cls for cls in reversed(value.__mro__) if _is_users(cls)]
        return {
            name: part
            for cls in own
            for name, part in vars(cls).items()
            if name[:2] != "__" or name == "__call__"
        }
    if isinstance(value, types.SimpleNamespace | Module) or _is_users(type(value)):
        return {**getattr(value, "__dict__", {}), "__class__": type(value)}
    return (
        {"function": value.__wrapped__} if callable(value) and hasattr(value, "__wrapped__") else {}
    )


def _read_by(function: types.FunctionType) -> dict[Any, Any]:
    """A function's defaults, closure and globals, and the attributes that it names in modules."""
    code = function.__code__
    parts: dict[Any, Any] = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            parts["closure", name] = cell.cell_contents
    if not code.co_filename.startswith(_LIBRARIES):
        known, names = function.__globals__, _names(code, ("LOAD_ATTR", "LOAD_METHOD"))
        parts |= {("global", n): known[n] for n in _names(code, ("LOAD_GLOBAL",)) if n in known}
        for key, module in list(parts.items()):
            if isinstance(module, types.ModuleType) and _is_users(module):
                parts |= {(key, n): vars(module)[n] for n in names if n in vars(module)}
    return parts


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType, operations: tuple[str, ...]) -> tuple[str, ...]:
    """The names that some code, with the functions inside it, loads by these operations."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    inner = (
        _names(part, operations) for part in code.co_consts if isinstance(part, types.CodeType)
    )
    return tuple(sorted(names.union(*inner)))


def _is_users(thing: Any) -> bool:
    """Whether a class or module is defined outside the installed libraries."""
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
    name, file = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
    return name == "__main__" or (file is not None and not file.startswith(_LIBRARIES))
