"""`mj.sample_many` on data sets of a small regression, beside loops of `sample` and of NumPyro.

    python -m benchmarks.many --sets 100 1000

The data sets are drawn from the prior, so the ranks of the true parameters must be uniform.
Each sampler has a process of its own. "Cold" is its first pass, with compiling, and "warm" a
second pass on new data. "numpyro" reuses one `MCMC` object, which still compiles in every run, and
"numpyro_jit" has the whole run under `jax.jit`.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from jax.scipy.stats import norm
from scipy import stats

import mcmcjax as mj
from benchmarks.results import Results, option_parser

PREDICTORS = 3
INIT = {"beta": np.zeros(PREDICTORS), "sigma": 1.0}
CONSTRAINTS = {"sigma": mj.constraints.positive}


def log_density(p, data):
    log_sigma = jax.numpy.log(p["sigma"])
    prior = norm.logpdf(p["beta"]).sum() + norm.logpdf(log_sigma, 0, 0.5) - log_sigma
    return prior + norm.logpdf(data["y"], data["x"] @ p["beta"], p["sigma"]).sum()


def simulate(seed, count, rows=50):
    """The data sets, and their true parameters with sigma last."""
    rng = np.random.default_rng(seed)
    beta, sigma = rng.normal(size=(count, PREDICTORS)), rng.lognormal(0, 0.5, (count, 1))
    x = rng.normal(size=(count, rows, PREDICTORS))
    y = np.matvec(x, beta) + sigma * rng.normal(size=(count, rows))
    return [{"x": a, "y": b} for a, b in zip(x, y, strict=True)], np.hstack([beta, sigma])


def uniformity(draws, truths):
    """The p-value of the true parameters' ranks, for the worst parameter and with Bonferroni."""
    flat = (np.column_stack([d["beta"].reshape(-1, PREDICTORS), d["sigma"].ravel()]) for d in draws)
    ranks = np.array([(own < truth).mean(0) for own, truth in zip(flat, truths, strict=True)])
    return min(stats.kstest(ranks, "uniform").pvalue.min() * ranks.shape[1], 1.0)


def batched():
    def run(data):
        fits = mj.sample_many(log_density, INIT, data=data, constraints=CONSTRAINTS, seed=0)
        return [fit.draws for fit in fits]

    return run


def looped():
    def one(seed, data):
        return mj.sample(log_density, INIT, data=data, constraints=CONSTRAINTS, seed=seed).draws

    return lambda data: [one(*each) for each in enumerate(data)]


def numpyro_nuts(compiles_once):
    """Its default run: one chain of 1,000 draws after 1,000 of warm-up, with no diagnostics."""
    import numpyro
    from numpyro import distributions, infer

    def model(x, y):
        beta = numpyro.sample("beta", distributions.Normal().expand([PREDICTORS]))
        sigma = numpyro.sample("sigma", distributions.LogNormal(0, 0.5))
        numpyro.sample("y", distributions.Normal(x @ beta, sigma), obs=y)

    def new():
        return infer.MCMC(
            infer.NUTS(model),
            num_warmup=1000,
            num_samples=1000,
            progress_bar=False,
            jit_model_args=True,
        )

    def one(key, data, mcmc):
        mcmc.run(key, **data)
        return mcmc.get_samples()

    numpyro.enable_x64()
    shared, jitted = new(), jax.jit(lambda key, data: one(key, data, new()))
    run = jitted if compiles_once else lambda key, data: one(key, data, shared)
    return lambda data: [jax.device_get(run(jax.random.key(i), d)) for i, d in enumerate(data)]


SAMPLERS = {
    "sample_many": batched,
    "sample": looped,
    "numpyro": lambda: numpyro_nuts(compiles_once=False),
    "numpyro_jit": lambda: numpyro_nuts(compiles_once=True),
}


def measure(sampler, count, passes):
    run, result = SAMPLERS[sampler](), {"outcome": "ok"}
    for seed, name in enumerate(["cold", "warm"][:passes]):
        data, truths = simulate(seed, count)
        start = time.perf_counter()
        draws = run(data)
        result[name] = time.perf_counter() - start
    return result | {"seconds": result["cold"], "uniformity": uniformity(draws, truths)}


def main():
    parser = option_parser(__doc__, "many", samplers=(SAMPLERS, SAMPLERS))
    parser.add_argument("--sets", type=int, nargs="+", default=[100])
    parser.add_argument("--passes", type=int, choices=[1, 2], default=2)
    options = parser.parse_args()
    results = Results(options.output)
    for count in [] if options.report else options.sets:
        for sampler in options.samplers:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(measure, sampler, count, options.passes).result()
            results.add({"sampler": sampler, "sets": count}, result)
    columns = {"Sampler": "sampler", "Data sets": "sets", "Cold, s": "cold", "Warm, s": "warm"}
    print(results.table(columns | {"Ranks, p": "uniformity"}))


if __name__ == "__main__":
    main()
