"""Consecutive transitions, as the host sees them."""

import operator
from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.core.arrays import take
from mcmcjax.core.kernel import Fault


class Tally(NamedTuple):
    """Totals over every transition, whether it was kept or thinned away."""

    steps: int
    evaluations: int  # per chain, counting the wait for the slowest
    acceptance: np.ndarray  # (chain,)
    faults: np.ndarray  # (Fault,)

    @classmethod
    def none(cls, chains: int) -> Self:
        return cls(0, 0, np.zeros(chains), np.zeros(len(Fault), int))

    def plus(self, other: Self) -> Self:
        return type(self)(*map(operator.add, self, other))


class Stretch(NamedTuple):
    """The kept states and infos, with axes (row, chain, ...), and those before thinning."""

    states: Any
    infos: Any
    tally: Tally
    unthinned: tuple[Any, Any]

    @classmethod
    def of(cls, rows: tuple[Any, Any], evaluations: int, kept: slice) -> Self:
        states, infos = rows
        fault = getattr(infos, "fault", None)
        tally = Tally(
            len(infos.acceptance_rate),
            evaluations,
            infos.acceptance_rate.sum(0, dtype=float),
            np.bincount([0] if fault is None else fault.ravel(), minlength=len(Fault)),
        )
        return cls(*take((states, infos), kept), tally, (states, infos))
