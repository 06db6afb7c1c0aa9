"""Neal's funnel with default settings, whose log variance v is exactly N(0, 3²).

python -m benchmarks.funnel
"""

import argparse

import jax.numpy as jnp
import numpy as np
from scipy import stats

import mcmcjax as mj
from benchmarks.results import markdown

SD, DIMENSIONS = 3, (21, 1001)


def log_density(x):
    v, effects = x[0], x[1:]
    return -((v / SD) ** 2 + effects.size * v + effects @ effects * jnp.exp(-v)) / 2


def one_run(dimension, seed):
    """Whether v is right, the share of it below its 5% quantile, and the gradients in all."""
    try:
        fit = mj.sample(log_density, np.zeros(dimension), seed=seed, max_evaluations=300_000)
    except mj.SamplingError:
        return False, np.nan, np.nan
    v = fit.draws[..., 0] / SD
    is_right = abs(v.mean()) < 0.15 and abs(v.std() - 1) < 0.15
    gradients = fit.cost.warmup_gradients + fit.cost.sampling_gradients
    return is_right, np.mean(v < stats.norm.ppf(0.05)), gradients


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 11))
    seeds, rows = parser.parse_args().seeds, []
    for dimension in DIMENSIONS:
        right, below, gradients = np.array([one_run(dimension, seed) for seed in seeds]).T
        shares = f"{np.nanmin(below):.1%} to {np.nanmax(below):.1%}"
        rows.append([dimension, f"{right.sum():.0f} of {len(seeds)}", shares, np.nanmax(gradients)])
    print(markdown(["d", "Right", "Below the 5% quantile", "Most gradients"], rows))


if __name__ == "__main__":
    main()
