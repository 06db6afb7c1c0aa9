"""Kernels and a target as a researcher would write them, and answers to hold the study against."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.fft import irfft, rfft
from scipy.optimize import minimize_scalar

import mcmcjax as mj


class Moving(NamedTuple):
    position: jax.Array
    log_density: jax.Array
    momentum: jax.Array


class Persistent(mj.Kernel):
    """One leapfrog step with a momentum that is partly kept, and starts at rest (Horowitz 1991)."""

    step_size: float = 0.3
    persistence: float = 0.9

    def init(self, target, position):
        return Moving(position, target(position), jnp.zeros_like(position))

    def step(self, key, target, state):
        for_noise, for_test = jax.random.split(key)
        noise = jax.random.normal(for_noise, state.position.shape)
        p = self.persistence * state.momentum + jnp.sqrt(1 - self.persistence**2) * noise
        half = p + self.step_size / 2 * jax.grad(target)(state.position)
        y = state.position + self.step_size * half
        value, gradient = jax.value_and_grad(target)(y)
        q = half + self.step_size / 2 * gradient
        log_ratio = value - state.log_density + ((p - q) * (p + q)).sum() / 2
        return mj.accept(for_test, log_ratio, Moving(y, value, q), state._replace(momentum=-p))


class Lifted(mj.Kernel):
    """A walk that keeps the sign of each coordinate's steps, and turns back when it is rejected.

    After Gustafson (1998). A `turns` share of the signs is drawn afresh in each step.
    """

    step_size: float = 0.3
    turns: float = 0.05

    def init(self, target, position, key):
        return Moving(position, target(position), jax.random.rademacher(key, position.shape, float))

    def step(self, key, target, state):
        for_noise, for_test = jax.random.split(key)
        noise = jax.random.normal(for_noise, state.position.shape)
        y = state.position + self.step_size * state.momentum * jnp.abs(noise)
        proposal, back = (
            Moving(y, target(y), state.momentum),
            state._replace(momentum=-state.momentum),
        )
        state, info = mj.accept(for_test, proposal.log_density - state.log_density, proposal, back)
        flips = jax.random.bernoulli(jax.random.fold_in(key, 2), self.turns / 2, y.shape)
        return state._replace(momentum=jnp.where(flips, -1, 1) * state.momentum), info


class Oscillator(mj.Kernel):
    """The exact motion on a standard normal, with a persistent momentum. Its τ is known exactly.

    It turns back, as if rejected, with a chance that grows with `roughness` and the step.
    """

    step_size: float = 0.4
    persistence: float = 0.8
    roughness: float = 0.0

    def init(self, target, position, key):
        return Moving(position, target(position), jax.random.normal(key, position.shape))

    @property
    def rate(self):
        return 1 / (1 + self.roughness * self.step_size**4) ** 2

    def step(self, key, target, state):
        for_noise, for_test = jax.random.split(key)
        x, cos, sin = state.position, jnp.cos(self.step_size), jnp.sin(self.step_size)
        noise = jnp.sqrt(1 - self.persistence**2) * jax.random.normal(for_noise, x.shape)
        p = self.persistence * state.momentum + noise
        y = cos * x + sin * p
        proposal = Moving(y, target(y), cos * p - sin * x)
        return mj.accept(for_test, jnp.log(self.rate), proposal, state._replace(momentum=-p))

    def exact_time(self, power=1):
        """τ of x, or of x² if it never turns back."""
        cos, sin = np.cos(self.step_size), np.sin(self.step_size)
        mean = self.rate * np.array([[cos, sin], [-sin, cos]]) + (1 - self.rate) * np.diag([1, -1])
        mean = mean @ np.diag([1, self.persistence])
        mean = mean if power == 1 else np.kron(mean, mean)
        return 2 * np.linalg.inv(np.eye(len(mean)) - mean)[0, 0] - 1

    def best(self, field, bounds, power=1):
        """The kernel at the value of a field that has the least τ."""
        found = minimize_scalar(
            lambda v: self.replace(**{field: v}).exact_time(power), bounds=bounds
        )
        return self.replace(**{field: float(found.x)})


def brute_force_time(kernel, target, chains, steps, lags, seed):
    """The acceptance, τ and its error, by summing the autocorrelations of long runs of `mj.run`."""
    keys = jax.random.split(jax.random.key(seed), 4)
    _, states = mj.warmup(keys[0], kernel, target, target.sample(keys[1], chains), 0)
    states = mj.run(keys[2], kernel, target, states, 1, thin=steps)[0]
    _, draws, stats = mj.run(keys[3], kernel, target, states, steps)
    spectrum = np.abs(rfft(np.asarray(draws) - np.float32(target.mean), 2 * steps, axis=1)) ** 2
    products = irfft(spectrum.sum(2), axis=1)[:, : lags + 1] / (steps - np.arange(lags + 1))
    total = 2 * products.sum(1) - products[:, 0]
    time = total.mean() / products[:, 0].mean()
    error = np.std(total - time * products[:, 0]) / products[:, 0].mean() / chains**0.5
    return float(np.mean(stats["acceptance_rate"])), float(time), float(error)


class PartialWalk(mj.Kernel):
    """Metropolis within Gibbs: a random walk on a random share of the coordinates."""

    step_size: float = 0.1
    share_moved: float = 0.25

    def step(self, key, target, state):
        for_noise, for_block, for_test = jax.random.split(key, 3)
        d = state.position.size
        chosen = (
            jnp.arange(d) + jax.random.randint(for_block, (), 0, d)
        ) % d < self.share_moved * d
        y = state.position + self.step_size * chosen * jax.random.normal(for_noise, (d,))
        proposal = mj.State(y, target(y))
        return mj.accept(for_test, proposal.log_density - state.log_density, proposal, state)


class LogNormalNoise(eqx.Module):
    """An estimate of 1 whose log has this variance, at a cost of one over it."""

    variance: float = 3.0

    def __call__(self, key, x):
        return self.variance**0.5 * jax.random.normal(key) - self.variance / 2

    @property
    def evaluations(self):
        return 1 / self.variance


class InverseProblem(mj.targets.ExactTarget):
    """The coefficients of a function, with a N(0, 1/k²) prior and the first four seen in noise."""

    @property
    def prior_variance(self):
        return 1 / np.arange(1.0, self.dimension + 1) ** 2

    @property
    def variance(self):
        return 1 / (1 / self.prior_variance + 25 * (np.arange(self.dimension) < 4))

    def terms(self, x):
        return (1 - x**2 / self.variance) / 2

    def draw(self, generator, shape):
        return generator.standard_normal(shape) * self.variance**0.5


def langevin_arrival(step_size, d, chains, seed):
    """MALA's mean steps from the mode of a standard normal to |x|² = 0.9d, by following |x|²."""
    generator, squares, steps = np.random.default_rng(seed), np.zeros(chains), 0
    while squares.size:
        steps += squares.size
        shift = (1 - step_size**2 / 2) ** 2 * squares / step_size**2
        proposed = step_size**2 * generator.noncentral_chisquare(d, shift)
        accepted = (
            -generator.exponential(size=squares.size) < step_size**2 * (squares - proposed) / 8
        )
        squares = np.where(accepted, proposed, squares)
        squares = squares[squares < 0.9 * d]
    return steps / chains
