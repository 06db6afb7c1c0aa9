"""The scaling study beyond the classical limits, against theory, brute force and exact answers.

    python -m benchmarks.laws                       # the laws of the random walk's relatives
    python -m benchmarks.laws --parts brute automatic coverage coverage_squares coverage_arrival

A law agrees if ours is within three standard errors of the theory, or within 0.01.
"""

import functools

import jax.numpy as jnp
import numpy as np

import mcmcjax as mj
from benchmarks import limits
from benchmarks.limits import Row, covered, row
from benchmarks.study_kernels import (
    InverseProblem,
    Lifted,
    LogNormalNoise,
    Oscillator,
    PartialWalk,
    Persistent,
    brute_force_time,
    langevin_arrival,
)
from mcmcjax.scaling import study, theory, transient
from mcmcjax.targets import Gaussian, Quartic

REPEATS = 200


def law(figure, expected, found, name, unit=1.0):
    """A figure in the largest dimension, or an exponent."""
    value = found.optimal.get(name.removeprefix("optimal_"), getattr(found, name, None))
    ours, error = (unit * np.ravel(each)[-1] for each in (value, found.errors[name]))
    where = " to ".join(
        f"{d:,}" for d in (found.dims[[0, -1]] if "exponent" in name else found.dims[-1:])
    )
    figure = f"{figure}, d = {where} ({getattr(found, 'measure', 'arrival')})"
    return row(figure, None, expected, ours, error, max(3 * error, 0.01))


def against_limit(name, found, limit):
    # The stretch's step is not linear in ℓ, so the unit is taken at the optimum.
    unit = limit.optimal_ell / limit.step_size(limit.optimal_ell, found.dims[-1])
    yield law(f"{name}: acceptance", limit.optimal_acceptance, found, "optimal_acceptance")
    yield law(f"{name}: ℓ", limit.optimal_ell, found, "optimal_step_size", unit)
    yield law(f"{name}: exponent", limit.exponent, found, "exponent")


def pseudo_marginal(seed, folder):
    kernel, field = mj.PseudoMarginal(LogNormalNoise()), "log_estimate.variance"
    # A chain with a lucky estimate sticks for thousands of steps, so it takes many short runs.
    effort = {"chains": 2048, "steps": 64, "efficiency": "jump", "seed": seed}
    found = study(kernel, dims=(256, 1024), tune=("step_size", field), **effort)
    yield from against_limit("pseudo-marginal", found, theory.pseudo_marginal())
    yield law("pseudo-marginal: variance", theory.best_noise_variance(), found, f"optimal_{field}")


def multiple_try(seed, folder):
    for tries in 2, 3, 5:
        found = study(mj.MultipleTry(tries), dims=(256, 1024), seed=seed)
        yield from against_limit(f"{tries} tries", found, found.limit)


def ensembles(seed, folder):
    for move in "stretch", "side":
        found = study(mj.Ensemble(move), dims=(64, 256), efficiency="jump", seed=seed)
        yield from against_limit(f"{move} move", found, found.limit)


def within_gibbs(seed, folder):
    found = study(PartialWalk(share_moved=0.25), dims=(256, 1024), seed=seed)
    yield from against_limit("within Gibbs", found, theory.within_gibbs(share=0.25))


def crank_nicolson(seed, folder):
    """At one step size, with the prior as the reference. The walk has the prior's covariance."""

    def with_prior(kernel):
        return lambda d: kernel.replace(covariance=InverseProblem(d).prior_variance)

    found = study(
        with_prior(mj.CrankNicolson(0.5)), InverseProblem, (256, 1024), tune=None, seed=seed
    )
    yield law("Crank–Nicolson: exponent", 0, found, "exponent")
    found = study(
        with_prior(mj.RandomWalk()), InverseProblem, (1024, 4096), efficiency="jump", seed=seed
    )
    yield law("the walk on that target: exponent", 1, found, "exponent")


def from_the_mode(seed, folder):
    limit, found = theory.mala_from_the_mode(), transient(mj.MALA(), dims=(1024, 16384), seed=seed)
    unit = 1 / limit.step_size(1.0, found.dims[-1])
    yield law("MALA from the mode: ℓ", limit.optimal_ell, found, "optimal_step_size", unit)
    yield law("MALA from the mode: exponent", limit.exponent, found, "exponent")
    yield law("MALA from the mode: step's exponent", -0.25, found, "step_size_exponent")


def brute_force(seed, folder):
    """The default study against summed autocorrelations at seven step sizes around its best."""
    for kernel, d, lags in (Persistent(), 64, 100), (Lifted(), 1, 40), (Lifted(), 16, 400):
        found, name = study(kernel, dims=[d], seed=seed), f"{type(kernel).__name__}, d = {d}"
        offsets = np.linspace(-0.45, 0.45, 7)
        sizes = found.optimal_step_size[0] * np.exp(offsets)
        chains = int(np.clip(2**13 // d, 128, 1024))
        rates, times, errors = np.transpose(
            [
                brute_force_time(
                    kernel.replace(step_size=float(size)), Gaussian(d), chains, 2048, lags, seed + i
                )
                for i, size in enumerate(sizes)
            ]
        )
        # The spread of fits to perturbed times gives the errors of the brute force.
        noisy = np.log(times + errors * np.random.default_rng(seed).normal(size=(400, 7)))
        fine = np.linspace(-0.45, 0.45, 901)
        fits = np.polynomial.polynomial.polyval(
            fine, np.polynomial.polynomial.polyfit(offsets, noisy.T, 4)
        )
        best = np.polyval(np.polyfit(offsets, rates, 4), fine[fits.argmin(1)])
        for figure, theirs in ("optimal_acceptance", best), ("steps_per_draw", np.exp(fits.min(1))):
            error = np.hypot(found.errors[figure][0], theirs.std())
            yield row(f"{name}: {figure}", None, theirs.mean(), getattr(found, figure)[0], error)
        jumped = study(kernel, dims=[d], efficiency="jump", seed=seed)
        ours = jumped.optimal_acceptance[0], jumped.errors["optimal_acceptance"][0]
        yield Row(f"{name}: optimal_acceptance by the jump", None, None, *ours, True)


def automatic(seed, folder):
    """The sampler as its own warm-up tunes it. There is no theory to agree with."""
    for target in Gaussian, Quartic:
        for name, observable in ("x", None), ("x²", jnp.square):
            found = study(
                None,
                target,
                (16, 128, 1024),
                observable=observable,
                chains=32,
                steps=256,
                seed=seed,
            )
            label, errors = f"{target.__name__}, {name}", found.errors["gradients_per_draw"]
            for d, *ours in zip(found.dims, found.gradients_per_draw, errors, strict=True):
                yield Row(f"{label}, d = {d:,}: gradients a draw", None, None, *ours, True)
            yield Row(
                f"{label}: exponent", None, None, found.exponent, found.errors["exponent"], True
            )


def repeated(call, seed):
    return [call(seed=seed * REPEATS + i) for i in range(REPEATS)]


def coverage(seed, folder):
    """Of the default measure, for a kernel with momentum whose τ is exact."""
    kernel = Oscillator(roughness=1.0)
    best = kernel.best("step_size", (0.1, 1.5))
    studies = repeated(functools.partial(study, kernel, dims=[64], chains=32, steps=128), seed)
    truths = {
        "optimal_step_size": best.step_size,
        "optimal_acceptance": best.rate,
        "steps_per_draw": best.exact_time(),
    }
    yield from (covered(f"τ of x: {name}", studies, name, truth) for name, truth in truths.items())


def coverage_squares(seed, folder):
    """Of another setting and another observable."""
    best = Oscillator().best("persistence", (0.01, 0.99), power=2)
    options = {"tune": "persistence", "observable": jnp.square, "chains": 32, "steps": 256}
    studies = repeated(functools.partial(study, Oscillator(), dims=[64], **options), seed)
    truths = {"optimal_persistence": best.persistence, "steps_per_draw": best.exact_time(2)}
    yield from (covered(f"τ of x²: {name}", studies, name, truth) for name, truth in truths.items())


def coverage_arrival(seed, folder):
    """Of the steps to arrive, against a simulation of |x|² alone, which is a Markov chain."""
    dims, kernel = (16, 64), lambda d: mj.MALA(1.4 * d**-0.25)
    steps = [langevin_arrival(float(kernel(d).step_size), d, 2**19, seed) for d in dims]
    studies = repeated(functools.partial(transient, kernel, dims=dims, tune=None, chains=128), seed)
    yield covered("arrival: steps", studies, "steps_to_arrive", steps)
    yield covered("arrival: exponent", studies, "exponent", np.log(steps[1] / steps[0]) / np.log(4))


LAWS = pseudo_marginal, multiple_try, ensembles, within_gibbs, crank_nicolson, from_the_mode
USUAL = {part.__name__: part for part in LAWS}
OTHERS = automatic, coverage, coverage_squares, coverage_arrival
PARTS = USUAL | {"brute": brute_force} | {part.__name__: part for part in OTHERS}

if __name__ == "__main__":
    limits.main(__doc__, "laws", PARTS, USUAL)
