"""Consecutive transitions, as the host sees them."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.core.kernel import Fault
from mcmcjax.sampling.describe import take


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
        return type(self)(*(a + b for a, b in zip(self, other, strict=True)))


class Stretch(NamedTuple):
    """The kept states and infos, with axes (row, chain, ...), and those before thinning."""

    states: Any
    infos: Any
    tally: Tally
    unthinned: tuple[Any, Any]

    @classmethod
    def of(cls, states: Any, infos: Any, kept: slice) -> Self:
        steps = len(infos.acceptance_rate)
        n_steps, fault = getattr(infos, "n_steps", None), getattr(infos, "fault", None)
        tally = Tally(
            steps,
            steps if n_steps is None else int(n_steps.max(1).sum()),
            infos.acceptance_rate.sum(0, dtype=float),
            np.bincount([0] if fault is None else fault.ravel(), minlength=len(Fault)),
        )
        return cls(*take((states, infos), kept), tally, (states, infos))


def concatenate(parts: list[Any], axis: int) -> Any:
    """Pytrees of one structure, joined leaf by leaf."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *parts)
