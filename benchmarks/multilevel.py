"""Eight hierarchical posteriors from posteriordb (Magnusson et al.), as their authors wrote them.

Four more have simulated data, and were written after the learned map's design was fixed.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.stats import norm

from benchmarks.models import Posterior, dataset, eight_schools_centred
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


def crossed():
    """Yes or no from 60 subjects on 25 items, with a slope for each subject."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(60, 25))
    logit = 0.5 + rng.normal(size=(60, 1)) + 0.3 * rng.normal(size=25) + 0.8 * x

    def log_density(p, data):
        names, slope = ("subject", "item", "slope"), p["beta"][1] + p["slope"][:, None]
        effects = sum(norm.logpdf(p[name], 0, p["s"][k]).sum() for k, name in enumerate(names))
        logit = p["beta"][0] + p["subject"][:, None] + p["item"] + slope * data["x"]
        prior = norm.logpdf(p["beta"], 0, 3).sum() + stats.expon.logpdf(p["s"]).sum()
        return prior + effects + _bernoulli(data["y"], logit)

    init = {"subject": np.zeros(60), "item": np.zeros(25), "slope": np.zeros(60)}
    init |= {"beta": np.zeros(2), "s": np.ones(3)}
    data = {"x": x, "y": 1.0 * (rng.logistic(size=x.shape) < logit)}
    return Posterior(log_density, init, data, {"s": positive}, {})


def three_levels():
    """Counts in 6 wards of each of 8 hospitals, with gamma priors on the precisions."""
    rng = np.random.default_rng(2)
    rate = np.exp(1.5 + 0.5 * rng.normal(size=(8, 1)) + 0.15 * rng.normal(size=(8, 6)))

    def log_density(p, y):
        sd = p["s"] ** -0.5
        effects = norm.logpdf(p["hospital"], p["mu"], sd[0]).sum()
        effects += norm.logpdf(p["ward"], p["hospital"][:, None], sd[1]).sum()
        prior = norm.logpdf(p["mu"], 0, 5) + stats.gamma.logpdf(p["s"], 1, scale=100).sum()
        return prior + effects + (y * p["ward"] - jnp.exp(p["ward"])).sum()

    init = {"mu": 0.0, "hospital": np.zeros(8), "ward": np.zeros((8, 6)), "s": np.ones(2)}
    return Posterior(log_density, init, 1.0 * rng.poisson(rate), {"s": positive}, {})


def seasonal():
    """A level that follows a random walk, and an effect for each month."""
    rng = np.random.default_rng(3)
    y = np.cumsum(0.1 * rng.normal(size=96)) + np.tile(0.3 * rng.normal(size=12), 8)

    def log_density(p, y):
        level = p["first"] + jnp.append(0, p["level"])
        effects = norm.logpdf(jnp.diff(level), 0, p["s"][0]).sum()
        effects += norm.logpdf(p["month"], 0, p["s"][1]).sum()
        prior = norm.logpdf(p["first"], 0, 5) + norm.logpdf(p["s"]).sum()
        return prior + effects + norm.logpdf(y, level + jnp.tile(p["month"], 8), p["s"][2]).sum()

    init = {"first": 0.0, "level": np.zeros(95), "month": np.zeros(12), "s": np.ones(3)}
    return Posterior(log_density, init, y + 0.7 * rng.normal(size=96), {"s": positive}, {})


def meta_analysis():
    """Log odds ratios of 18 trials, with Student's t for their spread."""
    rng = np.random.default_rng(4)
    size, base = rng.integers(30, 400, (2, 18)), rng.normal(-1.5, 0.5, 18)
    logit = base + np.outer([0, 1], -0.3 + 0.15 * rng.standard_t(4, 18))

    def log_density(p, data):
        logit = p["base"] + jnp.outer(jnp.arange(2), p["effect"])
        prior = norm.logpdf(p["base"], 0, 3).sum() + norm.logpdf(p["mu"]) + norm.logpdf(p["s"])
        effects = stats.t.logpdf(p["effect"], 4, p["mu"], p["s"]).sum()
        return prior + effects + (data["y"] * logit - data["size"] * jnp.logaddexp(0, logit)).sum()

    init = {"base": np.zeros(18), "effect": np.zeros(18), "mu": 0.0, "s": 1.0}
    data = {"size": 1.0 * size, "y": 1.0 * rng.binomial(size, 1 / (1 + np.exp(-logit)))}
    return Posterior(log_density, init, data, {"s": positive}, {})


# Each effect as a function of the other parameters and of a standard variable z.
_EFFECTS = {
    "eight_schools_centred": {"theta": lambda p, z: p["mu"] + p["tau"] * z},
    "radon": {v: lambda p, z, v=v: p[f"mu_{v}"] + p[f"s_{v}"] * z for v in "ab"},
    "seeds": {"b": lambda p, z: p["tau"] ** -0.5 * z},
    "irt_2pl": {
        "theta": lambda p, z: p["s"][0] * z,
        "a": lambda p, z: z ** p["s"][1],
        "b": lambda p, z: p["mu"] + p["s"][2] * z,
    },
    "falcons": {"eps": lambda p, z: p["s"] * z},
    "election": {
        name: lambda p, z, k=k: p["s"][k] * z
        for k, name in enumerate(["age", "edu", "age_edu", "state", "region_full"])
    },
    "crossed": {
        name: lambda p, z, k=k: p["s"][k] * z for k, name in enumerate(["subject", "item", "slope"])
    },
    "three_levels": {
        "hospital": lambda p, z: p["mu"] + p["s"][0] ** -0.5 * z,
        "ward": lambda p, z: p["hospital"][:, None] + p["s"][1] ** -0.5 * z,
    },
    "seasonal": {
        "level": lambda p, z: p["s"][0] * jnp.cumsum(z),
        "month": lambda p, z: p["s"][1] * z,
    },
    "meta_analysis": {"effect": lambda p, z: p["mu"] + p["s"] * z},
}


def non_centred(name):
    """The same posterior in standard variables. Its `derive` gives the effects as written."""
    written = POSTERIORS[name]()

    def with_effects(p):
        p, log_jacobian = dict(p), 0.0
        for key, effect in _EFFECTS[name].items():
            z = p[key]
            # Each Jacobian is diagonal, but that of a cumulative sum, whose last slope repeats.
            slopes = jax.grad(lambda z, f=effect: f(p, z).sum())(z)
            log_jacobian += (
                z.size * jnp.log(slopes[-1]) if key == "level" else jnp.log(slopes).sum()
            )
            p[key] = effect(p, z)
        return p, log_jacobian

    def log_density(p, data):
        p, log_jacobian = with_effects(p)
        return written.log_density(p, data) + log_jacobian

    return dataclasses.replace(
        written, log_density=log_density, derive=lambda p, _: with_effects(p)[0]
    )


GROUPS = {
    "Real": [eight_schools_centred, radon, seeds, irt_2pl, falcons, election, ovarian, traffic],
    "Held out": [crossed, three_levels, seasonal, meta_analysis],
}
POSTERIORS = {build.__name__: build for builds in GROUPS.values() for build in builds}
HAVE_TWO_FORMS = list(_EFFECTS)
