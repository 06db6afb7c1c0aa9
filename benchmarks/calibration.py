"""Whether the default sampler's draws and error bars mean what they say.

    python -m benchmarks.calibration

Simulation-based calibration (Talts et al. 2018): for data simulated from the prior of a
hierarchical model, the rank of each true value among the draws must be uniform. The model is
run non-centred and centred.

Coverage: over many seeds, mean ± 2 MCSE must hold the true mean about 95.4% of the time, although
each run chose when to stop.
"""

import argparse

import jax
import numpy as np
from jax.scipy.stats import norm
from scipy import stats

import mcmcjax as mj
from benchmarks.results import markdown

GROUPS, PER_GROUP = 8, 5
SCALES = {"tau": mj.constraints.positive, "sigma": mj.constraints.positive}


def hierarchical(p, y):
    prior = norm.logpdf(p["mu"], 0, 2) + norm.logpdf(p["tau"]) + norm.logpdf(p["z"]).sum()
    prior += norm.logpdf(jax.numpy.log(p["sigma"]), 0, 0.5) - jax.numpy.log(p["sigma"])
    return prior + norm.logpdf(y, p["mu"] + p["tau"] * p["z"], p["sigma"]).sum()


def centred(p, y):
    """The same posterior, where `z` holds the effects themselves."""
    return hierarchical(standardised(p), y) - GROUPS * jax.numpy.log(p["tau"])


def standardised(p):
    return p | {"z": (p["z"] - p["mu"][..., None]) / p["tau"][..., None]}


def watched(p):
    return {"mu": p["mu"], "tau": p["tau"], "sigma": p["sigma"], "z[0]": p["z"][..., 0]}


def calibration(count, form):
    rng, ranks, raised = np.random.default_rng(0), [], 0
    for seed in range(count):
        truth = {
            "mu": rng.normal(0, 2),
            "tau": abs(rng.normal()),
            "sigma": rng.lognormal(0, 0.5),
            "z": rng.normal(size=GROUPS),
        }
        y = rng.normal(truth["mu"] + truth["tau"] * truth["z"], truth["sigma"], (PER_GROUP, GROUPS))
        init = {"mu": 0, "tau": 1, "sigma": 1, "z": np.zeros(GROUPS)}
        try:
            fit = mj.sample(form, init, data=y, constraints=SCALES, seed=seed)
        except mj.SamplingError as error:
            fit, raised = error.fit, raised + 1
        draws = standardised(fit.draws) if form is centred else fit.draws
        ranks.append({n: np.mean(v < watched(truth)[n]) for n, v in watched(draws).items()})
    rows = [
        [name, stats.kstest(shares, "uniform").pvalue, np.mean(np.abs(shares - 0.5) < 0.45)]
        for name in ranks[0]
        for shares in [np.array([rank[name] for rank in ranks])]
    ]
    print(markdown(["Parameter", "Kolmogorov–Smirnov p", "In the central 90%"], rows))
    print(f"{form.__name__}: {raised} of {count} runs raised.\n")


def coverage(count):
    rows = []
    for target in (
        mj.targets.CorrelatedGaussian(5),
        mj.targets.Logistic(5),
        mj.targets.Banana(5, 0.3),
    ):
        z = []
        for seed in range(count):
            summary = mj.sample(target, np.zeros(5), seed=seed).summary()
            z.append((summary["mean"] - target.mean) / summary["mcse"])
        covered = np.mean(np.abs(z) < 2, axis=1)
        rows.append([type(target).__name__, covered.mean(), covered.std() / count**0.5])
    print(markdown(["Target", "Coverage", "Its standard error"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200, help="data sets, and seeds")
    count = parser.parse_args().count
    calibration(count, hierarchical)
    calibration(count, centred)
    coverage(count)


if __name__ == "__main__":
    main()
