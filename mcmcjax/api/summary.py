"""The table of estimates and diagnostics for each scalar quantity."""

import dataclasses
import html
import math
from typing import Any

import numpy as np

from mcmcjax.core import extras

COLUMNS = ("mean", "sd", "q5", "q50", "q95", "mcse", "ess_bulk", "ess_tail", "rhat")
_MOST_PRINTED_ROWS = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """One row for each scalar quantity. `summary["rhat"]` is a column, in the order of `names`."""

    names: list[str]
    columns: dict[str, np.ndarray]
    notes: tuple[str, ...] = ()

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]

    def row(self, name: str) -> dict[str, float]:
        """The figures of one quantity, such as "beta[0]"."""
        index = self.names.index(name)
        return {column: float(values[index]) for column, values in self.columns.items()}

    def to_pandas(self) -> Any:
        """The table as a data frame, indexed by name."""
        return extras.require("pandas", extra="arviz").DataFrame(self.columns, index=self.names)

    def __repr__(self) -> str:
        return self.table(_MOST_PRINTED_ROWS)

    def table(self, most_rows: int | None = None) -> str:
        """The table as text. A limit keeps the first rows and those with the worst R-hat."""
        rows, notes = self._shown(most_rows)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        return "\n".join(lines + ([""] if notes else []) + notes)

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        (heading, *rows), notes = self._shown(_MOST_PRINTED_ROWS)
        body = "".join(f"<tr>{tagged('th', row[:1])}{tagged('td', row[1:])}</tr>" for row in rows)
        # The classes keep MathJax from typesetting a name with dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table><thead><tr>{tagged('th', heading)}</tr></thead><tbody>{body}</tbody></table>"
            f"{tagged('p', notes)}</div>"
        )

    def _shown(self, most_rows: int | None) -> tuple[list[list[str]], list[str]]:
        """The heading and rows as text, and the notes."""
        shown, notes = np.arange(len(self.names)), list(self.notes)
        if most_rows is not None and len(shown) > most_rows:
            worst = np.argsort(-np.nan_to_num(self["rhat"], nan=1.0))[: most_rows // 4]
            shown = np.union1d(shown[: most_rows - len(worst)], worst)
            notes.insert(0, f"{len(self.names) - len(shown)} more rows: print(summary.table()).")
        rows = [["", *COLUMNS], *map(self._cells, shown.tolist())]
        if np.isnan(self["q50"]).all():
            rows = [[*row[:3], *row[6:]] for row in rows]
        return rows, notes

    def _cells(self, index: int) -> list[str]:
        *estimates, mcse, bulk, tail, rhat = (self[column][index] for column in COLUMNS)
        return [
            self.names[index],
            *(_rounded(value, scale=self["sd"][index]) for value in estimates),
            _rounded(mcse, scale=10 * mcse),
            *(f"{bulk:.0f}", f"{tail:.0f}", f"{rhat:.3f}"),
        ]


def _rounded(value: float, scale: float) -> str:
    """The value to the third significant digit of its scale."""
    if not (0 < scale < math.inf and math.isfinite(value)):
        return f"{value:.4g}"
    last_digit = math.floor(math.log10(scale)) - 2
    if -7 <= last_digit <= 4:
        return f"{value:.{max(-last_digit, 0)}f}"
    return f"{value:.{max(math.floor(math.log10(max(abs(value), scale))) - last_digit, 0)}e}"
