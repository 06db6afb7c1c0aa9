"""The table of estimates and diagnostics for each scalar quantity."""

import dataclasses
import math
from typing import Any

import numpy as np

from mcmcjax.diagnostics.quantities import Quantities, each_quantity

COLUMNS = ("mean", "sd", "q5", "q50", "q95", "mcse", "ess_bulk", "ess_tail", "rhat")
SHORT_CHAIN = 100
_MOST_PRINTED_ROWS = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """One row for each scalar quantity. `summary["rhat"]` is a column, in the order of `names`."""

    names: list[str]
    columns: dict[str, np.ndarray]
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: list[str], draws: np.ndarray, superchains: Any) -> "Summary":
        """The summary of draws with axes (chain, draw, quantity)."""

        def describe(batch: Quantities) -> list[np.ndarray]:
            return [
                batch.series.mean((1, 2)),
                batch.sd(),
                *batch.quantiles((0.05, 0.5, 0.95)),
                batch.mcse(),
                *convergence(batch, superchains),
            ]

        values = np.full((len(COLUMNS), len(names)), np.nan)
        if draws.size:
            values = each_quantity(describe, draws, has_short_chains(draws, superchains))
        return cls(names, dict(zip(COLUMNS, values, strict=True)))

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]

    def row(self, name: str) -> dict[str, float]:
        """The figures of one quantity, such as "beta[0]"."""
        index = self.names.index(name)
        return {column: float(values[index]) for column, values in self.columns.items()}

    def __repr__(self) -> str:
        return self.table(_MOST_PRINTED_ROWS)

    def table(self, most_rows: int | None = None) -> str:
        """The table as text. A limit keeps the first rows and those with the worst R-hat."""
        shown = np.arange(len(self.names))
        notes = list(self.notes)
        if most_rows is not None and len(shown) > most_rows:
            worst = np.argsort(-np.nan_to_num(self["rhat"], nan=1.0))[: most_rows // 4]
            shown = np.union1d(shown[: most_rows - len(worst)], worst)
            notes.insert(0, f"{len(self.names) - len(shown)} more rows: print(summary.table()).")
        rows = [["", *COLUMNS], *map(self._cells, shown)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        return "\n".join(lines + ([""] if notes else []) + notes)

    def _cells(self, index: int) -> list[str]:
        *estimates, mcse, bulk, tail, rhat = (self[column][index] for column in COLUMNS)
        return [
            self.names[index],
            *(_rounded(value, scale=self["sd"][index]) for value in estimates),
            _rounded(mcse, scale=10 * mcse),
            *(f"{bulk:.0f}", f"{tail:.0f}", f"{rhat:.3f}"),
        ]


def convergence(batch: Quantities, superchains: Any) -> list[np.ndarray]:
    """Bulk ESS, tail ESS and R-hat, which is nested if there are superchains."""
    rhat = batch.rhat() if superchains is None else batch.nested_rhat(superchains)
    return [batch.ess_bulk(), batch.ess_tail(), rhat]


def has_short_chains(draws: np.ndarray, superchains: Any) -> bool:
    """Whether the chains are many, and too short for their autocorrelation to be estimated."""
    return superchains is not None and draws.shape[1] < SHORT_CHAIN


def _rounded(value: float, scale: float) -> str:
    """The value to the third significant digit of its scale."""
    if not (0 < scale < math.inf and math.isfinite(value)):
        return f"{value:.4g}"
    last_digit = math.floor(math.log10(scale)) - 2
    if -7 <= last_digit <= 4:
        return f"{value:.{max(-last_digit, 0)}f}"
    return f"{value:.{max(math.floor(math.log10(max(abs(value), scale))) - last_digit, 0)}e}"
