"""Seconds from cold to ESS 1,000 for imported models whose discrete variables are summed out.

    python -m benchmarks.summation [--rows 1000]

The clock covers the import of the model and all compiling. `by_hand` is the first mixture written
with `MixtureSameFamily`, which has no labels to draw and to judge.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
from numpyro.contrib.control_flow import scan

import mcmcjax as mj
from benchmarks.results import Results, option_parser

MEANS, MARKED = np.array([-3.0, 0, 3]), {"enumerate": "parallel"}


def _components():
    prior = dist.Normal(0, 5).expand([3]).to_event(1)
    ordered = dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,))
    numpyro.factor("prior", prior.log_prob(means := numpyro.sample("means", ordered)))
    return means, numpyro.sample("noise", dist.HalfNormal(2))


def mixture(rng, rows, has_labels=True):
    def model(y):
        (means, noise), weights = _components(), numpyro.sample("w", dist.Dirichlet(np.ones(3)))
        with numpyro.plate("row", rows):
            if has_labels:
                z = numpyro.sample("z", dist.Categorical(weights), infer=MARKED)
                each = dist.Normal(means[z], noise)
            else:
                each = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, noise))
            numpyro.sample("y", each, obs=y)

    return mj.from_numpyro(model, rng.normal(rng.choice(MEANS, rows)))


def by_hand(rng, rows):
    return mixture(rng, rows, has_labels=False)


def hidden_markov(rng, rows):
    def model(y):
        means, noise = _components()
        moves = numpyro.sample("moves", dist.Dirichlet(jnp.ones((3, 3))))

        def step(state, value):
            state = numpyro.sample("z", dist.Categorical(moves[state]), infer=MARKED)
            numpyro.sample("y", dist.Normal(means[state], noise), obs=value)
            return state, None

        scan(step, 0, y)

    states = rng.choice(3, rows, p=[0.8, 0.1, 0.1]).cumsum() % 3
    return mj.from_numpyro(model, rng.normal(MEANS[states]))


def pymc_mixture(rng, rows):
    with pm.Model():
        ordered = pm.distributions.transforms.ordered
        means = pm.Normal("means", 0, 5, shape=3, transform=ordered, initval=[-1, 0, 1])
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=rows)
        y = rng.normal(rng.choice(MEANS, rows))
        pm.Normal("y", means[z], pm.HalfNormal("noise", 2), observed=y)
        return mj.from_pymc()


def pymc_occupancy(rng, rows):
    x = rng.normal(size=rows)
    seen = rng.binomial(1, 0.4 * rng.binomial(1, 1 / (1 + np.exp(-x))), (4, rows)).T
    with pm.Model():
        z = pm.Bernoulli(
            "z", logit_p=pm.Normal("a") + pm.Normal("b") * x, initval=np.ones(rows, int)
        )
        pm.Bernoulli("y", z[:, None] * pm.Beta("detection", 1, 1), observed=seen)
        return mj.from_pymc()


MODELS = {m.__name__: m for m in (mixture, by_hand, hidden_markov, pymc_mixture, pymc_occupancy)}


def main():
    parser = option_parser(__doc__, "summation", models=(MODELS, MODELS))
    parser.add_argument("--rows", type=int, default=1000)
    options = parser.parse_args()
    results = Results(options.output)
    for name in [] if options.report else options.models:
        jax.clear_caches()
        began = time.perf_counter()
        target = MODELS[name](np.random.default_rng(0), options.rows)
        try:
            fit = mj.sample(target, seed=0, max_seconds=70, progress=False)
        except mj.SamplingError as error:
            fit = error.fit
        result = {
            "outcome": ", ".join(problem.kind for problem in fit.problems) or "done",
            "seconds": time.perf_counter() - began,
            "gradients": fit.cost.warmup_gradients + fit.cost.sampling_gradients,
            "headline": fit.headline,
        }
        results.add({"model": name, "rows": options.rows}, result)
    fields = "model", "rows", "outcome", "seconds", "gradients", "headline"
    print(results.table({field.capitalize(): field for field in fields}))


if __name__ == "__main__":
    main()
