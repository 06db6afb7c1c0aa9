"""Hierarchical posteriors from posteriordb (Magnusson et al.), as their authors wrote them.

    python -m benchmarks.hierarchical

It reports what default settings say of each, and how soon. They have no reference draws.
"""

import time

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.stats import norm

import mcmcjax as mj
from benchmarks.models import Posterior, dataset, eight_schools_centred
from benchmarks.results import Results, option_parser
from mcmcjax.constraints import interval, positive, unit_interval


def _data(name, *indices):
    """A data set, with the named columns as indices from zero."""
    return {
        key: np.array(value) - 1 if key in indices else np.array(value, float)
        for key, value in dataset(name).items()
    }


def _bernoulli(y, logit):
    return (y * logit - jnp.logaddexp(0, logit)).sum()


def radon():
    def log_density(p, data):
        county = data["county_idx"]
        mean = p["a"][county] + p["b"][county] * data["floor_measure"]
        effects = sum(norm.logpdf(p[v], p[f"mu_{v}"], p[f"s_{v}"]).sum() for v in "ab")
        prior = sum(norm.logpdf(p[f"mu_{v}"], 0, 10) + norm.logpdf(p[f"s_{v}"]) for v in "ab")
        return (
            prior
            + norm.logpdf(p["s"])
            + effects
            + norm.logpdf(data["log_radon"], mean, p["s"]).sum()
        )

    scales = dict.fromkeys(["s", "s_a", "s_b"], 1.0)
    init = {"a": np.zeros(85), "b": np.zeros(85), "mu_a": 0.0, "mu_b": 0.0} | scales
    return Posterior(
        log_density, init, _data("radon_mn", "county_idx"), dict.fromkeys(scales, positive), {}
    )


def seeds():
    def log_density(p, data):
        x1, x2, alpha = data["x1"], data["x2"], p["alpha"]
        logit = alpha[0] + alpha[1] * x1 + alpha[2] * x2 + alpha[3] * x1 * x2 + p["b"]
        prior = norm.logpdf(alpha, 0, 1000).sum() + stats.gamma.logpdf(p["tau"], 0.001, scale=1000)
        likelihood = (data["n"] * logit - data["N"] * jnp.logaddexp(0, logit)).sum()
        return prior + norm.logpdf(p["b"], 0, p["tau"] ** -0.5).sum() + likelihood

    init = {"alpha": np.zeros(4), "b": np.zeros(21), "tau": 1.0}
    return Posterior(log_density, init, _data("seeds_data"), {"tau": positive}, {})


def irt_2pl():
    def log_density(p, data):
        s, log_a = p["s"], jnp.log(p["a"])
        effects = norm.logpdf(p["theta"], 0, s[0]).sum() + norm.logpdf(p["b"], p["mu"], s[2]).sum()
        effects += (norm.logpdf(log_a, 0, s[1]) - log_a).sum()
        prior = norm.logpdf(p["mu"], 0, 5) + stats.cauchy.logpdf(s, 0, 2).sum()
        return (
            prior
            + effects
            + _bernoulli(data["y"], p["a"][:, None] * (p["theta"][None] - p["b"][:, None]))
        )

    init = {"theta": np.zeros(100), "a": np.ones(20), "b": np.zeros(20), "mu": 0.0, "s": np.ones(3)}
    return Posterior(log_density, init, _data("irt_2pl"), {"a": positive, "s": positive}, {})


def falcons():
    def log_density(p, data):
        rate = p["alpha"] + data["year"][:, None] ** jnp.arange(1, 4) @ p["beta"] + p["eps"]
        return norm.logpdf(p["eps"], 0, p["s"]).sum() + (data["C"] * rate - jnp.exp(rate)).sum()

    init = {"alpha": 0.0, "beta": np.zeros(3), "eps": np.zeros(40), "s": 2.5}
    constraints = {"alpha": interval(-20, 20), "beta": interval(-10, 10), "s": interval(0, 5)}
    return Posterior(log_density, init, _data("GLMM_Poisson_data"), constraints, {})


def election():
    groups = {"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region_full": 5}

    def log_density(p, data):
        logit = data["X"] @ p["beta"] + sum(p[name][data[name]] for name in groups)
        effects = sum(
            norm.logpdf(p[name], 0, s).sum() for name, s in zip(groups, p["s"], strict=True)
        )
        return norm.logpdf(p["beta"], 0, 100).sum() + effects + _bernoulli(data["y"], logit)

    raw = _data("election88", *groups)
    black, female = raw["black"], raw["female"]
    predictors = np.ones(len(black)), black, female, raw["v_prev_full"], female * black
    data = {"X": np.column_stack(predictors)} | {name: raw[name] for name in (*groups, "y")}
    init = {name: np.zeros(size) for name, size in groups.items()} | {
        "beta": np.zeros(5),
        "s": np.full(5, 50.0),
    }
    return Posterior(log_density, init, data, {"s": interval(0, 100)}, {})


def ovarian():
    def log_density(p, data):
        slab, local, df = (
            data["slab_scale"] * jnp.sqrt(p["w"]),
            p["tau"] * p["lambda"],
            data["slab_df"],
        )
        b = p["z"] * slab * local / jnp.sqrt(slab**2 + local**2)
        prior = norm.logpdf(p["z"]).sum() + stats.t.logpdf(p["lambda"], data["nu_local"]).sum()
        prior += stats.t.logpdf(p["tau"], data["nu_global"], 0, 2 * data["scale_global"])
        prior += (
            norm.logpdf(p["b0"], 0, data["scale_icept"])
            - (df / 2 + 1) * jnp.log(p["w"])
            - df / 2 / p["w"]
        )
        return prior + _bernoulli(data["y"], p["b0"] + data["x"] @ b)

    init = {"b0": 0.0, "z": np.zeros(1536), "lambda": np.ones(1536), "tau": 1.0, "w": 1.0}
    return Posterior(
        log_density, init, _data("ovarian"), dict.fromkeys(["lambda", "tau", "w"], positive), {}
    )


def traffic():
    def log_density(p, data):
        rho, phi = p["rho"], p["phi"]
        mixed = jnp.sqrt(1 - rho) * p["theta"] + jnp.sqrt(rho / data["scaling_factor"]) * phi
        rate = jnp.log(data["E"]) + p["b0"] + p["s"] * mixed
        field = (
            norm.logpdf(phi.sum(), 0, 0.001 * len(phi))
            - ((phi[data["node1"]] - phi[data["node2"]]) ** 2).sum() / 2
        )
        prior = norm.logpdf(p["theta"]).sum() + norm.logpdf(p["b0"]) + norm.logpdf(p["s"])
        return (
            prior
            + stats.beta.logpdf(rho, 0.5, 0.5)
            + field
            + (data["y"] * rate - jnp.exp(rate)).sum()
        )

    init = {"b0": 0.0, "s": 1.0, "rho": 0.5, "theta": np.zeros(1921), "phi": np.zeros(1921)}
    data = _data("traffic_accident_nyc", "node1", "node2")
    return Posterior(log_density, init, data, {"s": positive, "rho": unit_interval}, {})


POSTERIORS = {
    build.__name__: build
    for build in (eight_schools_centred, radon, seeds, irt_2pl, falcons, election, ovarian, traffic)
}
COLUMNS = {
    "Posterior": "posterior",
    "Outcome": "outcome",
    "Seconds": "seconds",
    "Gradients": "gradients",
}


def main():
    parser = option_parser(__doc__, "hierarchical", posteriors=(POSTERIORS, POSTERIORS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--max-seconds", type=float, default=300)
    options = parser.parse_args()
    results = Results(options.output)
    for name in [] if options.report else options.posteriors:
        posterior, began = POSTERIORS[name](), time.perf_counter()
        try:
            fit = posterior.sample(
                seed=options.seed, max_seconds=options.max_seconds, progress=False
            )
        except mj.SamplingError as error:
            fit = error.fit
        result = {
            "outcome": ", ".join(problem.kind for problem in fit.problems) or "converged",
            "seconds": time.perf_counter() - began,
            "gradients": fit.cost.warmup_gradients + fit.cost.sampling_gradients,
            "message": " ".join([*fit.tuning.events, *map(str, fit.problems)]),
        }
        results.add({"posterior": name, "seed": options.seed}, result)
    print(results.table(COLUMNS))


if __name__ == "__main__":
    main()
