"""Convergence diagnostics for arrays with axes (chain, draw, ...).

The estimators are those of Vehtari et al. (2021) and agree with ArviZ, except that a quantity with
a frozen or non-finite chain never scores well: its ESS and MCSE are NaN, and its R-hat is NaN or
infinite. A pytree of arrays gives a pytree of results. All work under `jit` and `vmap`.
"""

from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, namespace
from mcmcjax.core.data import is_number_list
from mcmcjax.diagnostics import estimators
from mcmcjax.diagnostics.quantities import Quantities, as_draws, each_quantity

__all__ = [
    "autocorrelation",
    "converged",
    "ebfmi",
    "ess_bulk",
    "ess_tail",
    "mcse",
    "nested_rhat",
    "rhat",
]

RHAT_LIMIT = 1.01


def converged(draws: PyTree, ess: float = 1000, superchains: Any = None) -> Any:
    """One boolean: whether every quantity has R-hat < 1.01, and a bulk and tail ESS of `ess`.

    Constants are ignored, unless all are. With `superchains`, R-hat is nested. The same label
    for all chains says that they are coupled, as those of `Ensemble` are, and lowers the ESS.
    """

    def of_batch(batch: Quantities) -> list[Array]:
        bulk, tail, rhat = batch.convergence(superchains)
        is_constant = (batch.series == batch.series[:, :1, :1]).all((1, 2)) & batch.is_finite
        return [is_constant, is_constant | ((rhat < RHAT_LIMIT) & (bulk >= ess) & (tail >= ess))]

    leaves = [as_draws(leaf) for leaf in jax.tree.leaves(draws, is_number_list)]
    if not (leaves := [leaf for leaf in leaves if leaf.size]):
        raise ValueError("draws holds no quantity.")
    xp = namespace(leaves)
    each = [each_quantity(of_batch, leaf, superchains).reshape(2, -1) for leaf in leaves]
    is_constant, passes = xp.concatenate(each, axis=1)
    return passes.all() & ~is_constant.all()


def rhat(draws: PyTree) -> Any:
    """Rank-normalised split R-hat: the worse of the bulk and the folded one."""
    return _map(Quantities.rhat, draws)


def nested_rhat(draws: PyTree, superchains: Any) -> Any:
    """Rank-normalised nested R-hat (Margossian et al. 2024), valid down to one draw a chain.

    `superchains` is a label for each chain, or a number of equal, consecutive groups. The chains
    of a superchain must have shared one start.
    """
    return _map(lambda quantities: quantities.nested_rhat(superchains), draws)


def ess_bulk(draws: PyTree) -> Any:
    """The effective sample size of the rank-normalised draws."""
    return _map(Quantities.ess_bulk, draws)


def ess_tail(draws: PyTree) -> Any:
    """The smaller effective sample size of the 5% and 95% quantiles."""
    return _map(Quantities.ess_tail, draws)


def mcse(draws: PyTree) -> Any:
    """The Monte Carlo standard error of the mean."""
    return _map(Quantities.mcse, draws)


def autocorrelation(draws: PyTree) -> Any:
    """Each chain's autocorrelation, with axes (chain, lag, ...). NaN for a frozen chain."""

    def of_leaf(leaf: Any) -> Array:
        xp = namespace(array := as_draws(leaf))
        series = xp.moveaxis(array.astype(float), 1, -1)
        with np.errstate(all="ignore"):
            # Subtracting a draw first makes a frozen chain exactly zero.
            covariance = estimators.autocovariance((series - series[..., :1])[..., None, :])
            return xp.moveaxis(covariance / covariance[..., :1], -1, 1)

    return jax.tree.map(of_leaf, draws, is_leaf=is_number_list)


def ebfmi(energy: Any) -> Array:
    """Each chain's energy Bayesian fraction of missing information. Below 0.3 is poor."""
    energy = as_draws(energy).astype(float)
    energy = energy - energy[:, :1]
    with np.errstate(all="ignore"):
        return ((energy[:, 1:] - energy[:, :-1]) ** 2).mean(1) / energy.var(1, ddof=1)


def _map(statistic: Any, draws: PyTree) -> Any:
    return jax.tree.map(lambda leaf: each_quantity(statistic, leaf), draws, is_leaf=is_number_list)
