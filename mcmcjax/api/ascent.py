"""The start of a warm-up without gradients: a search for the peaks, and chains around them."""

from collections.abc import Generator

import numpy as np

from mcmcjax.adaptation.newton import ascend
from mcmcjax.adaptation.window import Phase, typical_drop
from mcmcjax.api.backend import Backend
from mcmcjax.api.progress import Step
from mcmcjax.core.arrays import evenly_spaced, select
from mcmcjax.core.euclidean import Point
from mcmcjax.core.mixture import Mixture
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Tally

MOST_COORDINATES = 100  # a Hessian takes d²/2 evaluations
_MOST_STARTS, _POINTS_BETWEEN_PAUSES = 32, 256


def find_peaks(
    backend: Backend, chains: Chains, limit: float
) -> Generator[Step, None, Mixture | None]:
    """A normal at each peak, the heaviest first. None if there is none within most of `limit`."""
    states = evenly_spaced(chains.states, _MOST_STARTS)
    search = ascend(states.x.astype(float), states.log_density.astype(float))
    try:
        points = next(search)
        while backend.evaluations + len(points) < 0.8 * limit:
            values = []
            for part in np.array_split(points, -(-len(points) // _POINTS_BETWEEN_PAUSES)):
                values += [backend.evaluate(chains, states.layout.unravel(part)).log_density]
                yield Step(Phase.BURN_IN, Tally(), 0, None)
            found = np.concatenate(values, dtype=float)
            points = search.send(np.where(found < np.inf, found, -np.inf))
    except StopIteration as end:
        return end.value if all(np.isfinite(part).all() for part in end.value) else None
    except np.linalg.LinAlgError:
        pass
    return None


def states_around(
    backend: Backend, chains: Chains, peaks: Mixture, rng: np.random.Generator
) -> Point:
    """Draws from each normal in turn, moved in towards its mean until their density is usual."""
    own, layout = np.arange(chains.size) % len(peaks.means), chains.states.layout
    offsets = np.matvec(peaks.factors[own], rng.standard_normal(chains.states.x.shape))
    floor = (peaks.log_masses - peaks.log_determinants)[own] - chains.dimension / 2
    floor -= typical_drop(chains.dimension)
    states, is_open = chains.states, np.ones(chains.size, bool)
    for share in 1, 0.5, 0.2, 0.02, 0:
        x = np.where(is_open[:, None], peaks.means[own] + share * offsets, np.nan)
        tried = backend.evaluate(chains, layout.unravel(x))
        is_usual = is_open & (tried.log_density > floor) & (tried.log_density < np.inf)
        states, is_open = select(is_usual, tried, states), is_open & ~is_usual
    return states
