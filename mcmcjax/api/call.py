"""The starts and the kernel of a call to `sample`, as plain values that a store can hold."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.api.starts import Starts
from mcmcjax.core.arrays import PyTree, rebuild, take
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import path_name
from mcmcjax.core.module import Module
from mcmcjax.diagnostics.superchains import Superchains


class KernelPart(NamedTuple):
    """One of this package's modules, by the name of its class."""

    kind: str
    fields: dict[str, Any]


class Call(NamedTuple):
    """With the target and the store's identity, enough to make the run's sampler again."""

    form: PyTree  # of the position, as indices into `positions`
    positions: list[np.ndarray]
    disperse: bool
    superchains: np.ndarray | None
    kernel: KernelPart | None  # None also for a kernel that holds a user's code

    @classmethod
    def of(cls, starts: Starts, kernel: Kernel | None) -> Self:
        positions = take(starts.positions, slice(1 if starts.disperse else None))
        leaves = list(map(np.asarray, jax.tree.leaves(positions)))
        try:
            part = _taken_apart(kernel)
        except TypeError:
            part = None
        labels = None if starts.superchains is None else np.asarray(starts.superchains.labels)
        form = plain_form(rebuild(positions, range(len(leaves))))
        return cls(form, leaves, starts.disperse, labels, part)

    def starts(self, chains: int, like: PyTree = None) -> Starts:
        """In the classes of the position `like`, or else in dicts, lists and tuples."""
        positions = jax.tree.map(self.positions.__getitem__, self.form)
        positions = positions if like is None else rebuild(like, self.positions)
        if self.disperse:
            return Starts(positions, True, None).repeated(chains)
        labels = self.superchains
        return Starts(positions, False, None if labels is None else Superchains.of(labels, chains))

    def rebuilt_kernel(self) -> Kernel | None:
        return _put_together(self.kernel)


def plain_form(tree: Any) -> Any:
    """A pytree of indices in dicts, lists and tuples alone, which need no class to be read."""
    if tree is None or isinstance(tree, int):
        return tree
    if type(tree) in (list, tuple):
        return type(tree)(map(plain_form, tree))
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    keys = (getattr(key, "key", None) for (key,), _ in children)
    return {
        key if isinstance(key, str | int) else path_name(path): plain_form(child)
        for key, (path, child) in zip(keys, children, strict=True)
    }


def _taken_apart(value: Any) -> Any:
    if isinstance(value, Module) and _is_ours(type(value)):
        names = (field.name for field in dataclasses.fields(value) if field.init)  # type: ignore[arg-type]
        fields = {name: _taken_apart(getattr(value, name)) for name in names}
        return KernelPart(_name(type(value)), fields)
    if type(value) in (list, tuple):
        return type(value)(map(_taken_apart, value))
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _taken_apart(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return np.asarray(value)
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError(f"A {type(value).__name__} cannot be stored.")


def _put_together(value: Any) -> Any:
    if isinstance(value, KernelPart):
        # A store can name only a class of this package that is loaded already.
        classes = {_name(each): each for each in _subclasses(Module) if _is_ours(each)}
        return classes[value.kind](**_put_together(value.fields))
    if isinstance(value, list | tuple):
        return type(value)(map(_put_together, value))
    if isinstance(value, dict):
        return {key: _put_together(item) for key, item in value.items()}
    return value


def _subclasses(base: type[Module]) -> Iterator[type[Module]]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith(("mcmcjax.core.", "mcmcjax.kernels."))


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
