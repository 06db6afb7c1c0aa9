"""A density as a function of some of its parameters, with the others held fixed."""

from collections.abc import Callable
from typing import Any

import jax

from mcmcjax.core.arrays import Array, PyTree, rebuild
from mcmcjax.core.layout import path_name
from mcmcjax.core.target import Density, Parameter

type Names = str | tuple[str, ...]


def block_of(position: PyTree, names: Names) -> PyTree:
    """The value under one name, or a dict of the values under a tuple of names."""
    parts, _ = _parts(position, names)
    return parts[names] if isinstance(names, str) else {name: parts[name] for name in names}


def with_block(position: PyTree, names: Names, block: PyTree) -> PyTree:
    """The position with new values for a block."""
    parts, structure = _parts(position, names)
    parts.update({names: block} if isinstance(names, str) else block)
    return structure.unflatten(parts.values())


class Conditioned(Density):
    """The joint log density as a function of one block. The rest stays as in `position`."""

    target: Density
    position: PyTree
    names: Names

    def __call__(self, position: PyTree) -> Array:
        return self.target(with_block(self.position, self.names, position))

    def parameters(self, tree: PyTree) -> list[Parameter]:
        everything = self.target.parameters(self.position)
        indices = rebuild(self.position, range(len(everything)))
        chosen = jax.tree.leaves(block_of(indices, self.names))
        leaves = jax.tree.leaves(tree)
        return [(*everything[i][:2], leaf) for i, leaf in zip(chosen, leaves, strict=True)]

    def apply[T](self, function: Callable[..., T], position: PyTree) -> T:
        return self.target.apply(function, with_block(self.position, self.names, position))

    def most_at_once(self) -> int | None:
        return self.target.most_at_once()

    def untempered(self) -> Density | None:
        target = self.target.untempered()
        return None if target is None else self.replace(target=target)


def _parts(position: PyTree, names: Names) -> tuple[dict[str, Any], Any]:
    """The position taken apart by name, down to the given names and no further there."""
    wanted = (names,) if isinstance(names, str) else names
    paths, structure = jax.tree.flatten_with_path(
        position, lambda path, _: path_name(path) in wanted, is_leaf_takes_path=True
    )
    parts = {path_name(path) or "x": part for path, part in paths}
    for name in wanted:
        if name not in parts:
            raise ValueError(
                f"Gibbs names {name!r}, which is none of the parameters {list(parts)}."
            )
    return parts, structure
