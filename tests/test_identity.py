"""A model is its traced program with all that it captured, for the compile cache and the store."""

import argparse
import dataclasses
import io
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from conftest import assert_mean, assert_normal, assert_same, counting_compilations

import mcmcjax as mj
from mcmcjax.tracing import cache
from mcmcjax.tracing.target import TracedTarget


@dataclasses.dataclass(slots=True)
class Slots:
    centre: float


def archive(centre):
    file = io.BytesIO()
    np.savez(file, centre=centre)
    file.seek(0)
    return np.load(file)


HOLDERS = {
    "slots": (Slots, lambda held: held.centre),
    "argparse": (lambda c: argparse.Namespace(centre=c), lambda held: held.centre),
    "xarray": (lambda c: xarray.Dataset({"centre": c}), lambda held: held["centre"].values),
    "np.load": (archive, lambda held: held["centre"]),
    "proxy": (lambda c: types.MappingProxyType({"centre": c}), lambda held: held["centre"]),
    "long array": (lambda c: np.full(5000, c), lambda held: jnp.mean(held)),
}


def value_at_zero(log_density):
    return float(TracedTarget.of(mj.Target(log_density), np.zeros((), np.float32))(0.0))


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("nesting", ["plain", "jit", "scan", "cond"])
def test_a_changed_value_is_seen_wherever_it_is_held_and_read(holder, nesting):
    make, read = HOLDERS[holder]

    def plain(x):
        return x + read(held)

    def body(x, _):
        return plain(x), None

    jitted = jax.jit(plain)
    log_density = {
        "plain": plain,
        "jit": lambda x: jitted(x),
        "scan": lambda x: jax.lax.scan(body, x, length=1)[0],
        "cond": lambda x: jax.lax.cond(x < 1, plain, jnp.sin, x),
    }[nesting]
    programs = []
    for centre in 1.0, 5.0, 1.0:
        held = make(centre)
        jax.eval_shape(log_density, 0.0)
        programs.append(TracedTarget.of(mj.Target(log_density), np.zeros((), np.float32)).density)
        assert programs[-1](0.0) == centre
    first, second, third = (program.digest() for program in programs)
    assert first == third != second


def test_a_change_in_place_is_seen_while_the_users_own_program_holds_the_array():
    centre = np.array([1e6 + 0.01])

    def log_density(x):
        return -(((x - centre) / 1e-3) ** 2).sum() / 2

    traces = []
    own = jax.jit(lambda x: traces.append(None) or log_density(x))
    own(0.0)
    assert_normal(mj.sample(log_density, 0, seed=1).draws, centre[0], 1e-3)
    centre[0] = 0.002
    assert value_at_zero(log_density) == pytest.approx(-2)
    assert own(0.0).dtype == np.float32
    assert len(traces) == 1


def test_a_new_closure_over_an_array_of_the_same_shape_compiles_nothing():
    def fit(y):
        return mj.sample(lambda m: -((y - m) ** 2).sum() / 2, 0, seed=1)

    fit(np.zeros(400))
    with counting_compilations() as compilations:
        assert_normal(fit(np.full(400, 7.0)).draws, 7, 0.05)
    assert compilations == []


def test_the_pure_functions_see_a_changed_global():
    settings = Slots(0.0)

    def log_density(x):
        return -((x - settings.centre) ** 2) / 2

    key, kernel = jax.random.key(0), mj.MALA(step_size=1.5)
    for settings.centre in 0.0, 9.0:
        _, states = mj.warmup(key, kernel, log_density, np.full(64, settings.centre), 0)
        draws = mj.run(key, kernel, log_density, states, 300)[1]
        assert_normal(draws[:, 20:], settings.centre)


def test_a_custom_derivative_may_read_the_data_and_changed_values():
    centre = np.zeros(1)

    def log_density(x, sd):
        @jax.custom_jvp
        def energy(x):
            return (((x - centre) / sd) ** 2).sum() / 2

        @energy.defjvp
        def _(primals, tangents):
            return energy(*primals), ((primals[0] - centre) / sd**2).sum() * tangents[0]

        return -energy(x)

    for centre[0], sd in (0, 1.0), (30, 2.0):
        fit = mj.sample(log_density, 0, data=sd, seed=1)
        assert_normal(fit.draws, centre[0], sd)
        assert fit.stats["acceptance_rate"].mean() > 0.8


@pytest.mark.slow
def test_a_kernel_and_observe_see_changed_values():
    settings = Slots(0.0)

    @jax.jit
    def draw(key, x):
        return settings.centre + jax.random.normal(key)

    def log_density(x):
        return -((x - settings.centre) ** 2) / 2

    def observe(x):
        return x + 10 * settings.centre

    for settings.centre in 0.0, 3.0:
        fit = mj.sample(log_density, 0, kernel=mj.Conditional(draw), observe=observe, seed=1)
        assert_normal(fit.draws, 11 * settings.centre)


def through_callback(centre):
    def log_density(x):
        def on_host(v):
            return -(((np.asarray(v) - centre) / 1e-3) ** 2) / 2

        result = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(on_host, result, x, vmap_method="expand_dims")

    return log_density


def test_a_callback_runs_in_float64_and_is_told_from_another(tmp_path):
    def call(centre, **options):
        return mj.sample(through_callback(centre), 1e6, kernel=mj.RandomWalk(), seed=1, **options)

    # Float32 has no number between these two.
    for centre in 1e6 + 0.01, 1e6 + 0.02:
        assert_normal(call(centre).draws, centre, 1e-3)
    with counting_compilations() as compilations:
        stored = call(centre, store=tmp_path)
    assert compilations == []
    assert_same(call(centre, store=tmp_path).draws, stored.draws)
    with pytest.raises(mj.StoreError, match="differs in model"):
        call(1e6, store=tmp_path)
    with pytest.raises(TypeError, match=r"no gradient.*RandomWalk"):
        mj.sample(through_callback(0.0), 0)


def test_a_callback_with_a_gradient_and_integers():
    def on_host(x, power):
        return -(np.asarray(x) ** np.asarray(power)).sum(), -4 * np.asarray(x) ** 3

    def both(x):
        forms = jax.ShapeDtypeStruct((), x.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(on_host, forms, x, jnp.asarray(4), vmap_method="sequential")

    @jax.custom_vjp
    def log_density(x):
        return both(x)[0]

    log_density.defvjp(both, lambda gradient, weight: (weight * gradient,))
    assert_mean(mj.sample(log_density, [0, 0], chains=4, ess=300, seed=1).draws ** 4, 0.25)


def test_a_store_knows_a_long_captured_array_and_the_kernels_code(tmp_path):
    y, settings = np.zeros(5000), Slots(1.0)

    def call():
        walk = mj.MetropolisHastings(lambda key, x: x + settings.centre * jax.random.normal(key))
        return mj.sample(lambda m: -((y - m) ** 2).mean(), 0, kernel=walk, seed=1, store=tmp_path)

    first = call()
    assert_same(call().draws, first.draws)
    y[2500] = 1e-9
    with pytest.raises(mj.StoreError, match=r"differs in model\."):
        call()
    y[2500], settings.centre = 0, 2.0
    with pytest.raises(mj.StoreError, match=r"differs in kernel\."):
        call()


def test_many_models_drop_our_compiled_code_and_not_the_users(monkeypatch):
    monkeypatch.setattr(cache, "MOST_MODELS", 2)
    traces = []
    own = jax.jit(lambda x: traces.append(None) or x)

    def start(centre):
        own(0.0)
        with counting_compilations() as compilations:
            mj.warmup(None, mj.RandomWalk(), lambda x: -abs(x - centre), np.zeros(2), 0)
        return bool(compilations)

    assert [start(centre) for centre in (0.5, 0.5, 1.5, 2.5, 3.5, 0.5)] == [1, 0, 1, 1, 1, 1]
    assert len(traces) == 1
