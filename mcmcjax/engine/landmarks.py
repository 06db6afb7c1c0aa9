"""The points of a block that a normal would least explain, which stay on record."""

from typing import NamedTuple, Self

import numpy as np

from mcmcjax.core.arrays import LARGEST, Array, namespace
from mcmcjax.core.kernel import Fault
from mcmcjax.core.preconditioner import Preconditioner
from mcmcjax.engine.evidence import Block

# A point is of no account if even a generous volume leaves it this far short of the usual log mass.
NEGLIGIBLE = 12.0
_FAR_POINTS, _HIGH_POINTS, _DIVERGENCES, _ODD_SLOPES = 6, 2, 3, 2


class Landmarks(NamedTuple):
    """Flat positions, and their log densities. NaN marks a point to climb from in any case."""

    x: Array
    log_density: Array

    @classmethod
    def of(cls, block: Block, covariance: Preconditioner) -> Self:
        """Of some chains, the point furthest above a normal's density. Of a few, the highest."""
        xp, states = namespace(block), block.rows.states
        last = states.x[block.steps - 1]
        z = covariance.inverse(states.x - last.mean(0))
        squares = (z**2).sum(-1)
        log_density = xp.where(block.filled, xp.fmax(states.log_density, -LARGEST), -LARGEST)
        mass = log_mass_bound(log_density, squares, last.shape[1])
        counts = mass > xp.median(mass[block.steps - 1]) - NEGLIGIBLE
        surprise = xp.where(counts, log_density + squares / 2, -LARGEST)

        pairs = zip(
            best_of_each(surprise, _FAR_POINTS),
            best_of_each(log_density, _HIGH_POINTS),
            strict=True,
        )
        index = tuple(map(xp.concatenate, pairs))
        visited = cls(states.x[index], log_density[index])
        if states.gradient is not None:
            is_odd = counts & has_odd_slope(z, covariance.pull(states.gradient))
            visited = visited.plus(cls(states.x, log_density).marked(is_odd, surprise))
        if (proposals := block.rows.proposals()) is None:
            return visited
        # A divergence after a short way is the sign of a narrow peak that no chain could enter.
        has_diverged = block.faults() == int(Fault.ENERGY_ERROR)
        distances = (covariance.inverse(proposals.x - states.x) ** 2).sum(-1)
        index = best_of_each(
            xp.where(has_diverged, xp.fmax(-distances, -LARGEST / 2), -LARGEST), _DIVERGENCES
        )
        x = xp.where(has_diverged[index][:, None], proposals.x[index], states.x[index])
        return visited.plus(cls(x, xp.where(has_diverged[index], np.nan, log_density[index])))

    def marked(self, is_odd: Array, scores: Array) -> Self:
        """Of a block's points, a few odd ones to climb from. Others make up the count."""
        xp = namespace(self)
        index = best_of_each(xp.where(is_odd, scores, -np.inf), _ODD_SLOPES)
        return type(self)(self.x[index], xp.where(is_odd[index], np.nan, self.log_density[index]))

    def plus(self, other: Self) -> Self:
        return type(self)(*map(namespace(self).concatenate, zip(self, other, strict=True)))


def has_odd_slope(z: Array, gradient: Array) -> Array:
    """Whether a whitened gradient is far too steep, or leads away from a centre that is far off.

    At the rim of another mode the slope shows it before the height does. The peak of a unimodal
    law lies within √3 sd of its mean.
    """
    squares = (z**2).sum(-1)
    is_steep = (gradient**2).sum(-1) > 9 * (squares + z.shape[-1])
    return is_steep | (((z * gradient).sum(-1) > 0) & (squares > 3 + z.shape[-1]))


def best_of_each(scores: Array, count: int) -> tuple[Array, Array]:
    """The rows and chains of the highest scores, with at most one from each chain."""
    chains = namespace(scores).argsort(-scores.max(0))[:count]
    return scores.argmax(0)[chains], chains


def log_mass_bound(log_density: Array, squares: Array, dimension: int) -> Array:
    """The log mass, if the density were this high all round at a point's whitened distance."""
    xp = namespace(log_density, squares)
    return log_density + dimension / 2 * xp.log(xp.maximum(squares, dimension))
