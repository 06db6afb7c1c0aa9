"""`mj.warmup`, `mj.run` and the diagnostics, under the caller's own transformations."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, standard_normal
from jax.scipy.stats import norm

import mcmcjax as mj
from mcmcjax.api import cores, placement, pure
from mcmcjax.core import precision
from mcmcjax.core.kernel import Population
from mcmcjax.core.preconditioner import Dense, Diagonal, LowRank
from mcmcjax.core.transform import Composed, Transformed
from mcmcjax.engine import loops
from mcmcjax.tracing.jaxprs import equations

KEY = jax.random.key(0)
STARTS = np.random.default_rng(0).uniform(-2, 2, (16, 3))
MEAN, SD = np.array([50.0, 0, -3]), np.array([1e-2, 1e2, 1])


def with_a_trap(x):
    """A badly scaled normal, a negligible mode near the starts, and NaN beside that."""
    trap = -200 - (((x - 1.5) / 0.1) ** 2).sum() / 2
    return jnp.logaddexp(-(((x - MEAN) / SD) ** 2).sum() / 2, trap) + 0 * jnp.log(x[0] + 1.5)


def test_the_automatic_sampler_in_one_program_leaves_traps_and_unusable_starts():
    @jax.jit
    def program(key, starts):
        kernel, states = mj.warmup(key, None, with_a_trap, starts, 400)
        draws = mj.run(jax.random.fold_in(key, 1), kernel, with_a_trap, states, 500)[1]
        return draws, mj.diagnostics.converged(draws)

    starts = np.concatenate([STARTS[:12], MEAN + STARTS[12:]])
    assert (starts[:, 0] < -1.5).any()
    draws, converged = program(KEY, starts)
    assert converged
    assert_normal(draws, MEAN, SD)


def test_an_open_ended_warm_up_finds_a_hidden_tail():
    def log_density(x):
        return jnp.logaddexp(np.log(0.95), np.log(0.05 / 4) + x[0] ** 2 * 15 / 32) - x @ x / 2

    assert mj.warmup(KEY, None, log_density, STARTS, None)[0].frequency == 0


@pytest.mark.parametrize(("steps", "thin"), [(30, 7), (211, 2), (3, 397), (0, 3)])
def test_thinning_keeps_the_same_transitions(steps, thin):
    kernel = mj.MALA()
    _, states = mj.warmup(KEY, kernel, standard_normal, STARTS, 0)
    end, *whole = mj.run(KEY, kernel, standard_normal, states, steps * thin)
    thinned = mj.run(KEY, kernel, standard_normal, states, steps, thin=thin)
    expected = end, *jax.tree.map(lambda v: v[:, thin - 1 :: thin], whole)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), thinned, expected)


def test_observe_sees_the_parameters():
    target = mj.Target(lambda x: -x.sum(), constraints=mj.constraints.positive)
    _, states = mj.warmup(KEY, mj.MALA(), target, STARTS, 0)
    draws = mj.run(KEY, mj.MALA(), target, states, 20)[1]
    observed = mj.run(KEY, mj.MALA(), target, states, 20, observe=lambda x: {"sum": x.sum()})[1]
    np.testing.assert_allclose(observed["sum"], np.exp(draws).sum(-1), rtol=1e-4)


@pytest.mark.parametrize("kernel", [mj.MALA(step_size=0.7), mj.HMC(step_size=0.4, num_steps=3)])
def test_the_gradient_through_a_run_is_its_finite_difference(kernel, x64):
    def mean(centre):
        target = mj.Target(lambda x, centre: -((x - centre) ** 2).sum() / 2, centre)
        _, states = mj.warmup(KEY, kernel, target, STARTS, 0)
        return mj.run(KEY, kernel, target, states, 23)[1].mean()

    slope = jax.grad(mean)(1.0)
    assert slope > 0.5
    assert slope == pytest.approx(float(mean(1 + 1e-7) - mean(1 - 1e-7)) / 2e-7, rel=1e-5)


@pytest.mark.parametrize(
    "kernel",
    [
        mj.RandomWalk(),
        mj.HMC(step_size=0.4, trajectory_length=1.0, jitter=0.5),
        mj.HMC(step_size=0.3, order=4),
        mj.HarmonicHMC(step_size=0.5, frequency=0.5, fine_share=0.05),
    ],
    ids=["RandomWalk", "HMC", "fourth order", "HarmonicHMC"],
)
def test_the_accelerators_loops_are_static_and_invariant(kernel, monkeypatch):
    monkeypatch.setattr(precision, "platform", lambda: "gpu")
    mj.testing.check_invariance(kernel, chains=4000, steps=40)
    _, states = mj.warmup(KEY, kernel, standard_normal, STARTS, 0)
    traced = jax.make_jaxpr(lambda states: mj.run(KEY, kernel, standard_normal, states, 40))(states)
    (choice,) = (e for e in traced.eqns if e.params.get("branches_platforms"))
    assert "while" not in {e.primitive.name for e in equations(choice.params["branches"][-1])}


def test_static_steps_do_not_outlive_their_settings():
    kernel = mj.HarmonicHMC(step_size=0.5).completed(3).with_static_loops()
    assert kernel.static_steps == 4
    assert kernel.replace(step_size=0.1).static_steps is None


def correlated(shape, correlation):
    draws = np.random.default_rng(1).normal(size=shape)
    for t in range(1, shape[1]):
        draws[:, t] += correlation * draws[:, t - 1]
    return draws


@pytest.mark.parametrize("name", sorted(set(mj.diagnostics.__all__) - {"ebfmi"}))
def test_diagnostics_agree_under_jit_and_vmap(name, x64):
    def diagnostic(draws):
        return getattr(mj.diagnostics, name)(draws, *[2] * (name == "nested_rhat"))

    batch = np.stack([correlated((4, 501, 2), c) for c in (0, 0.9, -0.5, 0, 0, 0)])
    batch[3], batch[4, 0], batch[5, 1, 7] = batch[3].round(), 0.3, np.nan
    traced = jax.jit(jax.vmap(diagnostic))(batch)
    np.testing.assert_allclose(traced, [diagnostic(draws) for draws in batch], rtol=1e-6, atol=1e-9)


def test_converged():
    converged, draws = mj.diagnostics.converged, correlated((4, 1000, 2), 0)
    assert converged({"x": draws, "constant": np.zeros((4, 1000))})
    assert not converged(draws, ess=10_000)
    assert not converged(draws + 0.5 * (np.arange(4) == 0)[:, None, None])
    assert not converged(0 * draws)
    assert not converged({"x": draws, "y": np.full((4, 1000), np.inf)})
    short = correlated((2048, 16), 0.5)[:, 8:]
    assert converged(short, superchains=32)
    assert not converged(short)
    np.testing.assert_allclose(
        jax.jit(mj.diagnostics.ebfmi)(short), mj.diagnostics.ebfmi(short), rtol=1e-3
    )


class Guided(mj.Kernel):
    """A random walk whose scale is a network's output at a fixed input."""

    network: eqx.nn.MLP
    width: float = 1.0

    def step(self, key, target, state):
        for_jump, for_test = jax.random.split(key)
        scale = self.width + jax.nn.sigmoid(self.network(jnp.ones(1)))
        y = state.position + scale * jax.random.normal(for_jump, state.position.shape)
        proposal = mj.State(y, target(y))
        return mj.accept(for_test, proposal.log_density - state.log_density, proposal, state)


def test_an_equinox_module_serves_as_parameters_data_and_a_kernels_field():
    network = eqx.nn.MLP(1, "scalar", 2, 1, jnp.tanh, key=KEY)

    def log_density(model):
        return sum(norm.logpdf(leaf).sum() for leaf in jax.tree.leaves(model)) + 0 * model(
            jnp.ones(1)
        )

    fit = mj.sample(log_density, network, seed=1)
    assert_normal(fit.draws.layers[0].weight)
    assert np.isfinite(jax.tree.map(lambda v: v[0, 0], fit.draws)(jnp.ones(1)))

    def centred(x, model):
        return -((x - model(jnp.ones(1))) ** 2) / 2

    fit = mj.sample(centred, 0, data=network, kernel=Guided(network), seed=1)
    assert_normal(fit.draws, float(network(jnp.ones(1))))
    assert jax.jit(lambda kernel: kernel)(fit.kernel).network.activation is jnp.tanh


class HalfStretch(Population):
    """Goodman and Weare's stretch move, for a random half of the chains."""

    def step(self, key, target, states):
        for_half, for_partners, for_z, for_test = jax.random.split(key, 4)
        x, (count, size) = states.position, states.position.shape
        moves = (jnp.arange(count) % 2 == 0) == jax.random.bernoulli(for_half)
        partners = x[
            (jnp.arange(count) + 2 * jax.random.randint(for_partners, (count,), 0, count) + 1)
            % count
        ]
        z = (jax.random.uniform(for_z, (count,)) + 1) ** 2 / 2
        y = partners + z[:, None] * (x - partners)
        proposals = mj.State(y, jax.vmap(target)(y))
        log_ratio = (size - 1) * jnp.log(z) + proposals.log_density - states.log_density
        log_ratio = jnp.where(moves, log_ratio, -jnp.inf)
        return jax.vmap(mj.accept)(jax.random.split(for_test, count), log_ratio, proposals, states)


def test_a_population_moves_all_chains_at_once():
    assert_normal(mj.sample(standard_normal, [0, 0], kernel=HalfStretch(), seed=1).draws)


class Directed(mj.Kernel):
    def init(self, target, position, key):
        return mj.State(position + jax.random.normal(key), target(position))


def test_init_gets_a_key_for_each_chain(monkeypatch):
    monkeypatch.setattr(
        Directed, "step", lambda self, key, target, state: (state, mj.Info(jnp.ones(())))
    )
    _, states = mj.warmup(KEY, Directed(), lambda x: -x, np.zeros(1000), 0)
    assert_mean(np.square(states.position).reshape(4, -1), 1)


def test_transforms_compose_and_know_their_jacobian(x64):
    rng = np.random.default_rng(0)
    low_rank = LowRank(
        rng.uniform(1, 2, 3), np.linalg.qr(rng.normal(size=(3, 2)))[0], np.array([3, 0.5])
    )
    transform = Composed(
        (Composed((Diagonal(np.array(2.0)), low_rank)), Dense(rng.normal(size=(3, 3))))
    )
    z = rng.normal(size=3)
    expected = np.linalg.slogdet(jax.jacobian(transform.forward)(z))[1]
    np.testing.assert_allclose(transform.inverse(transform.forward(z)), z)
    density = Transformed(standard_normal, transform)
    assert density(z) == pytest.approx(float(standard_normal(transform.forward(z)) + expected))


@pytest.mark.parametrize("kernel", [mj.MALA(), mj.HMC(trajectory_length=1.5, persistence=0.5)])
def test_run_on_several_cores_gives_the_draws_of_one(kernel, monkeypatch):
    starts = {"a": np.random.default_rng(0).normal(size=(203, 120)).astype(np.float32)}
    _, states = mj.warmup(jax.random.key(0), kernel, normal_leaves, starts, 0)
    widths, over_cores = [], pure.over_cores
    monkeypatch.setattr(pure, "over_cores", lambda *a: widths.append(a[2].width) or over_cores(*a))
    results = []
    for count in 1, 3:
        for module in cores, placement:
            monkeypatch.setattr(module, "count_cores", lambda count=count: count)
        results.append(mj.run(jax.random.key(1), kernel, normal_leaves, states, 30, thin=2))
    assert widths == [68]
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results[1]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(1.0 * a, 1.0 * b, 1e-3, 1e-3), *results)


def normal_leaves(position):
    return standard_normal(position["a"])


@pytest.mark.parametrize("most_rows", [1000, 20, 4])
def test_thinning_hides_no_divergence(most_rows, monkeypatch):
    monkeypatch.setattr(loops, "cached_rows", lambda _: most_rows)
    kernel, key = mj.HMC(step_size=0.9, num_steps=4), jax.random.key(0)

    def quartic(x):
        return -(x**4).sum() / 4

    _, states = mj.warmup(key, kernel, quartic, np.zeros((most_rows % 7 + 3, 1), np.float32), 0)
    each = mj.run(key, kernel, quartic, states, 77)[2]["diverging"]
    thinned = mj.run(key, kernel, quartic, states, 7, thin=11)[2]["diverging"]
    assert 0 < thinned.mean() < 1
    np.testing.assert_array_equal(thinned, each.reshape(-1, 7, 11).any(-1))
