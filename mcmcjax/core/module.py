"""The base class of targets, kernels and adapters: an Equinox module that plain `jit` accepts."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np


def is_static(leaf: Any) -> bool:
    """Whether a value shapes the compiled program, rather than flowing through it."""
    return isinstance(leaf, int | str | bytes) or callable(leaf)


class Module(eqx.Module):
    """Floats and arrays are leaves, so a new value never recompiles.

    Python ints, bools, strings and functions are static, at any depth of a field. An int given for
    a `float` field becomes a float.
    """

    def __check_init__(self) -> None:
        values = vars(self)
        for field in dataclasses.fields(self):
            value = values[field.name]
            if type(value) is int and "float" in str(field.type):
                values[field.name] = float(value)
            elif not (field.metadata.get("static") or isinstance(value, _UNPARTITIONED)):
                values[field.name] = _Partitioned.of(value)

    def __getattribute__(self, name: str, /) -> Any:
        value = object.__getattribute__(self, name)
        return value.combined() if type(value) is _Partitioned else value

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def with_arrays(self, **arrays: Any) -> Self:
        """`replace` for new values of traced fields, without the checks. It is far quicker."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **arrays)
        return twin

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]


_UNPARTITIONED = Module, float, np.ndarray, np.generic, type(None)


@jax.tree_util.register_pytree_node_class
class _Partitioned:
    """A field whose static leaves are part of the tree's structure."""

    def __init__(self, static: tuple[Any, ...], dynamic: list[Any]) -> None:
        self._static, self._dynamic = static, dynamic

    @classmethod
    def of(cls, value: Any) -> Any:
        leaves, structure = jax.tree.flatten(value)
        if not any(map(is_static, leaves)):
            return value
        static = tuple(leaf if is_static(leaf) else None for leaf in leaves)
        return cls((structure, static), [leaf for leaf in leaves if not is_static(leaf)])

    def combined(self) -> Any:
        (structure, static), dynamic = self._static, iter(self._dynamic)
        return structure.unflatten(next(dynamic) if leaf is None else leaf for leaf in static)

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return self._dynamic, self._static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], dynamic: list[Any]) -> Self:
        return cls(static, list(dynamic))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Function:
    """A function among the parameters, such as the activation of an Equinox network."""

    function: Any

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def with_static_functions[T](tree: T) -> T:
    """The tree with its functions as part of its structure, so that no leaf is one."""
    return jax.tree.map(lambda leaf: _Function(leaf) if callable(leaf) else leaf, tree)
