"""What every result shares: a table for the eye, and JSON for the record."""

import dataclasses
import itertools
import json
import math
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcmcjax.core.kernel import Kernel
from mcmcjax.scaling.theory.limit import Limit, SavedLimit


class Result:
    """The base of the dataclasses that this package returns."""

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain lists and numbers. What is not finite becomes None."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: _plain(getattr(self, field.name)) for field in fields}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` as JSON."""
        pathlib.Path(path).expanduser().write_text(json.dumps(self.to_dict(), indent=1) + "\n")


def kernel_name(kernel: Kernel) -> str:
    """The class, and the order of its integrator where that is not the usual one."""
    order = getattr(kernel, "order", 2)
    return type(kernel).__name__ + (f"(order={order})" if order != 2 and type(order) is int else "")


def heading(name: str) -> str:
    """A setting's name as it stands over a column."""
    return "step size" if name == "step_size" else name


def table(columns: Sequence[Sequence[str]]) -> str:
    """Columns of text, each led by its heading, aligned to the right."""
    widths = [max(map(len, column)) for column in columns]
    rows = itertools.zip_longest(*columns, fillvalue="")
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)


def rounded(value: float) -> str:
    """Four digits, or the whole number if that has more."""
    if not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def with_margin(value: float, margin: float) -> str:
    """value ± margin, to the margin's second digit."""
    if not 1e-9 * abs(value) < margin < math.inf:
        return rounded(value)
    places = 1 - math.floor(math.log10(margin))
    if places > 8:
        return f"{value:.3e} ± {margin:.1e}"
    return " ± ".join(f"{round(v, places):,.{max(places, 0)}f}" for v in (value, margin))


def _plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Limit):
        value = SavedLimit.of(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if hasattr(value, "shape"):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
