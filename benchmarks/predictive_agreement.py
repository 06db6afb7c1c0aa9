"""Predictions, pointwise likelihoods and LOO beside those of NumPyro and PyMC themselves.

    python -m benchmarks.predictive_agreement [--draws 500]

Each library samples the model itself, with four chains of NUTS, and predicts from its own draws.
`Prior` and `Posterior` are the largest gaps, in standard errors, in any observation's predictive
probability of lying below each quartile. `LOO` is the gap in elpd, in the standard errors that
importance sampling has. `Likelihood` is the largest difference from the library's pointwise log
likelihood at our draws.
"""

import warnings

import arviz_base
import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm

import mcmcjax as mj
from benchmarks.imported import BUILDERS
from benchmarks.results import Results, option_parser

MODELS = ["logistic", "batting", "ordinal", "robust_regression", "multilevel", "survival"]
CHAINS, PRIOR_DRAWS = 4, 2000


def of_numpyro(build, draws):
    model, *data = build(numpyro, dist, np.random.default_rng(0))
    target = mj.from_numpyro(model, *data)
    fit, (name,) = mj.sample(target, seed=0, progress=False), target.observed
    keys = jax.random.split(jax.random.key(0), 3)
    with jax.enable_x64(True):
        kernel = numpyro.infer.NUTS(model)
        options = {"num_chains": CHAINS, "chain_method": "vectorized", "progress_bar": False}
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=draws, **options)
        mcmc.run(keys[0], *data)
        own = mcmc.get_samples(group_by_chain=True)
        free = numpyro.handlers.uncondition(model)
        prior = numpyro.infer.Predictive(free, num_samples=PRIOR_DRAWS)(keys[1], *data)
        posterior = numpyro.infer.Predictive(free, own, batch_ndims=2)(keys[2], *data)
        scores = [
            numpyro.infer.log_likelihood(model, each, *data, batch_ndims=2)[name]
            for each in (own, fit.draws)
        ]
    return fit, name, prior[name][None], posterior[name], *scores


def of_pymc(build, draws):
    with pm.Model():
        build(pm, np.random.default_rng(0))
        target = mj.from_pymc()
        fit, (name,) = mj.sample(target, seed=0, progress=False), target.observed
        options = {"random_seed": 0, "progressbar": False}
        own = pm.sample(draws, tune=500, chains=CHAINS, cores=1, nuts_sampler="pymc", **options)
        prior = pm.sample_prior_predictive(PRIOR_DRAWS, random_seed=1)["prior_predictive"]
        posterior = pm.sample_posterior_predictive(own, **options)["posterior_predictive"]
        scores = [
            pm.compute_log_likelihood(each, extend_inferencedata=False, progressbar=False)[name]
            for each in (own, fit.to_arviz(log_likelihood=False))
        ]
    return fit, name, prior[name], posterior[name], *scores


def largest_gap(ours, theirs):
    """Probabilities have errors even where the predictions have no mean."""
    quartiles = np.quantile(theirs, [0.25, 0.5, 0.75], axis=(0, 1), method="lower")
    below = [(draws[:, :, None] <= quartiles).astype(float) for draws in (ours, theirs)]
    means = [each.mean((0, 1)) for each in below]
    is_common = np.abs(means[0] + means[1] - 1) < 0.98
    errors = [mj.diagnostics.mcse(each[:, :, is_common]) for each in below]
    gaps = np.abs(means[0] - means[1])[is_common] / np.hypot(*errors)
    return float(gaps.max()), gaps.size


def loo(tree):
    """The elpd, and its error from that of the sum of each draw's normalised weights."""
    (scores,) = tree["log_likelihood"].values()
    weights = (
        np.exp(scores.min(("chain", "draw")) - scores).transpose("chain", "draw", ...).to_numpy()
    )
    totals = (weights / weights.mean((0, 1))).sum(-1)
    return float(arviz_stats.loo(tree).elpd), float(mj.diagnostics.mcse(totals))


def measure(model, draws):
    library, build = BUILDERS[model]
    fit, name, *arrays = (of_numpyro if library == "numpyro" else of_pymc)(build, draws)
    prior, posterior, scores, scores_at_ours = map(np.asarray, arrays)
    tree = fit.to_arviz()
    groups = {"posterior": {"total": scores.sum(-1)}, "log_likelihood": {name: scores}}
    (ours, our_error), (theirs, their_error) = loo(tree), loo(arviz_base.from_dict(groups))
    gap, count = largest_gap(fit.predict(seed=0)[name], posterior)
    return {
        "outcome": "done",
        "library": library,
        "prior": largest_gap(mj.prior_predictive(fit.target, PRIOR_DRAWS, 0)[name], prior)[0],
        "posterior": gap,
        "comparisons": count,
        "likelihood": float(np.abs(tree["log_likelihood"][name].to_numpy() - scores_at_ours).max()),
        "elpd": f"{ours:.2f}, {theirs:.2f}",
        "loo": float(abs(ours - theirs) / np.hypot(our_error, their_error)),
    }


def main():
    parser = option_parser(__doc__, "predictive_agreement", models=(MODELS, MODELS))
    parser.add_argument("--draws", type=int, default=500, help="of each of the library's chains")
    options = parser.parse_args()
    results = Results(options.output)
    # A model with a parameter for each observation has high Pareto shapes in either library.
    warnings.filterwarnings("ignore", "Estimated shape parameter")
    for model in [] if options.report else options.models:
        results.add({"model": model}, measure(model, options.draws))
    fields = "library", "model", "comparisons", "prior", "posterior", "likelihood", "elpd", "loo"
    print(results.table({field.capitalize(): field for field in fields}))


if __name__ == "__main__":
    main()
