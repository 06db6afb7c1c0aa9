"""`fit.predict` and `fit.to_arviz` beside NumPyro's `Predictive` and `log_likelihood`.

    python -m benchmarks.predictive [--rows 1000 1000000]

The model is a normal regression on five inputs. Both libraries get the same draws, as many as make
2²⁶ values but at most 4,000, and both results end as NumPy arrays. `first` is a call with JAX's
caches cleared, and `again` the best of two more. NumPyro gets the better of `parallel=True` and
`parallel=False`. Its `log_likelihood` gives only the array, and `to_arviz` the whole tree.
"""

import dataclasses
import functools
import time

import arviz_base  # noqa: F401 (Importing it is off the clock.)
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import Predictive, log_likelihood

import mcmcjax as mj
from benchmarks.results import Results, option_parser
from mcmcjax.core.arrays import cast_floats, take

CHAINS, MOST_DRAWS, MOST_VALUES = 16, 4000, 1 << 26
COLUMNS = {
    "Call": "call",
    "Rows": "rows",
    "Draws": "draws",
    "Precision": "dtype",
    "Ours, first": "ours_first",
    "NumPyro, first": "theirs_first",
    "Ours, again": "ours_again",
    "NumPyro, again": "theirs_again",
}


def regression(x, y=None):
    slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([x.shape[1]]))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(x @ slopes, noise), obs=y)


def data(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    return x, rng.normal(x @ np.arange(5) / 5)


def seconds(call):
    """Of the first call, and of the quickest after it."""
    jax.clear_caches()
    times = []
    for _ in range(3):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return times[0], min(times[1:])


def theirs(call, draws, x, y, parallel):
    if call == "predict":
        predictive = Predictive(regression, draws, batch_ndims=2, parallel=parallel)
        return np.asarray(predictive(jax.random.key(0), x)["y"])
    return np.asarray(
        log_likelihood(regression, draws, x, y, batch_ndims=2, parallel=parallel)["y"]
    )


def measure(fit, call, rows, dtype):
    x, y = data(rows)
    length = max(min(MOST_DRAWS, MOST_VALUES // rows) // CHAINS, 1)
    draws, stats = take((cast_floats(fit.draws, dtype), fit.stats), np.s_[:, :length])
    # Sampling a million rows is not what is timed, so the draws come from a smaller fit.
    target = mj.from_numpyro(regression, x, y)
    fit = dataclasses.replace(fit, draws=draws, stats=stats, target=target)
    ours = seconds(getattr(fit, call))
    with jax.enable_x64(dtype == "float64"):
        modes = [seconds(functools.partial(theirs, call, draws, x, y, p)) for p in (False, True)]
    times = zip(
        list(COLUMNS.values())[4:], np.column_stack([ours, np.min(modes, 0)]).ravel(), strict=True
    )
    return {"outcome": "ok", "draws": CHAINS * length, **{key: float(t) for key, t in times}}


def main():
    calls, dtypes = ["predict", "to_arviz"], ["float64", "float32"]
    parser = option_parser(__doc__, "predictive", calls=(calls, calls), dtypes=(dtypes, dtypes))
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 1_000_000])
    options = parser.parse_args()
    results = Results(options.output)
    if not options.report:
        target = mj.from_numpyro(regression, *data(1000))
        fit = mj.sample(target, chains=CHAINS, draws=MOST_DRAWS // CHAINS, seed=0)
        for rows in options.rows:
            for call in options.calls:
                for dtype in options.dtypes:
                    case = {"call": call, "rows": rows, "dtype": dtype}
                    results.add(case, measure(fit, **case))
    print(results.table(COLUMNS))


if __name__ == "__main__":
    main()
