"""The labels of an array's axes, which outlive arithmetic with a parameter."""

from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.core.frames import labels_of, library_of


class Axes(NamedTuple):
    """For each axis, xarray's name for it and its labels. Either may be None."""

    library: str
    names: tuple[Any, ...]
    labels: tuple[Any, ...]

    @classmethod
    def of(cls, source: Any) -> Self | None:
        library, nothing = library_of(source), (None,) * np.ndim(source)
        if library == "xarray":
            indexes = getattr(source, "indexes", {})
            return cls(library, source.dims, tuple(map(indexes.get, source.dims)))
        if labels_of(source) is not None:
            return cls(library, nothing, tuple(source.axes))
        return cls(library, nothing, nothing) if library and nothing else None

    @property
    def ddof(self) -> int:
        return int(self.library != "xarray")

    def unlabelled(self) -> Self:
        return self._replace(labels=(None,) * len(self.labels))

    def reduced(self, keywords: dict[str, Any], dim: Any = None) -> Self:
        """The axes that a reduction leaves. It writes the library's choice into `keywords`."""
        if self.library == "xarray" and (dim := keywords.pop("dim", dim)) is not None:
            keywords["axis"] = tuple(map(self.names.index, [dim] if isinstance(dim, str) else dim))
        elif dim is not None or self.library != "xarray":
            keywords.setdefault("axis", dim or 0)
        every = np.arange(len(self.names))
        left = np.delete(every, every if keywords.get("axis") is None else keywords["axis"])
        return self._replace(
            names=tuple(self.names[i] for i in left), labels=tuple(self.labels[i] for i in left)
        )


def paired(arrays: list[Any], axes: list[Axes]) -> tuple[list[Any], Axes | None]:
    """Two arrays laid out to broadcast as their library would pair them, and the result's axes.

    The axes are None if some labels differ, so that the library would have to align them.
    """
    if all(each.library == "xarray" for each in axes):
        names = tuple(dict.fromkeys(axes[0].names + axes[1].names))
        arrays, axes = map(list, zip(*map(_by_name, arrays, axes, [names] * 2), strict=True))
    longer, shorter = sorted(axes, key=lambda each: -len(each.names))
    labels = list(longer.labels)
    for axis in range(-len(shorter.labels), 0):
        own, other = labels[axis], shorter.labels[axis]
        if own is not None and other is not None and not own.equals(other):
            return arrays, None
        labels[axis] = other if own is None else own
    return arrays, longer._replace(labels=tuple(labels))


def _by_name(array: Any, axes: Axes, names: tuple[Any, ...]) -> tuple[Any, Axes]:
    order = [axes.names.index(name) for name in names if name in axes.names]
    index = tuple(slice(None) if name in axes.names else None for name in names)
    labels = dict(zip(axes.names, axes.labels, strict=True))
    return array.transpose(order)[index], Axes(axes.library, names, tuple(map(labels.get, names)))
