"""Data simulated from the prior or from the posterior."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.api.describe import listing
from mcmcjax.api.each_draw import each_draw, precision_of, random_words
from mcmcjax.api.generative import GenerativeTarget
from mcmcjax.api.settings import generator
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.data import is_number_list, staged, unpack
from mcmcjax.core.precision import working_precision
from mcmcjax.core.target import Target
from mcmcjax.tracing.advice import explaining

# A run's seed may be given again, and its predictions must not repeat that run's noise.
_PRIOR, _POSTERIOR = 1, 2


def prior_predictive(target: Any, draws: int = 1000, seed: Any = None) -> dict[str, np.ndarray]:
    """Every variable of an imported model drawn from its prior, as arrays (1, draw, ...) by name.

    The observed variables are drawn too, in the shape of their data. Pass the result to
    `fit.to_arviz(prior=...)`.
    """
    if not isinstance(target, GenerativeTarget):
        raise TypeError(
            "prior_predictive takes the result of mj.from_numpyro or mj.from_pymc, got a "
            f"{type(target).__name__}. A log density alone does not say how to draw its data."
        )
    return target.prior(generator(seed, _PRIOR), whole_number("draws", draws, minimum=1))


def posterior_predictive(
    draws: PyTree,
    fitted: Target | None,
    axes: dict[str, Any],
    function: Callable[..., PyTree] | None,
    data: PyTree,
    target: Any,
    seed: Any,
) -> PyTree:
    """What `Fit.predict` gives, for the draws of the target `fitted`, labelled by `axes`."""
    if not (function is None or callable(function)):
        raise TypeError(f"f must be a function of (key, params), got a {type(function).__name__}.")
    if isinstance(function, Target):
        raise TypeError("Pass a model by name: fit.predict(target=...).")
    if not isinstance(target, Target | None):
        raise TypeError(
            "target must be the result of mj.from_numpyro or mj.from_pymc, got a "
            f"{type(target).__name__}."
        )
    if data is not None and (function is None or target is not None):
        raise ValueError(
            "data= is for a function of yours, f(key, params, data). To predict an imported model "
            "at new inputs, import it with them and pass that as target=."
        )
    model, rng = fitted if target is None else target, generator(seed, _POSTERIOR)
    _check_categories(fitted, target)
    with working_precision(precision_of(draws)):
        if isinstance(model, GenerativeTarget) and (function is None or target is not None):
            draws = model.predict(rng, draws, fitted, axes, whole=function is not None)
            if function is None:
                return draws
        if function is None:
            raise ValueError(
                "This fit has no imported model to draw data from. Pass a function "
                "f(key, params) that draws them, or the imported model as target=."
            )
        if data is None and model is not None and _takes_data(function):
            data = model.data
        _check_categories(fitted, holder := Target(function, data))
        return _of_function(function, holder, draws, rng)


def _check_categories(fitted: Target | None, new: Target | None) -> None:
    """Refuse a column whose codes stand for other groups than in the fit."""
    if fitted is None or new is None:
        return
    known = fitted.categories()
    for name, labels in new.categories().items():
        if any(old != label for old, label in zip(known.get(name, ()), labels, strict=False)):
            raise ValueError(
                f"{name} has the categories {listing(labels)}, but had {listing(known[name])} in "
                "the fit, so its codes stand for other groups. Give it the fitted ones with "
                "`.cat.set_categories(fitted_column.cat.categories)`, or drop it if it is not used."
            )


def pointwise(function: Callable[..., PyTree], draws: PyTree, target: Target | None) -> PyTree:
    """A function of the parameters, and of the target's data if it has any, at every draw."""
    with working_precision(precision_of(draws)), explaining("log_likelihood"):
        data = None if target is None else target.data
        return each_draw(lambda data, params: _call(function, data, (params,)), data, draws)


def _of_function(
    function: Callable[..., PyTree], holder: Target, draws: PyTree, rng: np.random.Generator
) -> PyTree:
    if not _accepts(function, 2 if holder.data is None else 3):
        raise TypeError(
            "f must take (key, params, data) when there are data, and (key, params) when there "
            f"are none. Here there are{' none' * (holder.data is None)}."
        )

    def at(data: PyTree, row: tuple[np.ndarray, PyTree]) -> PyTree:
        words, params = row
        key = jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")
        result = _call(function, data, (key, params))
        if not jax.tree.leaves(result):
            raise ValueError("f must return an array, or a pytree of arrays.")
        return result

    words = random_words(rng, jax.tree.leaves(draws)[0].shape[:2])
    with explaining("f"):
        return each_draw(at, holder.data, (words, draws), new=holder)


def _call(function: Callable[..., PyTree], data: PyTree, arguments: tuple[Any, ...]) -> PyTree:
    def call(arguments: tuple[Any, ...]) -> PyTree:
        result = function(*arguments, *(() if data is None else [unpack(data)]))
        return jax.tree.map(jnp.asarray, result, is_leaf=is_number_list)

    return staged(data, call, arguments)


def _takes_data(function: Callable[..., Any]) -> bool:
    """A third argument with a default, as in `lambda key, p, x=x: ...`, is not for the data."""
    names = list(inspect.signature(function).parameters)
    return not _accepts(function, 2) or (names[2:3] == ["data"] and _accepts(function, 3))


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
