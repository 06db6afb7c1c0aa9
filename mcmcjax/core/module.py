"""The base class of targets, kernels and adapters: an immutable pytree with named fields."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax

type StaticFields = tuple[tuple[str, Any], ...]


def is_static(leaf: Any) -> bool:
    """Whether a value shapes the compiled program, rather than flowing through it."""
    return isinstance(leaf, int | str | bytes) or callable(leaf)


@dataclass_transform(frozen_default=True, eq_default=False)
class Module:
    """Subclasses are frozen dataclasses and pytrees, with no decorator.

    Floats and arrays are leaves, so a new value never recompiles. A field that holds a Python
    int, bool, string or function is static. An int given for a `float` field becomes a float.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten)

    def __post_init__(self) -> None:
        for field in self._fields():
            value = getattr(self, field.name)
            if type(value) is int and "float" in str(field.type):
                self._set(field.name, float(value))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    @classmethod
    def _fields(cls) -> tuple[dataclasses.Field[Any], ...]:
        return dataclasses.fields(cls)  # type: ignore[arg-type]

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], StaticFields]:
        values = vars(self)
        names = [field.name for field in self._fields()]
        # Decided once and inherited by copies, because JAX also puts ints where leaves belong.
        if "_static" not in values:
            values["_static"] = {
                name: values[name]
                for name in names
                if any(map(is_static, jax.tree.leaves(values[name])))
            }
        static = values["_static"]
        children = [(jax.tree_util.GetAttrKey(n), values[n]) for n in names if n not in static]
        return children, tuple(static.items())

    @classmethod
    def _unflatten(cls, static_fields: StaticFields, children: Iterable[Any]) -> Self:
        module, static = object.__new__(cls), dict(static_fields)
        names = (field.name for field in cls._fields() if field.name not in static)
        vars(module).update(zip(names, children, strict=True), **static, _static=static)
        return module
