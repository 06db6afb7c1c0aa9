"""The equation of state, measured at equilibrium or by the paper's short runs."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import mcmcjax as mj
from mcmcjax.examples.hard_disks import box, estimators, inputs
from mcmcjax.examples.hard_disks.observables import Observables
from mcmcjax.examples.hard_disks.replicas import CYCLES_PER_BLOCK, Replicas

PAPERS_BURN_IN, PAPERS_CYCLES = 16, 64
FEWEST_REPLICAS = 8  # with fewer, the error bar is itself too uncertain


@dataclasses.dataclass(frozen=True, eq=False)
class EquationOfState:
    """Arrays shaped like the packing fractions that were given. Prints as a table.

    Attributes:
        packing_fraction: η, the share of the box that the disks cover.
        compressibility: Z = PA/NkT, from pair counts extrapolated to contact.
        error: its standard error.
        gap_compressibility: Z again, from the smallest compression that makes an overlap.
        gap_error: its standard error.
        order: what is left of the lattice's orientation: 1 at the start and 0 at equilibrium.
        rhat: the R-hat of the order, which is the slowest quantity.
        equilibrated: where False, Z may depend on the start, and the errors leave that bias out.
        cycles: how long each replica ran, burn-in included.
        centres: a last configuration, with two more axes (disk, coordinate).
    """

    packing_fraction: np.ndarray
    compressibility: np.ndarray
    error: np.ndarray
    gap_compressibility: np.ndarray
    gap_error: np.ndarray
    order: np.ndarray
    rhat: np.ndarray
    equilibrated: np.ndarray
    cycles: np.ndarray
    centres: np.ndarray

    def __repr__(self) -> str:
        row = "{:6.4f} {:9.4f} ± {:<7.4f} {:9.3f} ± {:<7.3f} {:z6.2f} {:6.2f} {:>12} {:7d}".format
        columns = map(np.ravel, dataclasses.astuple(self)[:-1])
        return "\n".join(
            ["     η    Z from pair counts   Z from least gap   order  R-hat equilibrated  cycles"]
            + [
                row(*values, "yes" if equilibrated else "NO", cycles)
                for *values, equilibrated, cycles in zip(*columns, strict=True)
            ]
        )


def equation_of_state(
    packing_fractions: Any,
    *,
    seed: Any = None,
    replicas: int = 64,
    cycles: int = 2048,
    max_cycles: int = 65536,
) -> EquationOfState:
    """The pressure of 224 hard disks at equilibrium, with error bars.

    The replicas tune their step, burn in for a quarter of `cycles`, and are measured for `cycles`.
    If they have not equilibrated, that counts as burn-in and a run twice as long follows. Where
    `max_cycles` is not enough, a `SamplingWarning` says so, and `equilibrated` is False.

    Args:
        packing_fractions: a number or an array of them, each from 0.0001 to 0.8975.
        seed: an int or a JAX key. None for fresh entropy.
        replicas: the number of independent copies of the box.
        cycles: the length of the first measured run. A cycle tries to move each disk once.
        max_cycles: no further run starts that would take a replica's total beyond this.
    """
    cycles = inputs.whole_number("cycles", cycles, minimum=CYCLES_PER_BLOCK)
    max_cycles = inputs.whole_number("max_cycles", max_cycles, minimum=1)

    def until_equilibrated(copies: Replicas) -> Observables:
        copies.run(cycles // 4)
        measured = copies.run(length := cycles)
        while not estimators.has_equilibrated(measured):
            length, cycles_left = 2 * length, max_cycles - copies.cycles
            if length > cycles_left or estimators.stays_a_crystal(measured, cycles_left):
                break
            measured = copies.run(length)
        return measured

    result = _tabulate(until_equilibrated, packing_fractions, replicas, seed, tune=True)
    if not np.all(result.equilibrated):
        warnings.warn(_not_equilibrated(result), mj.SamplingWarning, stacklevel=2)
    return result


def short_protocol(
    packing_fractions: Any, *, seed: Any = None, replicas: int = 256
) -> EquationOfState:
    """What the runs of 1953 give on average: from the lattice, drop 16 cycles and measure 64.

    This is not the equilibrium pressure, and `equilibrated` shows where it falls short.
    """

    def as_in_the_paper(copies: Replicas) -> Observables:
        copies.run(PAPERS_BURN_IN)
        return copies.run(PAPERS_CYCLES)

    return _tabulate(as_in_the_paper, packing_fractions, replicas, seed, tune=False)


def _tabulate(
    protocol: Callable[[Replicas], Observables], fractions: Any, count: int, seed: Any, tune: bool
) -> EquationOfState:
    fractions = inputs.packing_fractions(fractions, box.DENSEST)
    count = inputs.whole_number("replicas", count, minimum=FEWEST_REPLICAS)
    generators = inputs.generator_from(seed).spawn(fractions.size)

    def row(fraction: float, rng: np.random.Generator) -> tuple[Any, ...]:
        copies = Replicas(fraction, count, seed=rng, tune=tune)
        measured = protocol(copies)
        return (
            fraction,
            *estimators.from_pair_counts(measured),
            *estimators.from_smallest_gaps(measured),
            measured.order.mean(),
            estimators.rhat_of_order(measured),
            estimators.has_equilibrated(measured),
            copies.cycles,
            copies.centres[0],
        )

    columns = map(np.array, zip(*map(row, fractions.flat, generators), strict=True))
    return EquationOfState(*(c.reshape(fractions.shape + c.shape[1:])[()] for c in columns))


def _not_equilibrated(result: EquationOfState) -> str:
    failed = ~np.ravel(result.equilibrated)
    columns = result.packing_fraction, result.cycles, result.order, result.rhat
    case = "{:.4g} (after {} cycles: order {:z.3f}, R-hat {:.2f})".format
    cases = ", ".join(map(case, *(np.ravel(column)[failed] for column in columns)))
    return (
        f"Not equilibrated at packing fraction {cases}. The order must be 0 within its error, and "
        f"its R-hat below {estimators.RHAT_LIMIT}. The pressure may still depend on the starting "
        "lattice, and its error bar leaves that out. Raise max_cycles, unless the order stays "
        "high: then the disks are a crystal, and this is the pressure of that crystal."
    )
