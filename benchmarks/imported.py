"""Models imported from NumPyro and PyMC, beside each library's own default sampler.

    python -m benchmarks.imported

Each run has a fresh process. The clock covers building the model, importing it, compiling, warm-up
and sampling. Python's imports and the start of JAX's backend are off it. ArviZ judges the ESS: the
smallest of bulk and tail over all latent and deterministic quantities that vary.

`reference` is a long run of the library's sampler. It gives the means and standard deviations to
agree with, and the ESS of one draw. `library` is then timed for just the draws that ESS 1,000 needs
at that rate, which a user would not know beforehand, and with PyTensor's disk cache already holding
the model. Ours is the default call, which has no such cache and finds its own length.

PyMC's sampler is nutpie, so it runs under the Python 3.14 that NUTPIE_PYTHON names: see
benchmarks/worker.py. That imports this module too, and cannot import mcmcjax.
"""

import functools
import importlib
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from benchmarks.worker import NutpieProcess, in_fresh_process, nutpie_version

OURS = "mcmcjax"
TARGET_ESS = 1000
REFERENCE_CHAINS, REFERENCE_DRAWS = 4, 2500
AGREEMENT = 5  # standard errors
RUNS = ["reference", "library", OURS]


def schools(numpyro, dist, rng):
    """Rubin's (1981) eight schools, non-centred by a handler."""

    def model(effects, errors):
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        spread = numpyro.sample("spread", dist.HalfCauchy(5))
        with numpyro.plate("school", len(effects)):
            true = numpyro.sample("true", dist.Normal(mean, spread))
            numpyro.sample("effects", dist.Normal(true, errors), obs=effects)

    config = {"true": numpyro.infer.reparam.LocScaleReparam(0)}
    table = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    return numpyro.handlers.reparam(model, config), *table


def logistic(numpyro, dist, rng):
    def model(x, y):
        intercept = numpyro.sample("intercept", dist.Normal(0, 5))
        slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([x.shape[1]]))
        numpyro.sample("y", dist.Bernoulli(logits=intercept + x @ slopes), obs=y)

    x = rng.normal(size=(1000, 10)) + rng.normal(size=(1000, 1))
    return model, x, rng.binomial(1, expit(x @ rng.normal(0, 0.5, 10) - 1))


def batting(numpyro, dist, rng):
    def model(tries, hits):
        average = numpyro.sample("average", dist.Uniform(0, 1))
        weight = numpyro.sample("weight", dist.Gamma(2, 0.05))
        with numpyro.plate("player", len(hits)):
            skill = numpyro.sample("skill", dist.Beta(average * weight, (1 - average) * weight))
            numpyro.sample("hits", dist.Binomial(tries, skill), obs=hits)

    tries = rng.integers(40, 200, 30)
    return model, tries, rng.binomial(tries, rng.beta(8, 22, 30))


def gaussian_process(numpyro, dist, rng):
    def model(x, y):
        height, length, noise = (
            numpyro.sample(name, dist.LogNormal(0, 1)) for name in ("height", "length", "noise")
        )
        kernel = height**2 * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2)
        covariance = kernel + (noise**2 + 1e-4) * jnp.eye(len(x))
        numpyro.sample("y", dist.MultivariateNormal(0, covariance), obs=y)

    x = np.linspace(-3, 3, 30)
    return model, x, np.sin(2 * x) + rng.normal(0, 0.3, 30)


def ordinal(numpyro, dist, rng):
    def model(x, y):
        slope = numpyro.sample("slope", dist.Normal(0, 2))
        prior = dist.Normal(0, 2).expand([3])
        cuts = numpyro.sample(
            "cuts", dist.TransformedDistribution(prior, dist.transforms.OrderedTransform())
        )
        numpyro.sample("y", dist.OrderedLogistic(slope * x, cuts), obs=y)

    x = rng.normal(size=200)
    return model, x, np.digitize(x + rng.logistic(size=200), [-1, 0.5, 2])


def autoregression(numpyro, dist, rng):
    from numpyro.contrib.control_flow import scan

    def model(y):
        drift = numpyro.sample("drift", dist.Normal(0, 1))
        weights = numpyro.sample("weights", dist.Normal(0, 1).expand([2]))
        noise = numpyro.sample("noise", dist.HalfNormal(1))

        def step(past, now):
            mean = drift + weights[0] * past[0] + weights[1] * past[1]
            return (numpyro.sample("y", dist.Normal(mean, noise), obs=now), past[0]), None

        scan(step, (y[1], y[0]), y[2:])

    y = [1.0, 1.0]
    for shock in rng.normal(0.3, 0.5, 150):
        y.append(0.5 * y[-1] + 0.3 * y[-2] + shock)
    return model, np.array(y)


def robust_regression(pm, rng):
    x = rng.normal(2, 1, (200, 3))
    y = 1 + x @ [1, -2, 0.5] + rng.standard_t(3, 200)
    mean = pm.Normal("intercept", 0, 10) + pm.Data("x", x) @ pm.Normal("slopes", 0, 10, shape=3)
    pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=mean, sigma=pm.HalfCauchy("noise", 5), observed=y)


def multilevel(pm, rng):
    county, floor = rng.integers(60, size=900), rng.binomial(1, 0.2, 900)
    y = rng.normal(1.5, 0.3, 60)[county] - 0.7 * floor + rng.normal(0, 0.7, 900)
    pm.modelcontext(None).add_coord("county", range(60))
    offsets = pm.Exponential("spread", 1) * pm.Normal("z", dims="county")
    level = pm.Deterministic("level", pm.Normal("mean", 0, 10) + offsets, dims="county")
    mean = level[county] + pm.Normal("slope", 0, 10) * floor
    pm.Normal("y", mean, pm.Exponential("noise", 1), observed=y)


def league(pm, rng):
    home, away = np.tile(np.nonzero(1 - np.eye(8)), 2)
    true_attack, true_defence = rng.normal(0, 0.3, (2, 8))
    base, advantage = pm.Normal("base", 3, 1), pm.Normal("advantage")
    attack, defence = (
        pm.ZeroSumNormal(name, pm.HalfNormal(f"{name}_spread"), shape=8)
        for name in ("attack", "defence")
    )
    for name, team, rival, at_home in (("home", home, away, 1), ("away", away, home, 0)):
        points = rng.poisson(np.exp(3 + 0.2 * at_home + true_attack[team] - true_defence[rival]))
        rate = pm.math.exp(base + advantage * at_home + attack[team] - defence[rival])
        pm.Poisson(name, rate, observed=points)


def covariance(pm, rng):
    y = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 3)) + [1, -2, 0]
    scales = pm.Exponential.dist(1, size=3)
    packed = pm.LKJCholeskyCov("packed", n=3, eta=2, sd_dist=scales, compute_corr=False)
    factor = pm.expand_packed_triangular(3, packed)
    pm.MvNormal("y", pm.Normal("mean", 0, 5, shape=3), chol=factor, observed=y)


def survival(pm, rng):
    treated = rng.binomial(1, 0.5, 200)
    times = np.minimum(np.exp(1 + 0.5 * treated) * rng.weibull(1.5, 200), 5)
    scale = pm.math.exp(pm.Normal("base", 0, 2) + pm.Normal("effect") * treated)
    lifetime = pm.Weibull.dist(pm.LogNormal("shape", 0, 0.5), scale)
    pm.Censored("times", lifetime, lower=None, upper=5, observed=times)


def change_point(pm, rng):
    years = np.arange(110)
    counts = rng.poisson(np.where(years < 40, 3.0, 1.0))
    change = pm.DiscreteUniform("change", 0, years[-1])
    rate = pm.math.switch(years < change, pm.Exponential("early", 1), pm.Exponential("late", 1))
    pm.Poisson("counts", rate, observed=counts)


MODELS = {
    "numpyro": [schools, logistic, batting, gaussian_process, ordinal, autoregression],
    "pymc": [robust_regression, multilevel, league, covariance, survival, change_point],
}
BUILDERS = {build.__name__: (name, build) for name, builds in MODELS.items() for build in builds}


def run_ours(mj, library, build, seed):
    rng = np.random.default_rng(0)
    if library.__name__ == "numpyro":
        target = mj.from_numpyro(*build(library, library.distributions, rng))
    else:
        with library.Model():
            build(library, rng)
            target = mj.from_pymc()
    return mj.sample(target, seed=seed, progress=False).draws


def run_numpyro(numpyro, build, seed, draws):
    model, *data = build(numpyro, numpyro.distributions, np.random.default_rng(0))
    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model),
        num_warmup=1000,
        num_samples=draws or REFERENCE_DRAWS,
        num_chains=1 if draws else REFERENCE_CHAINS,
        chain_method="sequential",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(seed), *data)
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


def run_pymc(pm, build, seed, draws, cores):
    with pm.Model() as model:
        build(pm, np.random.default_rng(0))
    chains = min(max(cores, 2), 4) if draws else REFERENCE_CHAINS
    tree = pm.sample(
        math.ceil(draws / chains) if draws else REFERENCE_DRAWS,
        chains=chains,
        cores=min(chains, cores),
        model=model,
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
        mp_ctx="fork",
    )
    return {name: values.to_numpy() for name, values in tree["posterior"].data_vars.items()}


def run_case(model, run, seed, draws):
    import mcmcjax as mj
    from benchmarks.samplers import start_jax
    from mcmcjax.core.machine import count_cores

    name, build = BUILDERS[model]
    if name == "pymc" and run != OURS:
        arguments = model, seed, draws, count_cores()
        return NutpieProcess().call("benchmarks.imported:time_pymc", *arguments)
    library = importlib.import_module(name)
    start_jax(OURS, x64=False)
    if run != OURS:
        return _timed(run_numpyro, library, build, seed, draws)
    try:
        return _timed(run_ours, mj, library, build, seed)
    except mj.SamplingError as error:
        return {"outcome": "raised", "message": str(error)}


def time_pymc(model, seed, draws, cores):
    importlib.import_module("nutpie")
    return _timed(run_pymc, importlib.import_module("pymc"), BUILDERS[model][1], seed, draws, cores)


def _timed(function, *arguments):
    began = time.perf_counter()
    values = function(*arguments)
    return {"outcome": "done", "seconds": time.perf_counter() - began, "values": values}


def judged(values):
    """The smallest ESS, and each quantity's mean and sd with their Monte Carlo errors."""
    from arviz_stats.base import array_stats

    from benchmarks import ess

    columns = [values[name].reshape(*values[name].shape[:2], -1) for name in sorted(values)]
    draws = np.concatenate(columns, axis=-1, dtype=float)
    mcse = functools.partial(array_stats.mcse, draws, chain_axis=0, draw_axis=1)
    return {
        "ess": ess.by_arviz({"all": draws}),
        "draws": math.prod(draws.shape[:2]),
        "names": sorted(values),
        "moments": [*draws.mean((0, 1)), *draws.std((0, 1))],
        "errors": [*mcse(method="mean"), *mcse(method="sd")],
    }


def measure(case, reference, timeout):
    draws = None
    if case["run"] == "library":
        draws = math.ceil(TARGET_ESS * reference["draws"] / reference["ess"])
    result = in_fresh_process(run_case, case | {"draws": draws}, timeout)
    if "values" in result:
        result |= judged(result.pop("values"))
    if "moments" in result and case["run"] == OURS:
        assert result["names"] == reference["names"]
        gaps = np.subtract(result["moments"], reference["moments"])
        result["gap"] = float(np.max(abs(gaps) / np.hypot(result["errors"], reference["errors"])))
        result["outcome"] = "done" if result["gap"] < AGREEMENT else "wrong"
    return result


def report(results):
    from benchmarks.results import cell, markdown

    def median(runs, field):
        return statistics.median(run[field] for run in runs)

    rows = []
    for library, builds in MODELS.items():
        leads = []
        for model in (build.__name__ for build in builds):
            ours, theirs = (results.where(model=model, run=run) for run in (OURS, "library"))
            if failures := {run["outcome"] for run in ours + theirs} - {"done"}:
                rows.append([library, model, ", ".join(sorted(failures)), *[None] * 5])
            elif ours and theirs:
                leads.append(median(theirs, "seconds") / median(ours, "seconds"))
                figures = [median(runs, f) for runs in (ours, theirs) for f in ("seconds", "ess")]
                gap = max(run["gap"] for run in ours)
                rows.append([library, model, *figures, f"{cell(leads[-1])}×", gap])
        if leads:
            lead = f"{cell(statistics.geometric_mean(leads))}×"
            rows.append([library, f"geometric mean of {len(leads)}", *[""] * 4, lead, ""])
    headings = ["Library", "Model", "Our seconds", "ESS", "Its seconds", "ESS", "Lead"]
    return markdown([*headings, "Largest gap"], rows)


def main():
    from benchmarks.results import Results, option_parser

    parser = option_parser(__doc__, "imported", models=(BUILDERS, BUILDERS), runs=(RUNS, RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each process")
    options = parser.parse_args()
    runs_nutpie = not options.report and any(BUILDERS[m][0] == "pymc" for m in options.models)
    results = Results(options.output, nutpie=nutpie_version("pymc") if runs_nutpie else None)
    for model in [] if options.report else options.models:
        known = {"model": model, "run": "reference", "seed": 0}
        if "reference" in options.runs or not results.where(**known):
            results.add(known, measure(known, None, options.timeout))
        for reference in results.where(**known, outcome="done"):
            timed = functools.partial(measure, reference=reference, timeout=options.timeout)
            for run in (run for run in options.runs if run != "reference"):
                results.add_seeds({"model": model, "run": run}, options.seeds, timed)
    print(report(results))


if __name__ == "__main__":
    main()
