"""A mixture with a label for each point, beside NumPyro's DiscreteHMCGibbs.

    python -m benchmarks.discrete

Three normals of unknown means and weights. Each run has a fresh process, in float64, and records
only those. ESS is the
smallest of bulk and tail over the means and weights, by ArviZ. Seconds are those of the sampling
phase. A run is right if it agrees with a long run on the model with its labels summed out.
"""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import mcmcjax as mj
from benchmarks import ess
from benchmarks.results import markdown
from benchmarks.worker import in_fresh_process

SIZES, SEEDS = (50, 300), (1,)
INIT = {"mu": np.array([-3.0, 0.0, 3.0]), "weights": np.ones(3) / 3}
CONSTRAINTS = {"mu": mj.constraints.ordered, "weights": mj.constraints.simplex}


def points(size):
    rng = np.random.default_rng(0)
    return rng.normal(rng.choice([-4, 0, 4], size, p=[0.3, 0.4, 0.3]))


def log_prior(p):
    return norm.logpdf(p["mu"], INIT["mu"], 2).sum() + 4 * jnp.log(p["weights"]).sum()


def by_label(p, y):
    return jnp.log(p["weights"]) + norm.logpdf(y[:, None], p["mu"])


def labelled(p, y):
    return log_prior(p) + (jnp.log(p["weights"])[p["z"]] + norm.logpdf(y, p["mu"][p["z"]])).sum()


def marginal(p, y):
    return log_prior(p) + jax.nn.logsumexp(by_label(p, y), axis=1).sum()


def draw_labels(key, p, y):
    return jax.random.categorical(key, by_label(p, y))


def ours(y, seed, labels):
    fit = mj.sample(
        labelled,
        {**INIT, "z": np.zeros(len(y))},
        data=y,
        constraints={**CONSTRAINTS, "z": mj.constraints.integer(0, 2)},
        kernel=labels and mj.Gibbs({"z": labels, tuple(INIT): mj.HMC()}),
        observe=lambda p: {name: p[name] for name in INIT},
        seed=seed,
    )
    return fit.draws, fit.cost.sampling_seconds


def numpyro_gibbs(y, seed, modified, chains=4, length=1000):
    import numpyro
    from numpyro import distributions
    from numpyro.infer import NUTS, DiscreteHMCGibbs, init_to_value

    def model():
        improper = distributions.ImproperUniform(distributions.constraints.ordered_vector, (), (3,))
        mu = numpyro.sample("mu", improper)
        numpyro.factor("prior", norm.logpdf(mu, INIT["mu"], 2).sum())
        weights = numpyro.sample("weights", distributions.Dirichlet(jnp.full(3, 5.0)))
        with numpyro.plate("points", len(y)):
            z = numpyro.sample("z", distributions.Categorical(weights))
            numpyro.sample("y", distributions.Normal(mu[z]), obs=y)

    kernel = DiscreteHMCGibbs(
        NUTS(model, init_strategy=init_to_value(values=INIT)), modified=modified
    )

    def transition(state, _):
        state = kernel.sample(state, (), {})
        return state, {name: state.z[name] for name in INIT}

    # One compiled block serves both phases, with a chain on each CPU device.
    keys = jax.random.split(jax.random.key(seed), chains)
    states = jax.tree.map(
        lambda *v: jnp.stack(v), *(kernel.init(k, length, None, (), {}) for k in keys)
    )
    block = jax.pmap(lambda state: jax.lax.scan(transition, state, length=length))
    states, _ = jax.block_until_ready(block(states))
    compiled = block.lower(states).compile()
    began = time.perf_counter()
    draws = jax.device_get(compiled(states)[1])
    seconds = time.perf_counter() - began
    supports = distributions.constraints.ordered_vector, distributions.constraints.simplex
    return {
        n: np.asarray(distributions.biject_to(s)(draws[n]))
        for n, s in zip(INIT, supports, strict=True)
    }, seconds


SAMPLERS = {
    "mcmcjax, automatic": lambda y, seed: ours(y, seed, None),
    "mcmcjax, Conditional": lambda y, seed: ours(y, seed, mj.Conditional(draw_labels)),
    "NumPyro": lambda y, seed: numpyro_gibbs(y, seed, modified=False),
    "NumPyro, modified": lambda y, seed: numpyro_gibbs(y, seed, modified=True),
}


def run_case(sampler, size, seed):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4 if sampler.startswith("NumPyro") else 1)
    draws, seconds = SAMPLERS[sampler](points(size), seed)
    return {"reported": {name: draws[name] for name in INIT}, "sampling_seconds": seconds}


def ess_per_second(sampler, size, reference):
    rates = []
    for seed in SEEDS:
        result = in_fresh_process(run_case, {"sampler": sampler, "size": size, "seed": seed}, 300)
        if "reported" not in result:
            raise SystemExit(result["message"])
        errors = (
            np.abs(draws.mean((0, 1)) - reference.mean[name]) / reference.variance[name] ** 0.5
            for name, draws in result["reported"].items()
        )
        if max(map(np.max, errors)) < 0.15:
            rates.append(ess.by_arviz(result["reported"]) / result["sampling_seconds"])
    return statistics.median(rates) if rates else None


def main():
    rows = []
    for size in SIZES:
        fit = mj.sample(marginal, INIT, data=points(size), constraints=CONSTRAINTS, ess=2e4, seed=0)
        rows.append([size, *(ess_per_second(sampler, size, fit.moments) for sampler in SAMPLERS)])
    print(markdown(["Points", *SAMPLERS], rows))


if __name__ == "__main__":
    main()
