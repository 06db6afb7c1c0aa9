"""Axes, legends and files. matplotlib is an optional extra, so it loads only here."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any

from mcmcjax.core.extras import require

Path = str | os.PathLike[str]


def new_axes(columns: int = 1) -> Any:
    """One axes, or an array of them side by side."""
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(1, columns, figsize=(5.6 * columns, 4.2), layout="constrained")[1]


def finish(ax: Any, entries: Sequence[tuple[Any, str]], path: Path | None) -> Any:
    """Add the legend, whose labels are plain text, and save the figure if there is a path."""
    legend = ax.legend(*zip(*entries, strict=True), frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    ax.spines[["top", "right"]].set_visible(False)
    if path is not None:
        ax.figure.savefig(pathlib.Path(path).expanduser(), dpi=110)
    return ax
