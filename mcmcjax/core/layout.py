"""Names for the parts of a position, and the map between a position and one flat vector."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, namespace


def path_name(path: jax.tree_util.KeyPath) -> str:
    """The keys that lead to a leaf, joined by dots; empty for a bare array."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def covers(key: str, name: str) -> bool:
    """Whether a name is the key itself, or that of something inside it."""
    return key in ("", name) or name.startswith(key + ".")


def named_leaves(tree: PyTree, root: str = "x") -> dict[str, Any]:
    """The leaves by name, in order. A bare array is called `root`."""
    paths = jax.tree.leaves_with_path(tree)
    named = {path_name(path) or root: leaf for path, leaf in paths}
    if len(named) < len(paths):
        raise ValueError(f"Two entries share a dotted name among {list(named)}. Rename one.")
    return named


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of a position lies in a flat vector. Leading batch axes pass through."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, position: PyTree, batch_axes: int = 0) -> Self:
        leaves, structure = jax.tree.flatten(position)
        return cls(structure, tuple(np.shape(leaf)[batch_axes:] for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def ravel(self, position: PyTree) -> Array:
        xp = namespace(position)
        pieces = []
        for leaf, shape in zip(self.structure.flatten_up_to(position), self.shapes, strict=True):
            batch = np.shape(leaf)[: np.ndim(leaf) - len(shape)]
            pieces.append(xp.reshape(leaf, (*batch, math.prod(shape))))
        return pieces[0] if len(pieces) == 1 else xp.concatenate(pieces, axis=-1)

    def unravel(self, flat: Array) -> PyTree:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])[:-1].tolist()
        pieces = namespace(flat).split(flat, ends, axis=-1) if ends else [flat]
        return self.structure.unflatten(
            piece.reshape(flat.shape[:-1] + shape)
            for piece, shape in zip(pieces, self.shapes, strict=True)
        )

    def labels(self) -> list[str]:
        """A name such as `beta[2]` for each coordinate of the flat vector."""
        names = named_leaves(self.structure.unflatten(range(len(self.shapes))))
        return [
            name + (str(list(index)) if index else "")
            for name, shape in zip(names, self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]
