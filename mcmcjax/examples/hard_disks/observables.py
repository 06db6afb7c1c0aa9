"""What is measured on one configuration.

The gap of two disks is s = r²/d₀² − 1, the share by which the box must shrink for them to touch.
The compressibility Z = PA/NkT is 1 + n(0)/N, where n(s) is the number of pairs per unit of gap.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from mcmcjax.examples.hard_disks import box

# The least-squares polynomial through n(s), read at s = 0, is a sum of these weights over pairs.
_DEGREE = 5  # a cubic's bias, about −0.2% of Z, is larger than the error bar
_WEIGHTS = scipy.linalg.invhilbert(_DEGREE + 1)[0, ::-1].astype(np.float32)
_WIDEST_WINDOW = 1.0  # n(s) is not smooth at the second neighbours, from s = 2 on
_NEIGHBOURHOOD = 1.35 * box.SPACING  # between the lattice's first and second neighbours
_BONDS_PER_DISK = 3
_SHIFTS_PER_PASS = 3


class Observables(NamedTuple):
    """Three numbers for a configuration, or arrays of them.

    Attributes:
        contact: Z from the pair counts, extrapolated to contact. Its mean estimates Z.
        smallest_gap: the least compression that would make an overlap.
        order: the sum of cos 6θ over neighbours, scaled to 1 on the starting lattice. A quarter
            turn of the box flips its sign, so its mean at equilibrium is 0 at any density.
    """

    contact: Any
    smallest_gap: Any
    order: Any


def measure(centres: jax.Array, diameter: Any) -> Observables:
    """The `Observables` of one configuration with axes (disk, coordinate)."""
    disks = len(centres)
    # The fit's window is the gap between lattice neighbours, the scale on which n(s) varies.
    window = jnp.minimum((box.SPACING / diameter) ** 2 - 1, _WIDEST_WINDOW).astype(jnp.float32)
    per_contact, per_window = 1 / box.squared_length(diameter), 1 / window
    x, y = box.to_fixed_point(centres).T
    ring_x, ring_y = jnp.tile(x, 2), jnp.tile(y, 2)

    def pairs(shift: Any) -> Observables:
        """Pair each disk with the one `shift` places on, which vectorises and needs no N² array."""
        dx = box.offset(x, jax.lax.dynamic_slice_in_dim(ring_x, shift, disks))
        dy = box.offset(y, jax.lax.dynamic_slice_in_dim(ring_y, shift, disks))
        squared = dx**2 + dy**2
        gap, cos_2θ = squared * per_contact - 1, (dx**2 - dy**2) / squared
        weight = functools.reduce(lambda total, term: total * (gap * per_window) + term, _WEIGHTS)
        is_neighbour = squared < box.squared_length(_NEIGHBOURHOOD)
        cos_6θ = cos_2θ * (4 * cos_2θ**2 - 3)
        return Observables(
            jnp.where(gap < window, weight, 0), gap, jnp.where(is_neighbour, cos_6θ, 0)
        )

    def one_pass(totals: Observables, shifts: Any) -> tuple[Observables, None]:
        return functools.reduce(_combine, map(pairs, shifts), totals), None

    # Halfway round the ring, each pair turns up twice.
    halfway, share = pairs(disks // 2), 1 if disks % 2 else 0.5
    first = halfway._replace(contact=share * halfway.contact, order=share * halfway.order)
    shifts = np.arange(1, disks // 2, dtype=np.uint32)
    totals, _ = jax.lax.scan(
        one_pass, first, shifts.reshape(-1, math.gcd(len(shifts), _SHIFTS_PER_PASS))
    )
    return Observables(
        contact=1 + totals.contact.mean() / window,
        smallest_gap=totals.smallest_gap.min(),
        order=totals.order.mean() / _BONDS_PER_DISK,
    )


def _combine(a: Observables, b: Observables) -> Observables:
    # A comparison is faster than `minimum`, which must look out for NaN.
    smaller = jnp.where(a.smallest_gap < b.smallest_gap, a.smallest_gap, b.smallest_gap)
    return Observables(a.contact + b.contact, smaller, a.order + b.order)
