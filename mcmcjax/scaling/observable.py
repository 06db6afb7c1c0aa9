"""The quantity whose mixing is measured: the position, or a function of it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import iqr

from mcmcjax.core.arrays import Array, PyTree
from mcmcjax.core.data import is_number_list
from mcmcjax.core.layout import Layout
from mcmcjax.core.precision import working_precision
from mcmcjax.core.target import Target
from mcmcjax.scaling.ensemble import Ensemble, exact_draws
from mcmcjax.tracing.advice import explaining
from mcmcjax.tracing.program import Program

LOG_DENSITY = "log_density"
_NUMBERS_AT_ONCE = 2**20
_DRAWN_NUMBERS, _DRAWS = 2**22, (2**10, 2**16)


class Observable(NamedTuple):
    """A flat vector of features, with its moments in equilibrium.

    program: from a position to the features, or None where they are the position.
    spreads: estimates of the total variance, from independent shares of the draws.
    """

    program: Program | None
    mean: np.ndarray
    variance: np.ndarray
    spreads: np.ndarray
    has_variance: bool = True

    @classmethod
    def of_position(cls, density: Any, draws: np.ndarray, shares: int) -> Self:
        """With the target's own variance, if it knows it."""
        known = getattr(density, "variance", None)
        if known is None or callable(known):
            return cls._estimated(None, [draws], shares)
        if not (has_variance := bool(np.isfinite(known).all())):
            # Heavy tails have no variance. That of a normal with the same quartiles stands in.
            known = iqr(draws, scale="normal") ** 2
        variance = np.broadcast_to(known, draws.shape[1:])
        return cls(None, draws.mean(0), variance, np.full(shares, variance.sum()), has_variance)

    @classmethod
    def of_function(
        cls, function: Any, ensemble: Ensemble, draws: Iterable[np.ndarray], shares: int
    ) -> Self:
        """`draws` come in batches, flat."""

        def features(target: Target, position: PyTree) -> Array:
            of_x = getattr(jnp, function, None) if isinstance(function, str) else function
            values = target(position) if of_x is None else of_x(target.constrain(position))
            values = jax.tree.map(jnp.asarray, values, is_leaf=is_number_list)
            if not Layout.of(values).size or any(map(jnp.iscomplexobj, jax.tree.leaves(values))):
                raise ValueError("observable must return one or more real numbers.")
            return Layout.of(values).ravel(values).astype(ensemble.dtype)

        with explaining("observable"), working_precision(ensemble.dtype):
            program = Program.of(features, ensemble.target, ensemble.position)
            positions = (ensemble.layout.unravel(x.astype(ensemble.dtype)) for x in draws)
            found = cls._estimated(program, map(program.each, positions), shares)
        if not 0 < found.variance.sum() < np.inf:
            raise ValueError("observable must be finite and vary over the draws from the target.")
        return found

    @classmethod
    def _estimated(cls, program: Program | None, batches: Iterable[Any], shares: int) -> Self:
        values = np.concatenate(list(batches), dtype=float)
        mean = values.mean(0)
        squares = (values - mean) ** 2 * (len(values) / (len(values) - 1))
        spreads = [share.mean() for share in np.array_split(squares.sum(1), shares)]
        return cls(program, mean, squares.mean(0), np.array(spreads))


def check_observable(observable: Any) -> None:
    function = getattr(jnp, observable, observable) if isinstance(observable, str) else observable
    if not (function is None or callable(function) or str(function) == LOG_DENSITY):
        raise TypeError(
            "observable must be a function of x, such as lambda x: x**2, or the name of one in "
            f'jax.numpy, or "{LOG_DENSITY}". Got {observable!r}.'
        )


def observable_name(observable: Any) -> str | None:
    if observable is None or isinstance(observable, str):
        return observable
    name = getattr(observable, "__name__", type(observable).__name__)
    return "a function of x" if name == "<lambda>" else name


def more_draws(
    density: Any, layout: Layout, least: int, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Batches of exact draws, enough of them to find an observable's moments."""
    count = max(least, int(np.clip(_DRAWN_NUMBERS // layout.size, *_DRAWS)))
    size = int(np.clip(_NUMBERS_AT_ONCE // layout.size, 1, count))
    for _ in range(0, min(count, max(least, 16 * _DRAWN_NUMBERS // layout.size)), size):
        yield np.asarray(layout.ravel(exact_draws(density, size, generator)))
