"""Axes, legends and files. matplotlib is an optional extra, so it loads only here."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcmcjax.core.extras import require

type Path = str | os.PathLike[str]


def new_axes(columns: int = 1) -> Any:
    """One axes, or an array of them side by side."""
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(1, columns, figsize=(5.6 * columns, 4.2), layout="constrained")[1]


def new_grid(rows: int, columns: int, height: float) -> Any:
    """A two-dimensional array of small axes."""
    size = 3.6 * columns, height * rows + 0.5
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)[1]


def finish(ax: Any, entries: Sequence[tuple[Any, str]], path: Path | None) -> Any:
    """Add the legend, whose labels are plain text, and save the figure if there is a path."""
    legend = ax.legend(*zip(*entries, strict=True), frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    return save(ax, path)


def save(axes: Any, path: Path | None) -> Any:
    """Tidy one axes or an array of them, and save their figure if there is a path."""
    for ax in np.ravel(axes):
        ax.spines[["top", "right"]].set_visible(False)
    if path is not None:
        ax.figure.savefig(pathlib.Path(path).expanduser(), dpi=110)
    return axes
