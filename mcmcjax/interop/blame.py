"""Which of a model's variables make its density or its gradient unusable at a point."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.api.describe import listing
from mcmcjax.core.arrays import is_continuous
from mcmcjax.interop.evaluation import compiled

type Named = dict[str, Any]


def blame(terms: Callable[[Named], Named], data: Callable[[Named], Named], params: Named) -> str:
    """Text to append to an error that names the variables at fault. Empty if there are none."""
    values, inputs = compiled(lambda params: (terms(params), data(params)), params)(params)
    faulty = {name: term for name, term in values.items() if not np.isfinite(term).all()}
    if faulty:
        found = [f"{name!r} is {_worst(term)}{_share(term)}" for name, term in faulty.items()]
        verdict = f" The log density of {listing(found)}."
    elif steep := _without_gradient(terms, list(values), params):
        verdict = f" The log density of {listing(list(map(repr, steep)))} has no finite gradient."
    else:
        return ""
    # Masked NaN in the data can cause a NaN density or gradient, but not another variable's -inf.
    suspects_all_data = not faulty or any(np.isnan(term).any() for term in faulty.values())
    spoiled = [
        f"{name!r}{_share(value)}"
        for name, value in inputs.items()
        if (suspects_all_data or name in faulty) and not np.isfinite(value).all()
    ]
    return verdict + (f" There is NaN or infinity in the data {listing(spoiled)}." * bool(spoiled))


def _worst(term: np.ndarray) -> str:
    return "NaN" if np.isnan(term).any() else "+inf" if np.isposinf(term).any() else "-inf"


def _share(values: np.ndarray) -> str:
    count = np.count_nonzero(~np.isfinite(values))
    return f" ({count} of {values.size} values)" if values.size > 1 else ""


def _without_gradient(
    terms: Callable[[Named], Named], names: list[str], params: Named
) -> list[str]:
    """The terms whose gradient is not finite, found by halving, since a model may have many."""
    reals = {name: value for name, value in params.items() if is_continuous(value)}

    def total(reals: Named) -> Any:
        values = terms(params | reals)
        return sum(jnp.sum(values[name], dtype=float) for name in names)

    gradient = compiled(jax.grad(total), reals)(reals)
    if all(np.isfinite(entry).all() for entry in gradient.values()):
        return []
    if len(names) == 1:
        return names
    halves = names[: len(names) // 2], names[len(names) // 2 :]
    return [name for half in halves for name in _without_gradient(terms, half, params)]
