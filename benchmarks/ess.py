"""Effective sample size, the smallest of bulk and tail over all quantities, and its rates."""

import numpy as np

import mcmcjax as mj

MOST_JUDGED_CHAINS = 1024


def by_arviz(reported):
    # Imported late: the processes that sample import this module too.
    from arviz_stats.base import array_stats

    axes = {"chain_axis": 0, "draw_axis": 1}
    return _smallest(
        array_stats.ess(draws, **axes, **method)
        for draws in reported.values()
        for method in ({"method": "bulk"}, {"method": "tail", "prob": (0.05, 0.95)})
    )


def by_mcmcjax(reported):
    """The ESS of evenly spaced chains, scaled to all: ranking millions of draws takes minutes."""
    chains = len(next(iter(reported.values())))
    judged = np.arange(0, chains, -(-chains // MOST_JUDGED_CHAINS))
    estimators = mj.diagnostics.ess_bulk, mj.diagnostics.ess_tail
    smallest = _smallest(ess(draws[judged]) for draws in reported.values() for ess in estimators)
    return smallest * chains / len(judged)


def with_rates(result, estimator):
    """A measured run, with its ESS and the rates of its sampling phase in place of its draws."""
    if "reported" not in result:
        return result
    result = dict(result)
    ess = estimator(result.pop("reported"))
    return result | {
        "ess": ess,
        "ess_per_second": ess / result["sampling_seconds"],
        "ess_per_gradient": ess / result["gradients"],
    }


def _smallest(estimates):
    return float(np.min([np.min(estimate) for estimate in estimates]))
