"""`mj.evidence` on targets with known integrals: is it right, and is its error honest?

    python -m benchmarks.evidence --seeds 100

Each seed samples afresh. z is the estimate's distance from the truth, in its own errors.
"""

import time
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import special
from scipy.stats import multivariate_normal

import mcmcjax as mj
from benchmarks.results import Results, markdown, option_parser


class Case(NamedTuple):
    log_density: Any
    init: Any
    log_evidence: float
    constraints: Any = None


def gamma():
    return Case(lambda x: -0.5 * jnp.log(x) - x, 1.0, special.gammaln(0.5), mj.constraints.positive)


def von_mises():
    truth = np.log(2 * np.pi * special.i0(3))
    return Case(lambda angle: 3 * jnp.cos(angle - np.pi), 0.0, truth, mj.constraints.circular)


def dirichlet():
    alpha = np.linspace(0.5, 5, 10)
    truth = special.gammaln(alpha).sum() - special.gammaln(alpha.sum())
    return Case(lambda p: (alpha - 1) @ jnp.log(p), np.full(10, 0.1), truth, mj.constraints.simplex)


def wishart():
    def log_density(matrix):
        return (7 - 5) / 2 * jnp.linalg.slogdet(matrix)[1] - jnp.trace(matrix) / 2

    truth = 14 * np.log(2) + special.multigammaln(3.5, 4)
    return Case(log_density, np.eye(4), truth, mj.constraints.covariance)


def of_normal_terms(target, log_scale=0.0):
    """A target of `mj.targets` that is a smooth image of standard normals."""
    truth = target.dimension * (1 + np.log(2 * np.pi)) / 2 + log_scale
    return Case(target, np.zeros(target.dimension), truth)


def eight_schools():
    """The centred form. Given tau the data are normal, which leaves one integral for a grid."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(p):
        prior = stats.norm.logpdf(p["mu"], 0, 5) + stats.expon.logpdf(p["tau"], scale=5)
        effects = stats.norm.logpdf(p["theta"], p["mu"], p["tau"])
        return prior + (effects + stats.norm.logpdf(y, p["theta"], sigma)).sum()

    taus, weights = special.roots_laguerre(80)
    given = [multivariate_normal(cov=25 + np.diag(sigma**2 + 25 * t**2)).pdf(y) for t in taus]
    init = {"mu": 0, "tau": 1, "theta": np.zeros(8)}
    return Case(log_density, init, np.log(weights @ given), {"tau": mj.constraints.positive})


def student(size):
    return Case(lambda x: stats.t.logpdf(x, 5).sum(), np.zeros(size), 0.0)


def regression(size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size + 50, size)) + rng.normal(size=(size + 50, 1))
    y = x @ rng.normal(size=size) + rng.normal(size=len(x))

    def log_density(beta):
        return stats.norm.logpdf(beta).sum() + stats.norm.logpdf(y, x @ beta).sum()

    truth = multivariate_normal(cov=x @ x.T + np.eye(len(x))).logpdf(y)
    return Case(log_density, np.zeros(size), truth)


CASES = {
    "gamma_1": gamma,
    "von_mises_1": von_mises,
    "banana_2": lambda: of_normal_terms(mj.targets.Banana(2, curvature=0.5)),
    "two_modes_5": lambda: of_normal_terms(mj.targets.Mixture(5, separation=8.0)),
    "dirichlet_9": dirichlet,
    "wishart_10": wishart,
    "eight_schools_10": eight_schools,
    "funnel_10": lambda: of_normal_terms(mj.targets.Funnel(10), np.log(3)),
    "funnel_50": lambda: of_normal_terms(mj.targets.Funnel(50), np.log(3)),
    "student_50": lambda: student(50),
    "logistic_200": lambda: Case(lambda x: stats.logistic.logpdf(x).sum(), np.zeros(200), 0.0),
    "regression_200": lambda: regression(200),
}


def measure(case, seed):
    try:
        fit = mj.sample(case.log_density, case.init, constraints=case.constraints, seed=seed)
        start = time.perf_counter()
        result = mj.evidence(fit, seed)
    except mj.SamplingError as error:
        return {"outcome": "raised", "message": str(error)}
    return {
        "outcome": "ok",
        "z": (result.log_evidence - case.log_evidence) / result.error,
        "error": result.error,
        "seconds": time.perf_counter() - start,
    }


def report(results):
    rows = []
    for name in (name for name in CASES if results.where(target=name, outcome="ok")):
        runs = results.where(target=name, outcome="ok")
        z, error, seconds = np.array([[run[k] for run in runs] for k in ("z", "error", "seconds")])
        counts = len(runs), len(results.where(target=name)) - len(runs), (abs(z) > 3).sum()
        figures = z.mean(), (z**2).mean() ** 0.5, np.median(error), np.median(seconds)
        rows.append([name, *counts, *figures])
    headings = ["Target", "Seeds", "Raised", "Beyond 3", "Mean z", "RMS z", "Error", "Seconds"]
    return markdown(headings, rows)


def main():
    parser = option_parser(__doc__, "evidence", targets=(CASES, CASES))
    parser.add_argument("--seeds", type=int, default=100)
    options = parser.parse_args()
    results = Results(options.output)
    for name in [] if options.report else options.targets:
        case = CASES[name]()
        for seed in range(options.seeds):
            results.add({"target": name, "seed": seed}, measure(case, seed))
    print(report(results))


if __name__ == "__main__":
    main()
