"""A start with positive density, for a model whose default start has none."""

import itertools
from collections.abc import Iterable

import jax
import numpy as np

from mcmcjax.api.generative import Values
from mcmcjax.core.arrays import is_continuous
from mcmcjax.interop.evaluation import compiled
from mcmcjax.interop.imported import ImportedTarget

_MOST_CANDIDATES = 500


def with_possible_start(target: ImportedTarget, candidates: Iterable[Values]) -> ImportedTarget:
    """The target with the first start of finite density: its own, or else one of `candidates`.

    If there is none it stays as it is, so that the user's `init` can still be tried.
    """
    log_density = compiled(target.log_density, target.start)
    if np.isfinite(log_density(target.start)):
        return target
    for candidate in itertools.islice(candidates, _MOST_CANDIDATES):
        start = inside(target.constraints, candidate)
        if np.isfinite(log_density(start)):
            return target.replace(start=start)
    return target


def inside(constraints: Values, params: Values) -> Values:
    """Some parameters moved off any boundary, such as the ties of an ordered vector."""
    moved = {}
    for name, value in jax.device_get(params).items():
        if is_continuous(value):
            with np.errstate(all="ignore"):
                u = constraints[name].unconstrain(np.asarray(value, float))
                value = constraints[name].constrain(np.where(np.isfinite(u), u, 0.0))[0]
        moved[name] = np.asarray(value, float if is_continuous(value) else int)
    return {name: moved[name] for name in params}
