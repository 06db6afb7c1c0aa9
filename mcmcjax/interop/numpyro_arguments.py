"""A NumPyro model's arguments, split into arrays to trace and the rest.

Only what behaves alike when traced is traced. A pandas column does not (its `std` divides by
n − 1), nor does a list, and a dict must keep its order, which JAX's own flattening would sort.
"""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.core.arrays import is_traced


@dataclasses.dataclass(frozen=True)
class _Slot:
    name: str


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Arguments:
    """The arguments with a slot for each traced one. Equal ones share a compiled program."""

    template: Any = dataclasses.field(compare=False, repr=False)
    identity: Any

    @classmethod
    def split(
        cls, args: tuple[Any, ...], kwargs: dict[str, Any], trace: bool
    ) -> tuple[Self, dict[str, Any]]:
        """The arguments, and by name the arrays that were taken out of them."""
        arrays: dict[str, Any] = {}
        opaque = []

        def hollow(value: Any, name: str) -> Any:
            if type(value) is dict:
                return {key: hollow(item, f"{name}[{key!r}]") for key, item in value.items()}
            if type(value) in (tuple, list):
                # A list of many floats would become as many arguments of the program.
                return type(value)(
                    item if isinstance(item, float) else hollow(item, f"{name}[{index}]")
                    for index, item in enumerate(value)
                )
            if trace and _is_traceable(value):
                arrays[name] = value if is_traced(value) else np.asarray(value)
                return _Slot(name)
            if not isinstance(value, int | float | str | np.number | np.bool_ | None):
                opaque.append(value)
            return value

        template = (
            [hollow(value, f"args[{index}]") for index, value in enumerate(args)],
            {name: hollow(value, name) for name, value in kwargs.items()},
        )
        # An object may have changed since it was last seen, so it never counts as the same.
        return cls(template, object() if opaque else repr(template)), arrays

    def filled(self, arrays: dict[str, Any] | None) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments."""

        def fill(value: Any) -> Any:
            if type(value) is dict:
                return {key: fill(item) for key, item in value.items()}
            if type(value) in (tuple, list):
                return type(value)(map(fill, value))
            return arrays[value.name] if arrays and isinstance(value, _Slot) else value

        args, kwargs = fill(self.template)
        return args, kwargs


def _is_traceable(value: Any) -> bool:
    if type(value) is np.ndarray or isinstance(value, jax.Array):
        return isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"
    return isinstance(value, float | np.floating)
