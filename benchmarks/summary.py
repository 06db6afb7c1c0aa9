"""`fit.summary()` beside ArviZ's summary of the same draws.

    python -m benchmarks.summary

The draws are of a normal, by MALA. Each figure is the median of three calls, or of one that takes
over ten seconds.
"""

import statistics
import timeit
import warnings

import arviz_stats
import numpy as np

import mcmcjax as mj
from benchmarks.results import cell, markdown

SHAPES = (4, 1000, 10), (1000, 1000, 100)


def seconds(call):
    first = timeit.timeit(call, number=1)
    return first if first > 10 else statistics.median(timeit.repeat(call, number=1, repeat=3))


def compare(chains, draws, size):
    starts = np.random.default_rng(0).normal(size=(chains, size))
    with warnings.catch_warnings(action="ignore", category=mj.SamplingWarning):
        options = {"kernel": mj.MALA(), "warmup": 0, "draws": draws, "seed": 1}
        fit = mj.sample(lambda x: -(x**2).sum() / 2, starts=starts, **options)
    tree = fit.to_arviz().map_over_datasets(lambda group: group.map(_contiguous))
    ours, theirs = seconds(fit.summary), seconds(lambda: arviz_stats.summary(tree))
    return [f"{chains:,} × {draws:,} × {size}", ours, theirs, f"{cell(theirs / ours)}×"]


def _contiguous(variable):
    """Chain by chain in memory, as most samplers hand their draws to ArviZ."""
    return variable.copy(data=np.ascontiguousarray(variable))


if __name__ == "__main__":
    print(markdown(["Shape", "Seconds", "ArviZ", "Lead"], [compare(*shape) for shape in SHAPES]))
