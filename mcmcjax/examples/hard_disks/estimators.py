"""From measurements with axes (replica, measurement) to a pressure, an error bar and a verdict.

Errors come from the spread between replicas. These are independent, so the errors hold however
slowly each one decorrelates.
"""

from typing import NamedTuple

import numpy as np
import scipy.special

import mcmcjax as mj
from mcmcjax.examples.hard_disks.box import DISKS
from mcmcjax.examples.hard_disks.observables import Observables
from mcmcjax.examples.hard_disks.replicas import CYCLES_PER_MEASUREMENT

FALSE_ALARM_RATE = 1e-3
RHAT_LIMIT = 1.05


class Estimate(NamedTuple):
    value: float
    error: float


def mean_of(series: np.ndarray) -> Estimate:
    """The mean over replicas and time, with its standard error."""
    means = series.mean(1)
    return Estimate(means.mean(), means.std(ddof=1) / np.sqrt(len(means)))


def from_pair_counts(measured: Observables) -> Estimate:
    """Z = 1 + 2η g(d₀⁺), as in the paper."""
    return mean_of(measured.contact)


def from_smallest_gaps(measured: Observables, disks: int = DISKS) -> Estimate:
    """Z from the distribution of the smallest compression s that makes an overlap.

    The chance of surviving a compression is a ratio of partition functions, so the hazard of s at
    zero is N(Z − 1). Taking it as 1/mean(s) would be too high by order 1/N, because the pressure
    rises as the box shrinks. So fit a hazard a + bs, for which
    1 = a·E[s] + b·E[s²]/2 and E[s] = a·E[s²]/2 + b·E[s³]/3. The error is a jackknife's.
    """
    moments = np.stack([(measured.smallest_gap**k).mean(1) / k for k in (1, 2, 3)])
    replicas = moments.shape[1]

    def compressibility(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
        return 1 + (third - first * second) / (first * third - second**2) / disks

    without_each = compressibility(*(moments.sum(1, keepdims=True) - moments) / (replicas - 1))
    error = np.sqrt((replicas - 1) * without_each.var())
    return Estimate(float(compressibility(*moments.mean(1))), error)


def rhat_of_order(measured: Observables) -> float:
    """Near 1 if each replica has explored the orientations."""
    return float(mj.diagnostics.rhat(measured.order))


def has_equilibrated(measured: Observables) -> bool:
    """Whether the replicas have forgotten the lattice, and each has explored the orientations.

    R-hat alone would pass replicas that are all stuck near their common start. But the order is the
    slowest quantity in the box, and its mean at equilibrium is known to be zero.
    """
    order, replicas = mean_of(measured.order), len(measured.order)
    allowed = scipy.special.stdtrit(replicas - 1, 1 - FALSE_ALARM_RATE / 2) * order.error
    return bool(abs(order.value) <= allowed and rhat_of_order(measured) < RHAT_LIMIT)


def stays_a_crystal(measured: Observables, cycles: int) -> bool:
    """Whether, even at its present rate of decay, over half the order would outlast `cycles`."""
    earlier, later = np.array_split(measured.order, 2, axis=1)
    decay_per_cycle = (earlier.mean() - later.mean()) / (later.shape[1] * CYCLES_PER_MEASUREMENT)
    return bool(later.mean() - max(decay_per_cycle, 0) * cycles > 0.5)
