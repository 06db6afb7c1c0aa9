"""What tells one traced program from another."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import re
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

from mcmcjax.core.arrays import PyTree

# These hold derivative rules, which `Program` traces apart, and the jaxpr that they belong to.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_PLAIN = numbers.Number | str | bytes | enum.Enum | np.dtype | np.generic | None
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DEEPEST = 8


class Fingerprint(NamedTuple):
    """`digest` is the same in every process. `opaque` stands for the Python objects inside."""

    digest: str
    opaque: tuple[Hashable, ...]


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """A hash of every operation, shape, setting and embedded value."""
    opaque: list[Hashable] = []
    inner: dict[int, str] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            if id(value) not in inner:
                inner[id(value)] = digest(repr(of_jaxpr(value)))
            return inner[id(value)]
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, np.ndarray | jax.Array):
            return digest(value)
        if isinstance(value, tuple | list):
            return list(map(describe, value))
        text = repr(value)
        if callable(value) or _ADDRESS.search(text) or not _is_part_of_jax(value):
            opaque.append(_identity(value))
        return type(value).__name__ if callable(value) else _ADDRESS.sub("", text)

    def of_jaxpr(jaxpr: Jaxpr) -> list[Any]:
        number: dict[Any, int] = {}

        def defined(variables: list[Any]) -> list[str]:
            number.update({variable: len(number) + i for i, variable in enumerate(variables)})
            return [_form(variable.aval) for variable in variables]

        def used(atoms: list[Any]) -> list[Any]:
            return [
                (_form(atom.aval), np.asarray(atom.val).tobytes())
                if isinstance(atom, Literal)
                else number[atom]
                for atom in atoms
            ]

        lines: list[Any] = [defined([*jaxpr.constvars, *jaxpr.invars]), digest(jaxpr.consts)]
        for equation in jaxpr.eqns:
            name, settings = equation.primitive.name, equation.params
            if name in _CUSTOM_DERIVATIVES:
                settings = {"function": settings["call_jaxpr"]}
            described = [(key, describe(value)) for key, value in sorted(settings.items())]
            lines += name, described, used(equation.invars), defined(equation.outvars)
        return [*lines, used(jaxpr.outvars)]

    return Fingerprint(digest(repr(of_jaxpr(jaxpr))), tuple(opaque))


_form = functools.lru_cache(maxsize=1024)(str)


def digest(values: PyTree) -> str:
    """The SHA-256 of some texts and arrays."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(values):
        if isinstance(leaf, str):
            total.update(leaf.encode())
            continue
        if jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(array.ravel().view(np.uint8).data)
    return total.hexdigest()


def code_digest(*functions: Any) -> str:
    """A hash of the bytecode of some callables, and of what they name from their own modules.

    The values of variables are left out, since a function may count its calls or fill a cache.
    """
    lines: list[str] = []
    seen: dict[int, Any] = {}

    def read(code: types.CodeType) -> set[str]:
        lines.append(f"{code.co_code.hex()}{code.co_names}")
        names = set(code.co_names)
        for constant in code.co_consts[bool(code.co_flags & inspect.CO_HAS_DOCSTRING) :]:
            if isinstance(constant, types.CodeType):
                names |= read(constant)
            else:  # The order of a set differs between processes.
                is_set = isinstance(constant, frozenset)
                lines.append(repr(sorted(map(repr, constant)) if is_set else constant))
        return names

    def visit(value: Any, module: str | None) -> None:
        owner = type(value.__self__ if isinstance(value, types.MethodType) else value)
        if isinstance(value, functools.partial):
            return visit(value.func, module)
        function = getattr(value, "__func__", value)
        function = getattr(function, "__wrapped__", function)
        if callable(function) and not isinstance(function, types.FunctionType | type):
            function = owner.__call__
        is_new = isinstance(function, types.FunctionType) and id(function) not in seen
        if is_new and module in (None, function.__module__):
            seen[id(function)] = function
            for name in sorted(read(function.__code__)):
                visit(function.__globals__.get(name), function.__module__)
                visit(getattr(owner, name, None), function.__module__)
            for cell in function.__closure__ or ():
                visit(_contents(cell), None)
        return None

    for function in functions:
        visit(function, None)
    return digest(lines)


def _is_part_of_jax(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("jax", "jaxlib")


class _Same:
    """An object that is equal only to itself. Holding it keeps its id from being reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _identity(value: Any, depth: int = 0) -> Any:
    """Equal only for objects that must behave alike, such as one lambda that is made twice."""
    if isinstance(value, _PLAIN):
        return type(value), repr(value)
    parts: Any = None
    if isinstance(value, tuple):
        parts = value
    elif isinstance(value, types.FunctionType):
        cells = (_contents(cell) for cell in value.__closure__ or ())
        keywords = tuple((value.__kwdefaults__ or {}).items())
        parts = value.__code__, value.__globals__, value.__defaults__, keywords, *cells
    elif isinstance(value, types.MethodType):
        parts = value.__func__, value.__self__
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, *value.keywords.items()
    elif dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        parts = () if isinstance(value, type) else dataclasses.fields(value)
        parts = [getattr(value, field.name) for field in parts] or None
    elif _is_part_of_jax(value) and isinstance(value, Hashable):
        return _Same(value) if isinstance(value, jax.Array) else value
    if parts is None or depth > _DEEPEST:
        return _Same(value)
    return type(value), *(_identity(part, depth + 1) for part in parts)


def _contents(cell: types.CellType) -> Any:
    """The value of a closure's variable, or the cell itself while that is not assigned."""
    try:
        return cell.cell_contents
    except ValueError:
        return cell
