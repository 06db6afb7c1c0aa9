"""The table of estimates and diagnostics for each scalar quantity."""

import collections
import dataclasses
import difflib
import html
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from mcmcjax.api.describe import listing
from mcmcjax.core import extras

COLUMNS = ("mean", "sd", "q5", "q50", "q95", "mcse", "ess_bulk", "ess_tail", "rhat")
_MOST_PRINTED_ROWS, _MOST_CHOSEN_ROWS = 60, 1000
_LEAST_ROWS_OF_AN_ARRAY = 2


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """One row for each scalar quantity. `summary["rhat"]` is a column, in the order of `names`."""

    names: list[str]
    columns: dict[str, np.ndarray]
    notes: tuple[str, ...] = ()
    variables: list[str] | None = None  # that each row belongs to
    is_chosen: bool = False  # whether the rows were asked for by name

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]

    def row(self, name: str) -> dict[str, float]:
        """The figures of one quantity, such as "beta[0]"."""
        if name not in self.names:
            raise ValueError(_no_such(name, self.names))
        index = self.names.index(name)
        return {column: float(values[index]) for column, values in self.columns.items()}

    def to_pandas(self) -> Any:
        """The table as a data frame, indexed by name."""
        return extras.require("pandas", extra="arviz").DataFrame(self.columns, index=self.names)

    def __repr__(self) -> str:
        return self.table(self._most_rows)

    def table(self, most_rows: int | None = None) -> str:
        """The table as text. To meet a limit, long arrays keep only their worst rows."""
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

        (heading, *rows), notes = self._shown(self._most_rows)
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
            shown, shortened = self._worst_of_each(most_rows)
            if shortened:
                notes.insert(
                    0,
                    f"Only the worst rows of {listing(shortened)} are shown. For the other "
                    f"{len(self.names) - len(shown)}: fit.summary(names) or summary.table().",
                )
        rows = [["", *COLUMNS], *map(self._cells, shown.tolist())]
        if np.isnan(self["q50"]).all():
            rows = [[*row[:3], *row[6:]] for row in rows]
        return rows, notes

    @property
    def _most_rows(self) -> int:
        return _MOST_CHOSEN_ROWS if self.is_chosen else _MOST_PRINTED_ROWS

    def _worst_of_each(self, most_rows: int) -> tuple[np.ndarray, list[str]]:
        """The rows that fit when all variables share the room, and the variables that lose some."""
        rows_of = collections.defaultdict(list)
        for row, variable in enumerate(self.variables or self.names):
            rows_of[variable].append(row)
        sizes = np.array(list(map(len, rows_of.values())))
        limits = range(_LEAST_ROWS_OF_AN_ARRAY, most_rows + 1)
        fitting = (limit for limit in limits if np.minimum(sizes, limit).sum() <= most_rows)
        limit, badness = max(fitting, default=_LEAST_ROWS_OF_AN_ARRAY), self.badness()
        shown = [
            np.array(rows)[np.argsort(-badness[rows], kind="stable")[:limit]]
            for rows in rows_of.values()
        ]
        shortened = [
            f"{name} ({limit} of {len(rows)})"
            for name, rows in rows_of.items()
            if len(rows) > limit
        ]
        return np.sort(np.concatenate(shown)), shortened

    def badness(self) -> np.ndarray:
        """How far each row is from converging: 1 at an R-hat of 1.01, or at an ESS of 400."""
        with np.errstate(all="ignore"):
            scarcity = 400 / np.fmin(self["ess_bulk"], self["ess_tail"])
        badness = np.nan_to_num(np.fmax((self["rhat"] - 1) / 0.01, scarcity), nan=0.0)
        return np.where(np.isfinite(self["mean"]), badness, np.inf)

    def _cells(self, index: int) -> list[str]:
        *estimates, mcse, bulk, tail, rhat = (self[column][index] for column in COLUMNS)
        return [
            self.names[index],
            *(_rounded(value, scale=self["sd"][index]) for value in estimates),
            _rounded(mcse, scale=10 * mcse),
            *(f"{bulk:.0f}", f"{tail:.0f}", f"{rhat:.3f}"),
        ]


def chosen_rows(labels: list[str], variables: list[str], names: Iterable[str] | str) -> np.ndarray:
    """The indices of the rows that some names stand for, in the order of the names."""
    if not isinstance(names, Iterable):
        raise TypeError(f'names must be a name such as "beta", or a list of them, got {names!r}.')
    known = collections.defaultdict(list)
    for row, (label, variable) in enumerate(zip(labels, variables, strict=True)):
        branches = (variable[:end] for end, letter in enumerate(variable) if letter == ".")
        for name in {label, label.replace(", ", ","), variable, *branches}:
            known[name].append(row)
    rows: list[int] = []
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f'names must be text such as "beta" or "beta[0]", got {name!r}.')
        if name not in known and (own := known.get(name.partition("[")[0])):
            first, last = labels[own[0]], labels[own[-1]]
            raise ValueError(f"{name!r} is not in the summary. Those rows are {first} to {last}.")
        if name not in known:
            raise ValueError(_no_such(name, list(dict.fromkeys(variables))))
        rows += known[name]
    if not rows:
        raise ValueError("names is empty. Leave it out for every variable.")
    return np.array(list(dict.fromkeys(rows)))


def _no_such(name: str, names: list[str]) -> str:
    close = "".join(
        f" Is {near!r} meant?" for near in difflib.get_close_matches(str(name), names, 1)
    )
    return f"{name!r} is not in the summary, which has {listing(names, most=20)}.{close}"


def _rounded(value: float, scale: float) -> str:
    """The value to the third significant digit of its scale."""
    if not (0 < scale < math.inf and math.isfinite(value)):
        return f"{value:.4g}"
    last_digit = math.floor(math.log10(scale)) - 2
    if -7 <= last_digit <= 4:
        return f"{value:.{max(-last_digit, 0)}f}"
    return f"{value:.{max(math.floor(math.log10(max(abs(value), scale))) - last_digit, 0)}e}"
