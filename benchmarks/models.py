"""Twelve real posteriors, written as a user would write them, with their reference moments.

Ten come from posteriordb (Magnusson et al.): set POSTERIORDB to a clone of it. `irt` and
`volatility` take their data and moments from the package inference-gym.
"""

import importlib.util
import json
import os
import runpy
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.stats import norm

import mcmcjax as mj
from mcmcjax.constraints import ordered, positive, positive_ordered, simplex, unit_interval


@dataclass
class Posterior:
    log_density: Callable
    init: dict  # uninformed: the origin of the unconstrained space
    data: dict
    constraints: dict
    reference: dict  # name -> (mean, sd), and the variance of the square where that is known
    derive: Callable = field(default=lambda params, data: {})

    def sample(self, **options):
        init = None if "starts" in options else self.init
        return mj.sample(
            self.log_density, init, data=self.data, constraints=self.constraints, **options
        )

    def reported(self, draws):
        """The quantities that have a reference, from draws (chain, draw, ...) of the parameters."""
        with jax.enable_x64(True):
            derived = jax.jit(jax.vmap(jax.vmap(lambda p: self.derive(p, self.data))))(draws)
        return {name: np.asarray({**draws, **derived}[name]) for name in self.reference}

    def errors(self, reported):
        """The largest error of a mean, in reference sds, and that of an sd, as a share."""
        means, sds = [], []
        for name, (mean, sd, *_) in self.reference.items():
            means.append(np.max(np.abs(reported[name].mean((0, 1), dtype=float) - mean) / sd))
            sds.append(np.max(np.abs(reported[name].std((0, 1), dtype=float) / sd - 1)))
        return float(np.max(means)), float(np.max(sds))

    def is_right(self, reported):
        return all(error < 0.15 for error in self.errors(reported))


def _unzip(*parts):
    if "POSTERIORDB" not in os.environ:
        raise SystemExit("Set POSTERIORDB to a clone of posteriordb.")
    with zipfile.ZipFile(Path(os.environ["POSTERIORDB"], "posterior_database", *parts)) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def dataset(name):
    return _unzip("data", "data", name + ".json.zip")


def _posteriordb(name):
    """A posterior's data, and the moments of its reference draws."""
    raw = dataset(name.split("-")[0])
    chains = _unzip("reference_posteriors", "draws", "draws", name + ".json.zip")
    columns = {}
    for label in chains[0]:
        draws = np.concatenate([chain[label] for chain in chains])
        columns.setdefault(label.split("[")[0], []).append(draws)
    reference = {
        key: (np.mean(v, axis=1), np.std(v, axis=1), np.var(np.square(v), axis=1))
        for key, v in columns.items()
    }
    return {key: np.array(value, float) for key, value in raw.items()}, reference


def _gym(*parts):
    """The arrays in one file of inference-gym, whose packages need TensorFlow Probability."""
    root = Path(importlib.util.find_spec("inference_gym").origin).parent
    return runpy.run_path(str(root.joinpath(*parts)))


def _gym_reference(file, **names):
    truth = _gym("targets", "ground_truth", file)
    return {
        name: (truth[f"IDENTITY_{key}_MEAN"], truth[f"IDENTITY_{key}_STANDARD_DEVIATION"])
        for name, key in names.items()
    }


def _schools_data():
    raw, reference = _posteriordb("eight_schools-eight_schools_noncentered")
    return {"y": raw["y"], "sigma": raw["sigma"]}, reference


def _schools_density(p, theta, data):
    prior = norm.logpdf(p["mu"], 0, 5) + stats.cauchy.logpdf(p["tau"], 0, 5)
    return prior + norm.logpdf(data["y"], theta, data["sigma"]).sum()


def eight_schools():
    def derive(p, data):
        return {"theta": p["mu"] + p["tau"] * p["z"]}

    def log_density(p, data):
        return _schools_density(p, derive(p, data)["theta"], data) + norm.logpdf(p["z"]).sum()

    data, reference = _schools_data()
    init = {"mu": 0.0, "tau": 1.0, "z": np.zeros(8)}
    return Posterior(log_density, init, data, {"tau": positive}, reference, derive)


def eight_schools_centred():
    def log_density(p, data):
        effects = norm.logpdf(p["theta"], p["mu"], p["tau"]).sum()
        return _schools_density(p, p["theta"], data) + effects

    data, reference = _schools_data()
    init = {"mu": 0.0, "tau": 1.0, "theta": np.zeros(8)}
    return Posterior(log_density, init, data, {"tau": positive}, reference)


def _regression(predictors, y, reference, log_prior):
    def log_density(p, data):
        return log_prior(p) + norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()

    data = {"X": np.column_stack([np.ones(len(y)), *predictors]), "y": y}
    init = {"beta": np.zeros(len(predictors) + 1), "sigma": 1.0}
    return Posterior(log_density, init, data, {"sigma": positive}, reference)


def kidiq():
    raw, reference = _posteriordb("kidiq-kidscore_interaction")
    predictors = [raw["mom_hs"], raw["mom_iq"], raw["mom_hs"] * raw["mom_iq"]]
    return _regression(
        predictors, raw["kid_score"], reference, lambda p: stats.cauchy.logpdf(p["sigma"], 0, 2.5)
    )


def earn_height():
    raw, reference = _posteriordb("earnings-earn_height")
    return _regression([raw["height"]], raw["earn"], reference, lambda p: 0.0)


def ark():
    def log_density(p, data):
        prior = norm.logpdf(p["alpha"], 0, 10) + norm.logpdf(p["beta"], 0, 10).sum()
        prior += stats.cauchy.logpdf(p["sigma"], 0, 2.5)
        mean = p["alpha"] + data["lagged"] @ p["beta"]
        return prior + norm.logpdf(data["y"], mean, p["sigma"]).sum()

    raw, reference = _posteriordb("arK-arK")
    y = raw["y"]
    data = {"y": y[5:], "lagged": np.column_stack([y[5 - k : -k] for k in range(1, 6)])}
    init = {"alpha": 0.0, "beta": np.zeros(5), "sigma": 1.0}
    return Posterior(log_density, init, data, {"sigma": positive}, reference)


def diamonds():
    def log_density(p, data):
        prior = norm.logpdf(p["b"]).sum() + stats.t.logpdf(p["Intercept"], 3, 8, 10)
        prior += stats.t.logpdf(p["sigma"], 3, 0, 10)
        return prior + norm.logpdf(data["Y"], p["Intercept"] + data["X"] @ p["b"], p["sigma"]).sum()

    raw, reference = _posteriordb("diamonds-diamonds")
    data = {"X": (raw["X"] - raw["X"].mean(0))[:, 1:], "Y": raw["Y"]}
    init = {"Intercept": 0.0, "b": np.zeros(24), "sigma": 1.0}
    return Posterior(log_density, init, data, {"sigma": positive}, reference)


def garch():
    def derive(p, data):
        return {"alpha1": p["shares"][0], "beta1": p["shares"][1]}

    def log_density(p, data):
        def next_variance(variance, shock):
            return p["alpha0"] + p["shares"][0] * shock**2 + p["shares"][1] * variance, variance

        _, variances = jax.lax.scan(next_variance, data["sigma1"] ** 2, data["y"] - p["mu"])
        return norm.logpdf(data["y"], p["mu"], jnp.sqrt(variances)).sum()

    raw, reference = _posteriordb("garch-garch11")
    init = {"mu": 0.0, "alpha0": 1.0, "shares": np.full(3, 1 / 3)}
    data = {"y": raw["y"], "sigma1": raw["sigma1"]}
    constraints = {"alpha0": positive, "shares": simplex}
    return Posterior(log_density, init, data, constraints, reference, derive)


def hmm():
    def log_density(p, data):
        log_transition = jnp.log(jnp.stack([p["theta1"], p["theta2"]]))
        emissions = norm.logpdf(data["y"][:, None], p["mu"])

        def forward(weights, emission):
            arrivals = weights[:, None] + log_transition
            return jnp.logaddexp(arrivals[0], arrivals[1]) + emission, None

        weights, _ = jax.lax.scan(forward, emissions[0], emissions[1:])
        return jnp.logaddexp(*weights) + norm.logpdf(p["mu"], jnp.array([3.0, 10.0])).sum()

    raw, reference = _posteriordb("hmm_example-hmm_example")
    init = {"theta1": np.full(2, 0.5), "theta2": np.full(2, 0.5), "mu": np.array([1.0, 2.0])}
    constraints = {"theta1": simplex, "theta2": simplex, "mu": positive_ordered}
    return Posterior(log_density, init, {"y": raw["y"]}, constraints, reference)


def gauss_mix():
    def log_density(p, data):
        prior = norm.logpdf(p["mu"], 0, 2).sum() + norm.logpdf(p["sigma"], 0, 2).sum()
        prior += stats.beta.logpdf(p["theta"], 5, 5)
        first = jnp.log(p["theta"]) + norm.logpdf(data["y"], p["mu"][0], p["sigma"][0])
        second = jnp.log1p(-p["theta"]) + norm.logpdf(data["y"], p["mu"][1], p["sigma"][1])
        return prior + jnp.logaddexp(first, second).sum()

    raw, reference = _posteriordb("low_dim_gauss_mix-low_dim_gauss_mix")
    init = {"mu": np.array([0.0, 1.0]), "sigma": np.ones(2), "theta": 0.5}
    constraints = {"mu": ordered, "sigma": positive, "theta": unit_interval}
    return Posterior(log_density, init, {"y": raw["y"]}, constraints, reference)


def gp_pois():
    def derive(p, data):
        gaps = data["x"][:, None] - data["x"]
        covariance = p["alpha"] ** 2 * jnp.exp(-(gaps**2) / (2 * p["rho"] ** 2))
        return {"f": jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(len(gaps))) @ p["z"]}

    def log_density(p, data):
        f = derive(p, data)["f"]
        prior = stats.gamma.logpdf(p["rho"], 25, scale=1 / 4) + norm.logpdf(p["alpha"], 0, 2)
        return prior + norm.logpdf(p["z"]).sum() + (data["k"] * f - jnp.exp(f)).sum()

    raw, reference = _posteriordb("gp_pois_regr-gp_pois_regr")
    init = {"rho": 1.0, "alpha": 1.0, "z": np.zeros(11)}
    data, constraints = {"x": raw["x"], "k": raw["k"]}, {"rho": positive, "alpha": positive}
    return Posterior(log_density, init, data, constraints, reference, derive)


def lotka_volterra():
    def log_density(p, data):
        theta, step = p["theta"], 0.25

        def rate(logs):
            prey, predators = jnp.exp(logs)
            return jnp.stack([theta[0] - theta[1] * predators, theta[3] * prey - theta[2]])

        def runge_kutta(logs, _):
            k1 = rate(logs)
            k2 = rate(logs + step / 2 * k1)
            k3 = rate(logs + step / 2 * k2)
            k4 = rate(logs + step * k3)
            return logs + step / 6 * (k1 + 2 * k2 + 2 * k3 + k4), logs

        _, path = jax.lax.scan(runge_kutta, jnp.log(p["z_init"]), length=4 * len(data["y"]) - 3)
        prior = norm.logpdf(theta[::2], 1, 0.5).sum() + norm.logpdf(theta[1::2], 0.05, 0.05).sum()
        for name, centre in ("sigma", -1.0), ("z_init", np.log(10)):
            prior += (norm.logpdf(jnp.log(p[name]), centre) - jnp.log(p[name])).sum()
        return prior + norm.logpdf(jnp.log(data["y"]), path[::4], p["sigma"]).sum()

    raw, reference = _posteriordb("hudson_lynx_hare-lotka_volterra")
    init = {"theta": np.ones(4), "z_init": np.ones(2), "sigma": np.ones(2)}
    data = {"y": np.vstack([raw["y_init"], raw["y"]])}
    return Posterior(log_density, init, data, dict.fromkeys(init, positive), reference)


def irt():
    def log_density(p, data):
        logits = p["m"] + p["ability"][data["student"]] - p["difficulty"][data["question"]]
        prior = norm.logpdf(p["m"], 0.75) + norm.logpdf(p["ability"]).sum()
        prior += norm.logpdf(p["difficulty"]).sum()
        return prior + (data["correct"] * logits - jax.nn.softplus(logits)).sum()

    file = "synthetic_item_response_theory.py"
    raw = _gym("internal", "datasets", file)
    data = {
        "student": raw["STUDENT_IDS"],
        "question": raw["QUESTION_IDS"],
        "correct": raw["CORRECT"].astype(float),
    }
    reference = _gym_reference(
        file,
        m="MEAN_STUDENT_ABILITY",
        ability="CENTERED_STUDENT_ABILITY",
        difficulty="QUESTION_DIFFICULTY",
    )
    init = {"m": 0.0, "ability": np.zeros(400), "difficulty": np.zeros(100)}
    return Posterior(log_density, init, data, {}, reference)


def volatility():
    def derive(p, data):
        def autoregress(last, shock):
            return (p["phi"] * last + shock,) * 2

        shocks = p["s"] * p["z"]
        shocks = shocks.at[0].divide(jnp.sqrt(1 - p["phi"] ** 2))
        return {"h": p["m"] + jax.lax.scan(autoregress, jnp.zeros_like(p["m"]), shocks)[1]}

    def log_density(p, data):
        h = derive(p, data)["h"]
        prior = stats.beta.logpdf((p["phi"] + 1) / 2, 20, 1.5) + norm.logpdf(p["z"]).sum()
        prior += stats.cauchy.logpdf(p["m"], 0, 5) + stats.cauchy.logpdf(p["s"], 0, 2)
        return prior - (h + data["returns"] ** 2 * jnp.exp(-h)).sum() / 2

    returns = np.diff(_gym("internal", "datasets", "sp500_closing_prices.py")["CLOSING_PRICES"])
    reference = _gym_reference(
        "stochastic_volatility_sp500.py",
        h="LOG_VOLATILITY",
        m="MEAN_LOG_VOLATILITY",
        phi="PERSISTENCE_OF_VOLATILITY",
        s="WHITE_NOISE_SHOCK_SCALE",
    )
    init = {"phi": 0.0, "m": 0.0, "s": 1.0, "z": np.zeros(len(returns))}
    constraints = {"phi": mj.constraints.interval(-1, 1), "s": positive}
    data = {"returns": returns - returns.mean()}
    return Posterior(log_density, init, data, constraints, reference, derive)


WELL_BEHAVED = (eight_schools, kidiq, earn_height, ark, diamonds, garch, hmm, gauss_mix)
TWELVE = (*WELL_BEHAVED, gp_pois, lotka_volterra, irt, volatility)
POSTERIORS = {build.__name__: build for build in (*TWELVE, eight_schools_centred)}
