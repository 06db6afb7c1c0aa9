"""The whole process for a small model, from starting Python to having the draws.

    python -m benchmarks.process

Each sampler imports only what it needs, and gets the same density of a flat vector. Ours runs to
ESS 1,000, and a peer draws its usual number, which takes a small part of its time. The samplers
take turns, and the figure is the median over the rounds. Compile the bytecode first, as pip does.

nutpie's Python runs this module too, so mcmcjax is imported only inside functions.
"""

import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers

ROUNDS = 3
SAMPLERS = "mcmcjax", "numpyro", "nutpie", "blackjax"
EFFECT, ERROR = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], float)
PREDICTORS = np.random.default_rng(0).normal(size=(200, 5))
OUTCOME = 1.0 * (np.random.default_rng(1).logistic(size=200) < PREDICTORS.sum(1) / 2)


def eight_schools(x):
    mu, log_tau, z = x[0], x[1], x[2:]
    prior = log_tau - jnp.log1p(jnp.exp(2 * log_tau) / 25) - mu**2 / 50 - z @ z / 2
    return prior - (((EFFECT - mu - jnp.exp(log_tau) * z) / ERROR) ** 2).sum() / 2


def logistic(x):
    logits = PREDICTORS @ x
    return (OUTCOME * logits - jnp.logaddexp(0, logits)).sum() - x @ x / 8


MODELS = {"eight_schools": (eight_schools, 10), "logistic": (logistic, 5)}


def draw(sampler, model):
    jax.config.update("jax_enable_x64", True)
    log_density, size = MODELS[model]
    starts = np.random.default_rng(1).uniform(-2, 2, (32, size))
    if sampler == "mcmcjax":
        import mcmcjax as mj

        return mj.sample(log_density, np.zeros(size), seed=1, progress=False)
    if sampler == "nutpie":
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        return peers.run_nutpie(peers.export(log_density, size), starts[:4], 1, "diag", 1000)
    if sampler == "numpyro":
        return peers.numpyro_nuts(log_density, devices=1)(starts[:4], 1)
    return peers.blackjax_chees(log_density)(starts, 1)


def seconds(sampler, model):
    python = os.environ["NUTPIE_PYTHON"] if sampler == "nutpie" else sys.executable
    began = time.perf_counter()
    subprocess.run([python, "-m", "benchmarks.process", sampler, model], check=True)
    return time.perf_counter() - began


def main():
    from benchmarks.results import markdown

    rows = []
    for model in MODELS:
        rounds = [[seconds(sampler, model) for sampler in SAMPLERS] for _ in range(ROUNDS)]
        ours, *others = np.median(rounds, 0).tolist()
        rows.append([model, ours, *others, min(others) / ours])
    print(markdown(["Seconds", *SAMPLERS, "Lead"], rows))


if __name__ == "__main__":
    draw(*sys.argv[1:]) if sys.argv[1:] else main()
